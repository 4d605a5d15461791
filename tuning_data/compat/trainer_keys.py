"""The keys that these tools pass on to Transformers' and TRL's arguments under the same name."""

import ast
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tuning_data.compat.draft import BY_THE_LAUNCHER, Draft
from tuning_data.compat.keys import Keys, carry

_TRAINER_OF_STAGE = {"pt": "sft", "rm": "reward", "prompt": "grpo"}  # the other stages have their trainer's name
# The libraries' older names.
_RENAMED = {
    "warmup_ratio": "warmup_steps",
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
    "evaluation_strategy": "eval_strategy",
}
# The recipe's `data` and `tokenizer` decide these, and their tools mean other things by some of them.
_OF_THE_DATA = {
    *("max_length", "packing", "packing_strategy", "eval_packing", "padding_free", "pad_to_multiple_of"),
    *("truncation_mode", "dataset_text_field", "dataset_kwargs", "dataset_num_proc", "shuffle_dataset"),
    *("completion_only_loss", "assistant_only_loss", "chat_template_path", "chat_template_kwargs"),
    *("eos_token", "pad_token", "is_encoder_decoder", "trust_remote_code"),
}
# As arguments, these would stop a run on one device, and contradict the launcher on several.
_OF_THE_LAUNCHER = "fsdp", "fsdp_config", "parallelism_config", "local_rank"
_LEFT_TO_THE_MACHINE = "bf16", "fp16", "tf32", "torch_compile"  # where they say `auto`


def carry_trainer_keys(theirs: Keys, draft: Draft, **renamed: str) -> None:
    """For after the trainer is chosen. `renamed` maps their own names to ours."""
    training, stage = draft.training, draft.data.get("stage", "sft")
    if theirs.take("do_train", bool) is False:
        training["do_train"] = False
    theirs.drop("do_eval", "do_predict")  # whatever evaluation rows there are, are evaluated
    draft.note_keys(theirs, _OF_THE_LAUNCHER, BY_THE_LAUNCHER)
    if theirs.peek("warmup_steps"):  # it wins over a ratio
        theirs.drop("warmup_ratio")
    names = trainer_arguments(draft.trainer or _TRAINER_OF_STAGE.get(stage, stage))
    same = {name: name for name in names if name not in _OF_THE_DATA and name not in _RENAMED}
    carry(theirs, training, **same | _RENAMED | renamed)
    for key in _LEFT_TO_THE_MACHINE:
        if training.get(key) == "auto":
            del training[key]


def carry_model_keys(theirs: Keys, draft: Draft) -> None:
    """For after `use_peft` is decided, without which LoRA's keys would have no effect."""
    names = model_arguments()
    if not draft.model.get("use_peft"):
        of_lora = [name for name in names if "lora" in name or "dora" in name]
        draft.note_keys(theirs, of_lora, "Without LoRA, these have no effect: {}.")
    carry(theirs, draft.model, **{name: name for name in names})


def trainer_arguments(trainer: str) -> tuple[str, ...]:
    shared = _fields("transformers", "training_args.py", "TrainingArguments")
    file, name = f"{trainer}_config.py", f"{trainer}Config"
    return shared + (_fields("trl", f"trainer/{file}", name) or _fields("trl", f"experimental/{trainer}/{file}", name))


def model_arguments() -> tuple[str, ...]:
    return _fields("trl", "trainer/model_config.py", "ModelConfig")


@cache
def _fields(package: str, file: str, dataclass: str) -> tuple[str, ...]:
    """Read from the installed source, since importing the class would load torch, which takes seconds."""
    spec = find_spec(package)
    source = Path(spec.origin).parent / file if spec and spec.origin else None
    if source is None or not source.is_file():
        return ()
    return tuple(
        ast.unparse(statement.target)
        for node in ast.parse(source.read_bytes()).body
        if isinstance(node, ast.ClassDef) and node.name.lower() == dataclass.lower()
        for statement in node.body
        if isinstance(statement, ast.AnnAssign)
    )
