"""The arguments of a stock trainer: the model, its settings, the datasets, the collator and our callbacks."""

import copy
import logging
import sys
from typing import Any

import numpy as np
import pyarrow as pa
from transformers import TrainerCallback

from tuning_data.adapters.batching import Batching, BatchLayoutCallback, batching_for
from tuning_data.adapters.embeddings import EmbeddingsCallback
from tuning_data.adapters.media_check import MediaCheck
from tuning_data.adapters.metric_names import MetricNamesCallback
from tuning_data.adapters.phase_order import OrderCheck, ReachCheck, never_shuffled, set_for_phases
from tuning_data.adapters.renamed_weights import RenamedWeightsCallback
from tuning_data.adapters.serving import Serving, one_or_many
from tuning_data.adapters.settings import (
    BY_LENGTH,
    Settings,
    set_for_model,
    set_for_prompts,
    set_for_text,
    set_for_tokenizing,
    set_for_tokens,
    warn_of_dropped_rows,
    warn_of_other_templates,
    without_batch_of_one,
)
from tuning_data.adapters.sharing.callback import SharingCallback, stop_folding
from tuning_data.adapters.stock_trainers import is_arguments_of, refuse_unshown_tools, trainer_of
from tuning_data.adapters.stop_tokens import ReplyTokens, StopTokenCallback, reply_tokens, set_eos_token
from tuning_data.adapters.stream_in_trainer import endless_dataset
from tuning_data.adapters.tracking.callback import tracking_callbacks
from tuning_data.adapters.tracking.datasets import set_for_tracking, tracked_dataset
from tuning_data.adapters.trl_images import arguments_for_images
from tuning_data.errors import ConfigError, show
from tuning_data.store.rows import Rows, WithColumn, as_dicts, with_seq_lengths
from tuning_data.stream.stream import Stream
from tuning_data.tasks.token_batches import TokenBatches, in_token_batches

logger = logging.getLogger(__name__)

SFT_DEFAULT_LENGTH = 1024
_SAMPLE_ROWS = 128  # that are read to see how replies end


def trainer_kwargs(serving: Serving, model: Any, args: Any, media: MediaCheck) -> dict[str, Any]:
    pipeline, task, train, settings = serving.pipeline, serving.task, serving.train, Settings(model, args)
    stop_folding(model)
    processing_class = _processing_class(serving, args)
    pad_token_id = getattr(processing_class, "tokenizer", processing_class).pad_token_id
    task.refuse_media(serving.media)
    _make_settings(serving, settings, pad_token_id)
    batching = None if task.serves_text else _batching(serving, settings, pad_token_id, media)

    replies = _reply_tokens(serving)
    embeddings = EmbeddingsCallback(pipeline.tokenizer, [] if train is None else pipeline.named_tokens, replies)
    embeddings.check(model, args)
    stop_tokens = StopTokenCallback(replies, processing_class)
    stop_tokens.apply(model, args)
    callbacks: list[Any] = [_EpochCallback(serving.epoch)] if task.has_noise else []
    callbacks += [batching.pack_check] if batching and batching.pack_check else []
    token_batches = _token_batches(serving, batching)
    callbacks += [BatchLayoutCallback(token_batches.flatten)] if token_batches and not isinstance(train, Stream) else []
    callbacks += [_sharing(serving, model, args)] if pipeline.config.share_prefixes else []
    callbacks += [MetricNamesCallback(list(serving.evaluation))] if len(serving.evaluation) > 1 else []
    callbacks += [RenamedWeightsCallback(), *tracking_callbacks(serving, args), embeddings, stop_tokens]

    if train is None:
        train_dataset = None
    elif isinstance(train, Stream):
        start, may_be_cut = train.start(token_batches), _may_be_cut(serving, args)
        train_dataset = endless_dataset(train, start, task, settings, callbacks, adds_seq_lengths=may_be_cut)
        train_dataset = serving.for_streaming(train_dataset)
        callbacks += [ReachCheck(train)] if pipeline.config.phases else []
    else:
        train_dataset = _indexed_dataset(train, serving, settings, batching, callbacks)
    evaluation = {name: _for_trainer(rows, serving, args, batching) for name, rows in serving.evaluation.items()}
    settings.log()
    if not trainer_of(task, args).generates:  # whose batches count replies, not rows
        warn_of_dropped_rows(args, {name: len(rows.lengths) for name, rows in evaluation.items()})
    batches = (
        {"data_collator": batching.collator}
        if batching
        else arguments_for_images(serving, model, args, processing_class)
    )
    return {
        "model": model,
        "args": args,
        "train_dataset": train_dataset,
        "eval_dataset": one_or_many({name: serving.for_evaluation(rows) for name, rows in evaluation.items()}),
        "callbacks": callbacks,
        "processing_class": processing_class,
        **batches,
    }


def _indexed_dataset(
    train: Rows, serving: Serving, settings: Settings, batching: Batching | None, callbacks: list[Any]
) -> Any:
    """This adds to the settings and the callbacks."""
    rows = _for_trainer(train, serving, settings.args, batching)
    dataset = tracked_dataset(serving, rows) if serving.pipeline.config.track else serving.for_training(rows)
    if trainer_of(serving.task, settings.args).scores == "judged replies":
        dataset = without_batch_of_one(dataset, settings, is_evaluated=bool(serving.evaluation))
        dataset = never_shuffled(dataset) if rows.phase_sizes else dataset
    callbacks += [OrderCheck(rows.phase_sizes)] if rows.phase_sizes else []
    return dataset


def _processing_class(serving: Serving, args: Any) -> Any:
    """A copy, since it gains a template, a pad token or an EOS, from us or from the trainer."""
    pipeline = serving.pipeline
    processing_class = copy.deepcopy(pipeline.processor or pipeline.tokenizer)
    processing_class.chat_template = pipeline.chat_template or processing_class.chat_template
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    for name in ("eos_token", "pad_token"):
        if (token := getattr(args, name, None)) and token not in tokenizer.get_vocab():
            raise ConfigError(f"The trainer's `{name}` {show(token)} is not in the vocabulary. Set `tokenizer.{name}`.")
    tokenizer.pad_token = getattr(args, "pad_token", None) or tokenizer.convert_ids_to_tokens(serving.pad_token_id)
    if (eos := getattr(args, "eos_token", None)) and eos != tokenizer.eos_token:
        logger.warning(
            "The trainer's `eos_token` becomes the saved tokenizer's EOS, and does not change prepared rows. "
            "To end texts with it, set `tokenizer.eos_token` in the recipe."
        )
        set_eos_token(processing_class, eos)
    return processing_class


def _make_settings(serving: Serving, settings: Settings, pad_token_id: int) -> None:
    pipeline, trainer = serving.pipeline, trainer_of(serving.task, settings.args)
    train = [] if isinstance(serving.train, Stream | None) else [serving.train]
    refuse_unshown_tools(
        trainer,
        serving.known_rows if serving.media else [*train, *serving.evaluation.values()],
        has_images=bool(serving.media),
    )
    settings.reset("sortish_sampler", "no trainer reads it; `train_sampling_strategy` groups by length")
    if serving.task.serves_text:
        warn_of_other_templates(pipeline)
    if trainer.generates:
        set_for_prompts(settings, pipeline)
    elif serving.task.serves_text:
        set_for_text(settings, pipeline, trains=serving.train is not None)
    else:
        set_for_tokens(settings, pipeline)
    if trainer.may_tokenize_in_parallel and not serving.media:
        set_for_tokenizing(settings, pipeline, sum(len(rows.lengths) for rows in train))
    if serving.task.serves_text and serving.media and getattr(settings.args, "precompute_ref_log_probs", False):
        settings.set(settings.args, "precompute_ref_log_probs", False, "the trainer does not support it with images")
    if pipeline.config.phases and serving.train is not None:
        set_for_phases(settings, generates=trainer.generates, streams=isinstance(serving.train, Stream))
    set_for_model(settings, pipeline, trainer, pad_token_id)
    if pipeline.config.track and serving.train is not None:
        set_for_tracking(settings)
    if pipeline.config.share_prefixes and getattr(settings.args, "pad_to_multiple_of", None):
        settings.set(settings.args, "pad_to_multiple_of", None, "`share_prefixes` computes no padding")


def _batching(serving: Serving, settings: Settings, pad_token_id: int, media: MediaCheck) -> Batching:
    args, collator = settings.args, copy.copy(serving.collator)
    collator.pad_token_id = pad_token_id
    lines = max(args.per_device_train_batch_size, args.per_device_eval_batch_size if serving.evaluation else 1)
    batching = batching_for(
        serving, collator, media, settings.model, args, pack_length=max(_limits(serving)), lines=lines
    )
    config = serving.pipeline.config
    is_indivisible = batching.pack_check or config.batch_tokens or (config.share_prefixes and serving.task.is_causal_lm)
    if (is_indivisible or serving.media) and args.accelerator_config.dispatch_batches:
        settings.set(args.accelerator_config, "dispatch_batches", False, "it would cut up a batch's tensors")
    unseen = [each.column for each in getattr(batching.collator, "stand_ins", ()) if each not in serving.media]
    if unseen and args.process_index == 0:
        logger.warning(
            "The stream may yet bring %s, so each batch gets a small dummy input that makes every rank run that "
            "encoder. If it never does, save that work with `columns: {%s}`.",
            " and ".join(unseen),
            ", ".join(f"{column}: null" for column in unseen),
        )
    has_axes = getattr(batching.collator, "position_axes", None) and (
        serving.media or batching.collator.has_axes_for_text
    )
    if has_axes and is_arguments_of("sft", args) and args.process_index == 0:
        logger.warning("SFTTrainer's `num_tokens` counts a packed token once for each of this model's position axes.")
    return batching


def _sharing(serving: Serving, model: Any, args: Any) -> SharingCallback:
    task, generates = serving.task, trainer_of(serving.task, args).generates
    entries = serving.pipeline.training + serving.pipeline.evaluation
    longest = max(entry.max_length for entry in entries)
    if generates:
        longest += getattr(args, "max_completion_length", None) or sys.maxsize
    sharing = SharingCallback(longest=longest, folds=not task.is_causal_lm, pads_left=generates)
    sharing.check_early(model, args)
    return sharing


def _for_trainer(rows: Rows, serving: Serving, args: Any, batching: Batching | None) -> Rows:
    if batching is None:
        return rows
    if token_batches := _token_batches(serving, batching):
        rows = in_token_batches(rows, token_batches)
    elif _may_be_cut(serving, args) and rows.lengths.max() > SFT_DEFAULT_LENGTH:
        rows = with_seq_lengths(rows)
    if args.train_sampling_strategy in BY_LENGTH:  # the sampler reads this column in place of the tokens
        rows = WithColumn(rows, pa.field(args.length_column_name, pa.int64()), rows.lengths.take)
    return rows


def _token_batches(serving: Serving, batching: Batching | None) -> TokenBatches | None:
    budget = serving.pipeline.config.batch_tokens
    return TokenBatches(budget, bool(batching.pack_check), batching.multiple or 1) if budget and batching else None


def _may_be_cut(serving: Serving, args: Any) -> bool:
    """SFTTrainer turns plain arguments into its own, and then cuts rows at its default length."""
    return serving.task.is_causal_lm and not is_arguments_of("sft", args)


def _limits(serving: Serving) -> set[int]:
    return {entry.max_length for entry in serving.pipeline.leading} or {serving.pipeline.config.max_length}


def _reply_tokens(serving: Serving) -> ReplyTokens:
    if not serving.task.teaches_replies or serving.train is None:
        return ReplyTokens()
    if isinstance(serving.train, Stream):
        buffer = serving.train.sample(_SAMPLE_ROWS)
        rows, indices = buffer.rows, buffer.order[:_SAMPLE_ROWS]
    else:
        count = len(serving.train.lengths)
        rows, indices = serving.train, np.linspace(0, count - 1, min(count, _SAMPLE_ROWS)).astype(np.int64)
    sample = []
    if rows and len(indices):
        names = [name for name in ("labels", "seq_lengths", "prompt") if name in rows.schema.names]
        sample = as_dicts(rows, indices, names, arrays=True)
    return reply_tokens(serving.pipeline.tokenizer, serving.pipeline.turn_tokens, sample, _limits(serving))


class _EpochCallback(TrainerCallback):
    def __init__(self, epoch: Any) -> None:
        self._epoch = epoch

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._epoch.fill_(int(state.epoch or 0))
