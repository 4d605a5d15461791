"""The stock trainers, by the names that tasks and recipes give them; and the arguments that cannot work with ours."""

from dataclasses import dataclass
from typing import Any

from tuning_data.adapters.sharing.check import refusal, why_arguments_differ
from tuning_data.config.stages import task_for
from tuning_data.errors import ConfigError
from tuning_data.pipeline import Pipeline
from tuning_data.store.rows import Rows
from tuning_data.tasks.task import Task


@dataclass(frozen=True)
class StockTrainer:
    """A trainer's class and that of its arguments, by name, and how it differs from the others."""

    module: str
    name: str
    arguments: str
    peft_task: str = "CAUSAL_LM"
    has_reference_model: bool = False
    generates: bool = False  # it writes replies to prompts, which every rank must see, and needs reward functions
    mismatches_rows: bool = False  # it pairs each prompt with another reply of the same batch
    is_experimental: bool = False  # it takes no stream, no tools, and one evaluation set

    @property
    def takes_peft_config(self) -> bool:
        return self.module.startswith("trl")


TRAINERS = {
    "sft": StockTrainer("trl", "SFTTrainer", "SFTConfig"),
    "trainer": StockTrainer("transformers", "Trainer", "TrainingArguments"),
    "seq2seq": StockTrainer("transformers", "Seq2SeqTrainer", "Seq2SeqTrainingArguments", "SEQ_2_SEQ_LM"),
    "reward": StockTrainer("trl", "RewardTrainer", "RewardConfig", "SEQ_CLS"),
    "dpo": StockTrainer("trl", "DPOTrainer", "DPOConfig", has_reference_model=True),
    "orpo": StockTrainer("trl.experimental.orpo", "ORPOTrainer", "ORPOConfig", is_experimental=True),
    "cpo": StockTrainer("trl.experimental.cpo", "CPOTrainer", "CPOConfig", is_experimental=True),
    "kto": StockTrainer("trl", "KTOTrainer", "KTOConfig", has_reference_model=True, mismatches_rows=True),
    "grpo": StockTrainer("trl", "GRPOTrainer", "GRPOConfig", generates=True),
    "rloo": StockTrainer("trl", "RLOOTrainer", "RLOOConfig", generates=True),
}


def is_arguments_of(trainer: str, args: Any) -> bool:
    """By the class's name, since importing each of TRL's trainers would take seconds."""
    return any(kind.__name__ == TRAINERS[trainer].arguments for kind in type(args).__mro__)


def trainer_of(task: Task, args: Any) -> StockTrainer:
    """The one of the task's trainers that these arguments are for, or else its default."""
    return TRAINERS[next((name for name in task.trainers if is_arguments_of(name, args)), task.trainers[0])]


def refuse_other_model(pipeline: Pipeline, model_config: Any) -> None:
    wanted = getattr(model_config, "is_encoder_decoder", None)
    if wanted in (None, pipeline.task.support.encoder_decoder):
        return
    task_for(pipeline.config.stage, encoder_decoder=bool(wanted))  # it refuses a stage that has no such task
    kinds = {False: "a decoder-only", True: "an encoder-decoder"}
    raise ConfigError(
        f"The rows are made for {kinds[not wanted]} model, and this is {kinds[bool(wanted)]} one. "
        f"Set `encoder_decoder: {str(wanted).lower()}`."
    )


def refuse_unsupported(pipeline: Pipeline, args: Any) -> None:
    """This reads no data."""
    config, evaluation_sets = pipeline.config, _count_evaluation_sets(pipeline)
    if getattr(args, "chat_template_path", None):
        raise ConfigError(
            "`chat_template_path` would not change prepared rows. Set `chat_template` under `data` instead."
        )
    if getattr(args, "predict_with_generate", False) and evaluation_sets and not pipeline.task.support.encoder_decoder:
        raise ConfigError(
            "With `predict_with_generate`, a decoder-only model would be given each answer as part of its prompt. "
            "Remove it, and generate from the saved model."
        )
    if config.batch_tokens and (args.auto_find_batch_size or args.accelerator_config.split_batches):
        raise ConfigError(
            "With `batch_tokens`, each row is a whole batch, which `auto_find_batch_size` and `split_batches` cannot "
            "divide. Remove them, and lower `batch_tokens` if need be."
        )
    if config.share_prefixes and (reason := why_arguments_differ(args)):
        raise refusal(reason)
    trainer = trainer_of(pipeline.task, args)
    if trainer.is_experimental and config.streaming:
        raise ConfigError("The ORPO and CPO trainers take no stream. Remove `streaming`.")
    if trainer.is_experimental and evaluation_sets > 1:
        raise ConfigError("The ORPO and CPO trainers take one evaluation set. Set `merge_eval: true`.")
    if config.streaming:
        _refuse_for_a_stream(args)
    if pipeline.task.serves_text:
        _refuse_differing(pipeline, "chat_template", pipeline.template_digests)
    if trainer.generates:
        _refuse_differing(pipeline, "chat_template_kwargs", [each.chat_template_kwargs for each in pipeline.training])


def refuse_unshown_tools(trainer: StockTrainer, sets: list[Rows]) -> None:
    """Only the rows tell whether they have any."""
    if trainer.is_experimental and any("tools" in rows.schema.names for rows in sets):
        raise ConfigError(
            "The ORPO and CPO trainers do not show a row's `tools` to the chat template. "
            "Use DPO, or set `columns: {tools: null}`."
        )


def _refuse_for_a_stream(args: Any) -> None:
    if args.max_steps <= 0:
        raise ConfigError(
            "A stream has no length, so the trainer cannot count epochs. Set `max_steps` in its arguments."
        )
    if args.accelerator_config.split_batches:
        raise ConfigError("Each rank reads its own share of a stream, so `split_batches` cannot apply. Remove it.")
    if getattr(args, "precompute_ref_log_probs", False):
        raise ConfigError("`precompute_ref_log_probs` needs all rows at the start. Remove it, or `streaming`.")


def _refuse_differing(pipeline: Pipeline, key: str, values: list[Any]) -> None:
    if any(value != values[0] for value in values):
        raise ConfigError(
            f"The trainer of stage {pipeline.config.stage} takes one `{key}`, and the datasets differ. "
            "Set it under `data`."
        )


def _count_evaluation_sets(pipeline: Pipeline) -> int:
    if pipeline.saved:
        return len(pipeline.saved.splits)
    count = sum(bool(entry.eval_size) for entry in pipeline.training) + len(pipeline.evaluation)
    return min(count, 1) if pipeline.config.merge_eval else count
