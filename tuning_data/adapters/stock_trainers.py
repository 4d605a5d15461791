"""The stock trainers, by the names that tasks and recipes give them; and the arguments that cannot work with ours."""

from dataclasses import dataclass
from typing import Any, Literal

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
    scores: Literal["tokens", "pairs", "judged replies", "samples"] = "tokens"  # what its evaluation is of
    judging_metric: str | None = None  # the one in its log that users judge by, besides the loss
    has_reference_model: bool = False
    may_tokenize_in_parallel: bool = False  # KTO would pair other rows, and ORPO and CPO would copy the model
    is_experimental: bool = False  # it takes no stream, no tools, and one evaluation set

    @property
    def generates(self) -> bool:
        """It writes replies to prompts, which every rank must see, and needs reward functions."""
        return self.scores == "samples"

    @property
    def is_of_trl(self) -> bool:
        return self.module.startswith("trl")

    def metric_for(self, figure: str) -> str:
        """What its log calls one of our figures. KTO's loss depends on the batch, so ours is another."""
        if figure == "loss" and self.scores == "judged replies":
            return "token_loss"
        return str(self.judging_metric) if figure == "accuracy" else figure


_OF_PAIRS: dict[str, Any] = {"scores": "pairs", "judging_metric": "rewards/accuracies"}
TRAINERS = {
    "sft": StockTrainer("trl", "SFTTrainer", "SFTConfig", judging_metric="mean_token_accuracy"),
    "trainer": StockTrainer("transformers", "Trainer", "TrainingArguments"),
    "seq2seq": StockTrainer("transformers", "Seq2SeqTrainer", "Seq2SeqTrainingArguments", "SEQ_2_SEQ_LM"),
    "reward": StockTrainer("trl", "RewardTrainer", "RewardConfig", "SEQ_CLS", "pairs", "accuracy"),
    "dpo": StockTrainer(
        "trl", "DPOTrainer", "DPOConfig", **_OF_PAIRS, has_reference_model=True, may_tokenize_in_parallel=True
    ),
    "orpo": StockTrainer("trl.experimental.orpo", "ORPOTrainer", "ORPOConfig", **_OF_PAIRS, is_experimental=True),
    "cpo": StockTrainer("trl.experimental.cpo", "CPOTrainer", "CPOConfig", **_OF_PAIRS, is_experimental=True),
    "kto": StockTrainer("trl", "KTOTrainer", "KTOConfig", scores="judged replies", has_reference_model=True),
    "grpo": StockTrainer("trl", "GRPOTrainer", "GRPOConfig", scores="samples", judging_metric="reward"),
    "rloo": StockTrainer("trl", "RLOOTrainer", "RLOOConfig", scores="samples", judging_metric="reward"),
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
    config, evaluation_sets = pipeline.config, len(pipeline.evaluation_names)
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
    if config.phases and args.train_sampling_strategy not in ("random", "sequential"):  # the first is the default
        raise ConfigError(
            f"`train_sampling_strategy: {args.train_sampling_strategy}` would reorder the `phases`. Remove it. "
            "`packing` and `batch_tokens` save padding within each phase."
        )
    trainer = trainer_of(pipeline.task, args)
    if trainer.is_experimental and config.streaming:
        raise ConfigError("The ORPO and CPO trainers take no stream. Remove `streaming`.")
    if trainer.is_experimental and evaluation_sets > 1:
        raise ConfigError("The ORPO and CPO trainers take one evaluation set. Set `merge_eval: true`.")
    if config.streaming and pipeline.training:
        _refuse_for_a_stream(args)
    if pipeline.task.serves_text:
        _refuse_differing(pipeline, "chat_template", pipeline.template_digests)
    if trainer.generates:
        _refuse_differing(pipeline, "chat_template_kwargs", [each.chat_template_kwargs for each in pipeline.leading])


def refuse_unshown_tools(trainer: StockTrainer, sets: list[Rows], *, has_images: bool) -> None:
    """Only the rows tell whether they have any."""
    if (trainer.is_experimental or has_images) and any("tools" in rows.schema.names for rows in sets):
        raise unshown_tools(has_images=has_images)


def unshown_tools(*, has_images: bool) -> ConfigError:
    who, remedy = (
        ("Where rows have images, TRL's", "Train rows with images and rows with tools in separate runs")
        if has_images
        else ("The ORPO and CPO", "Use DPO")
    )
    return ConfigError(
        f"{who} trainers do not show a row's `tools` to the chat template. {remedy}, or set `columns: {{tools: null}}`."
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
