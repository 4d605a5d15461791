"""`tuning-data train`: a recipe, run by the stock trainer of its stage."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import transformers
import trl
from pydantic import TypeAdapter, ValidationError
from transformers.trainer_utils import get_last_checkpoint

from tuning_data.cli.loading import data_module, hub_options, loading, model_config, print_report
from tuning_data.config.recipe import Recipe
from tuning_data.errors import ConfigError, TuningDataError, show, suggest

# The library, the trainer and its arguments. A stage's first is its default.
_TRAINERS = {
    "sft": (trl, "SFTTrainer", "SFTConfig"),
    "trainer": (transformers, "Trainer", "TrainingArguments"),
    "seq2seq": (transformers, "Seq2SeqTrainer", "Seq2SeqTrainingArguments"),
    "reward": (trl, "RewardTrainer", "RewardConfig"),
    "dpo": (trl, "DPOTrainer", "DPOConfig"),
    "kto": (trl, "KTOTrainer", "KTOConfig"),
    "grpo": (trl, "GRPOTrainer", "GRPOConfig"),
    "rloo": (trl, "RLOOTrainer", "RLOOConfig"),
}
_OF_STAGE = {"rm": ["reward"], "dpo": ["dpo"], "kto": ["kto"], "prompt": ["grpo", "rloo"]}


def run_training(recipe: Recipe, modules: list[ModuleType]) -> None:
    config = model_config(recipe)
    if config is None:
        raise ConfigError(f"{recipe.model['model_name_or_path']} has no config.json, so it holds no model to train.")
    library, trainer_name, arguments_name = _TRAINERS[_trainer_key(recipe, config)]
    model_keys = {key: value for key, value in recipe.model.items() if key != "trust_remote_code"}
    task = "SEQ_CLS" if recipe.data.stage == "rm" else "SEQ_2_SEQ_LM" if config.is_encoder_decoder else "CAUSAL_LM"
    options = _build(trl.ModelConfig, {"lora_task_type": task} | model_keys, "model")
    rewards = {"reward_funcs": _reward_functions(recipe, modules)} if recipe.data.stage == "prompt" else {}
    # The arguments come before the data and the model, as they start the process group.
    args = _build(getattr(library, arguments_name), _defaults(recipe.training) | recipe.training, "training")
    checkpoint = _checkpoint(args)
    transformers.set_seed(args.seed)

    data = data_module(recipe).prepare()
    model = _load_model(recipe, config, options)
    peft = {"peft_config": trl.get_peft_config(options)}
    with _refusals(trainer_name):
        if library is transformers and (adapter := peft.pop("peft_config")):
            from peft import get_peft_model

            model = get_peft_model(model, adapter)
        trainer = getattr(library, trainer_name)(**data.trainer_kwargs(model, args), **peft, **rewards)
    if not recipe.data.streaming:
        print_report(data.report)

    metrics = trainer.train(resume_from_checkpoint=checkpoint).metrics
    trainer.save_model()
    trainer.save_state()
    trainer.save_metrics("train", metrics)
    if data.eval_dataset is not None:
        trainer.save_metrics("eval", trainer.evaluate())
    if recipe.data.streaming:
        print_report(data.report)
    if args.push_to_hub:
        trainer.push_to_hub()
    trainer.accelerator.print(f"Saved the model to {args.output_dir}.")
    trainer.accelerator.end_training()


def _trainer_key(recipe: Recipe, config: Any) -> str:
    choices = _OF_STAGE.get(recipe.data.stage, ["seq2seq"] if config.is_encoder_decoder else ["sft", "trainer"])
    if recipe.trainer and recipe.trainer.lower() not in choices:
        raise ConfigError(
            f"trainer: {show(recipe.trainer)} does not serve this stage and model. Choose from: {', '.join(choices)}."
        )
    return (recipe.trainer or choices[0]).lower()


def _defaults(training: dict[str, Any]) -> dict[str, Any]:
    """Without `use_cpu`, processes on a CPU would each train alone; and TRL's default of bf16 is slow there."""
    on_cpu = training.get("use_cpu", not torch.accelerator.is_available())
    return {"output_dir": "out"} | ({"use_cpu": True, "bf16": False, "dataloader_pin_memory": False} if on_cpu else {})


def _build(kind: Any, keys: dict[str, Any], section: str) -> Any:
    types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(kind) if field.init}
    values = {}
    for key, value in keys.items():
        if key not in types:
            raise ConfigError(f"{section}: {kind.__name__} has no key {show(key)}. {suggest(key, types)}")
        try:
            is_scalar = types[key] in (bool, int) or (types[key] is float and not isinstance(value, int))
            values[key] = TypeAdapter(types[key]).validate_python(value) if is_scalar else value
        except ValidationError as error:
            raise ConfigError(f"{section}.{key}: {error.errors()[0]['msg']}, got {show(value)}.") from None
    with _refusals(section):
        return kind(**values)


@contextmanager
def _refusals(who: str) -> Iterator[None]:
    """The libraries check their arguments, and their messages name the remedy."""
    try:
        yield
    except TuningDataError:
        raise
    except (ValueError, TypeError, ImportError) as error:
        raise ConfigError(f"{who}: {error}") from error


def _checkpoint(args: Any) -> str | None:
    """`true` resumes from the last checkpoint if there is one, so that a job can be queued again unchanged."""
    setting = args.resume_from_checkpoint
    if setting is True:
        return get_last_checkpoint(args.output_dir) if Path(args.output_dir).is_dir() else None
    if setting and not (Path(setting) / "trainer_state.json").is_file():
        raise ConfigError(
            f"training.resume_from_checkpoint: {setting} is not a checkpoint. Name one, or set it to true."
        )
    return setting or None


def _load_model(recipe: Recipe, config: Any, options: Any) -> Any:
    more: dict[str, Any] = {}
    if recipe.data.stage == "rm":
        kind, more = transformers.AutoModelForSequenceClassification, {"num_labels": 1}
    elif getattr(config, "vision_config", None) is not None:
        kind = transformers.AutoModelForImageTextToText
    else:
        kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    with loading("weights", options.model_name_or_path):
        if quantization := trl.get_quantization_config(options):
            more |= {"quantization_config": quantization, "device_map": trl.get_kbit_device_map()}
        return kind.from_pretrained(
            options.model_name_or_path,
            dtype=options.dtype,
            attn_implementation=options.attn_implementation,
            **hub_options(recipe),
            **more,
        )


def _reward_functions(recipe: Recipe, modules: list[ModuleType]) -> list[Any]:
    """A recipe only names them. Their code comes from TRL, or from what the command line imports."""
    import trl.rewards

    known = {name: trl.rewards for name in dir(trl.rewards) if name.endswith("_reward") and not name.startswith("get_")}
    for module in modules:
        known |= {name: module for name, value in vars(module).items() if callable(value) and not name.startswith("_")}
    for name in recipe.reward_functions or [""]:
        if name not in known:
            problem = f"there is none named {show(name)}" if name else "stage prompt needs at least one"
            raise ConfigError(f"reward_functions: {problem}. {suggest(name, known)} Load your own with --import FILE.")
    return [getattr(known[name], name) for name in recipe.reward_functions]
