"""Prepared rows as the datasets, collator and callbacks that a trainer or a loop takes."""

import copy
import logging
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from transformers import TrainerCallback

from tuning_data.collators import PackedCollator, PaddedCollator, PairwiseCollator, UL2Collator, VisionCollator
from tuning_data.config import DataConfig
from tuning_data.encode.turn_tokens import TurnTokens
from tuning_data.errors import ConfigError, show
from tuning_data.ranks import is_main_process
from tuning_data.report import Report
from tuning_data.serve.batching import Batching, BatchLayoutCallback, batching_for, in_token_batches
from tuning_data.serve.built import Built
from tuning_data.serve.embeddings import EmbeddingsCallback
from tuning_data.serve.indexed import as_dataset
from tuning_data.serve.iterable import endless_dataset, one_pass_dataset
from tuning_data.serve.lanes import Lane
from tuning_data.serve.loaders import EpochSampler, StreamLoader
from tuning_data.serve.resume import SEEKS_INSTEAD, EndlessReader, Layout, StreamCallback
from tuning_data.serve.rows import MeasuredRows, NoiseKeyedRows, Rows, as_dicts, sealed
from tuning_data.serve.stop_tokens import ReplyTokens, StopTokenCallback, reply_tokens, set_eos_token
from tuning_data.serve.stream import Stream
from tuning_data.serve.trainers import BY_LENGTH, SFT_DEFAULT_LENGTH, TOKEN_STAGES, Settings, refuse_unservable

logger = logging.getLogger(__name__)

_SAMPLE_ROWS = 128  # that are read to see how replies end
_EVALUATION_EPOCH = 2**26  # fixed, and one that training never reaches


class Prepared:
    def __init__(
        self,
        built: Built,
        tokenizer: Any,
        processor: Any,
        turn_tokens: Callable[[], list[TurnTokens]],
        named_tokens: list[str],
    ) -> None:
        self._turn_tokens, self._named_tokens = turn_tokens, named_tokens
        self.config, self.train, self.evaluation = built.config, built.train, built.evaluation
        self._built, self._tokenizer, self._processor = built, tokenizer, processor
        self._epoch = torch.zeros((), dtype=torch.int64)
        # Any id would do, since padding is masked by position.
        self.pad_token_id = next(
            each for each in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if each is not None
        )

    @property
    def report(self) -> Report:
        if not isinstance(self.train, Stream) or not (reports := self.train.journal.reports()):
            return self._built.report
        spent = {
            name: own.rows_kept - own.rows_held_out
            if self.config.mix_by == "rows"
            else getattr(own, self.config.mix_by)
            for name, own in reports.items()
        }
        for name, own in reports.items():
            own.share = spent[name] / max(sum(spent.values()), 1)
        return replace(self._built.report, datasets=reports)

    @cached_property
    def train_dataset(self) -> Any:
        if isinstance(self.train, Stream):
            return one_pass_dataset(self.train)
        return self._dataset(self.train, self._epoch)

    @cached_property
    def eval_dataset(self) -> Any:
        return _one_or_many({name: self._dataset(rows, _EVALUATION_EPOCH) for name, rows in self.evaluation.items()})

    @cached_property
    def collator(self) -> Any:
        config = self.config
        if config.stage not in TOKEN_STAGES:
            return list
        if config.stage == "ul2":
            layout = {key: getattr(config, key) for key in ("max_length", "encoder_decoder", "seed")}
            return UL2Collator(self._tokenizer, **layout, **dict(config.ul2))
        if self._processor is not None and config.stage == "sft" and not (config.packs or config.batch_tokens):
            return VisionCollator(self._processor, self.pad_token_id, config.media_dir)
        if config.stage == "rm":
            return PairwiseCollator(self.pad_token_id)
        if self._isolates_packs:
            return PackedCollator(self.pad_token_id)
        return PaddedCollator(self.pad_token_id, encoder_decoder=bool(config.encoder_decoder))

    @property
    def _isolates_packs(self) -> bool:
        config = self.config
        return (
            config.packs and config.isolate_documents and config.stage in ("pt", "sft") and not config.encoder_decoder
        )

    def trainer_kwargs(self, model: Any, args: Any) -> dict[str, Any]:
        config, settings = self.config, Settings(model, args)
        _check_layout(model, config)
        refuse_unservable(args, config, None if isinstance(self.train, Stream) else self.train, self.evaluation)
        processing_class = self._processing_class(args)
        pad_token_id = getattr(processing_class, "tokenizer", processing_class).pad_token_id
        train_rows = None if isinstance(self.train, Stream) else len(self.train.lengths)
        settings.for_stage(config, self._built.terms, pad_token_id, train_rows)
        batching = self._batching(model, args, pad_token_id) if config.stage in TOKEN_STAGES else None
        if batching and (batching.pack_check or config.batch_tokens) and args.accelerator_config.dispatch_batches:
            settings.set(args.accelerator_config, "dispatch_batches", False, "it would cut up a batch's tensors")
        embeddings = EmbeddingsCallback(self._tokenizer, self._named_tokens, self._reply_tokens)
        embeddings.check(model, args)
        stop_tokens = StopTokenCallback(self._reply_tokens, processing_class)
        stop_tokens.apply(model, args)

        # SFTTrainer turns plain arguments into its own, and then cuts rows at its default length.
        may_be_cut = config.stage in ("pt", "sft") and not (config.encoder_decoder or hasattr(args, "dataset_kwargs"))

        def served(rows: Rows, epoch: Any) -> Any:
            if batching and config.batch_tokens:
                rows = in_token_batches(rows, config, flatten=bool(batching.pack_check), multiple=batching.multiple)
            elif may_be_cut and rows.lengths.max() > SFT_DEFAULT_LENGTH:
                rows = sealed(rows)
            if config.stage in TOKEN_STAGES and args.train_sampling_strategy in BY_LENGTH:
                rows = MeasuredRows(rows, args.length_column_name)
            return self._dataset(rows, epoch)

        callbacks: list[Any] = [_EpochCallback(self._epoch)] if config.stage == "ul2" else []
        callbacks += [batching.pack_check] if batching and batching.pack_check else []
        callbacks += [BatchLayoutCallback(bool(batching.pack_check))] if batching and config.batch_tokens else []
        callbacks += [embeddings, stop_tokens]
        train = (
            self._endless(self.train, args, settings, callbacks, seals=may_be_cut)
            if isinstance(self.train, Stream)
            else served(self.train, self._epoch)
        )
        evaluation = _one_or_many({name: served(rows, _EVALUATION_EPOCH) for name, rows in self.evaluation.items()})
        kwargs = {
            "model": model,
            "args": args,
            "train_dataset": train,
            "eval_dataset": evaluation,
            "callbacks": callbacks,
            "processing_class": processing_class,
        }
        settings.log()
        return kwargs | ({"data_collator": batching.collator} if batching else {})

    def _batching(self, model: Any, args: Any, pad_token_id: int) -> Batching:
        collator = copy.copy(self.collator)
        collator.pad_token_id = pad_token_id
        lines = max(args.per_device_train_batch_size, args.per_device_eval_batch_size if self.evaluation else 1)
        return batching_for(self.config, collator, model, args, pack_length=max(self._limits), lines=lines)

    def _processing_class(self, args: Any) -> Any:
        """A copy, since it gains a template, a pad token or an EOS, from us or from the trainer."""
        processing_class = copy.deepcopy(self._processor or self._tokenizer)
        processing_class.chat_template = self._built.chat_template or processing_class.chat_template
        tokenizer = getattr(processing_class, "tokenizer", processing_class)
        for name in ("eos_token", "pad_token"):
            if (token := getattr(args, name, None)) and token not in tokenizer.get_vocab():
                raise ConfigError(
                    f"The trainer's `{name}` {show(token)} is not in the vocabulary. Set `tokenizer.{name}`."
                )
        tokenizer.pad_token = getattr(args, "pad_token", None) or tokenizer.convert_ids_to_tokens(self.pad_token_id)
        if (eos := getattr(args, "eos_token", None)) and eos != tokenizer.eos_token:
            logger.warning(
                "The trainer's `eos_token` becomes the saved tokenizer's EOS, and does not change prepared rows. "
                "To end texts with it, set `tokenizer.eos_token` in the recipe."
            )
            set_eos_token(processing_class, eos)
        return processing_class

    @property
    def _limits(self) -> set[int]:
        return {each.max_length for each in self._built.terms} or {self.config.max_length}

    @cached_property
    def _reply_tokens(self) -> ReplyTokens:
        if self.config.stage in ("pt", "rm", "ul2") or self.config.encoder_decoder:
            return ReplyTokens()
        if isinstance(self.train, Stream):
            window = next(self.train.source.with_buffer(_SAMPLE_ROWS).windows(Lane(), None))
            rows, indices = window.rows, window.order[:_SAMPLE_ROWS]
        else:
            count = len(self.train.lengths)
            rows, indices = self.train, np.linspace(0, count - 1, min(count, _SAMPLE_ROWS)).astype(np.int64)
        sample = []
        if rows and len(indices):
            names = [name for name in ("labels", "seq_lengths", "prompt") if name in rows.features]
            sample = as_dicts(rows, indices, names, arrays=True)
        return reply_tokens(self._tokenizer, self._turn_tokens(), sample, self._limits)

    def train_dataloader(self, batch_size: int, **options: Any) -> Any:
        if isinstance(self.train, Stream):
            return StreamLoader(self.train, self.collator, batch_size, **options)
        dataset = self._for_loop(self.train, self._epoch, batch_size)
        if self.config.batch_tokens and self._isolates_packs and is_main_process():
            logger.warning(
                "With `packing`, each batch of `batch_tokens` is one long line, which is several times slower under "
                "sdpa and eager attention. Unless the model uses flash or flex attention, remove `packing`."
            )
        sampler = EpochSampler(len(dataset), self.config.seed, self._epoch.fill_)
        return DataLoader(dataset, batch_size, sampler=sampler, collate_fn=self.collator, **options)

    def eval_dataloader(self, batch_size: int, **options: Any) -> Any:
        datasets = {name: self._for_loop(rows, _EVALUATION_EPOCH, batch_size) for name, rows in self.evaluation.items()}
        return _one_or_many(
            {name: DataLoader(own, batch_size, collate_fn=self.collator, **options) for name, own in datasets.items()}
        )

    def _for_loop(self, rows: Rows, epoch: Any, batch_size: int) -> Any:
        if self.config.batch_tokens and batch_size != 1:
            raise ConfigError("With `batch_tokens`, each row is a whole batch. Pass a batch size of 1.")
        if self.config.batch_tokens:
            rows = in_token_batches(rows, self.config, flatten=self._isolates_packs)
        return self._dataset(rows, epoch)

    def _dataset(self, rows: Rows, epoch: Any) -> Any:
        if self.config.stage == "ul2":
            self._epoch.share_memory_()  # so that it reaches persistent workers
            rows = NoiseKeyedRows(rows, epoch)
        dataset = as_dataset(rows, uuid.uuid4().hex)
        if self.config.stage == "ul2" and epoch is self._epoch:
            dataset.set_epoch = self._epoch.fill_
        return dataset

    def _endless(self, stream: Stream, args: Any, settings: Settings, callbacks: list[Any], *, seals: bool) -> Any:
        if args.max_steps <= 0:
            raise ConfigError(
                "A stream has no length, so the trainer cannot count epochs. Set `max_steps` in its arguments."
            )
        if args.accelerator_config.split_batches:
            raise ConfigError("Each rank reads its own share of a stream, so `split_batches` cannot apply. Remove it.")
        settings.set(args.accelerator_config, "dispatch_batches", False, "each rank reads its own share")
        settings.set(args, "dataloader_in_order", True, "resuming counts on it")
        settings.reset("train_sampling_strategy", "a stream shuffles itself")
        settings.reset("data_seed", "a stream's order follows the recipe's `seed`")
        # GRPO and RLOO repeat each prompt across ranks, so every rank reads them all, and resumes by skipping.
        is_split = self.config.stage != "prompt"
        layout = Layout(args.world_size, args.dataloader_num_workers, args.train_batch_size)
        reader = EndlessReader(
            replace(stream, seals=seals), layout, arrays=self.config.stage in TOKEN_STAGES, is_split=is_split
        )
        if is_split:
            callbacks.append(StreamCallback(reader, resumes=args.ignore_data_skip is not True))
            settings.set(args, "ignore_data_skip", args.ignore_data_skip or SEEKS_INSTEAD, "the stream seeks instead")
        return endless_dataset(reader, splittable=is_split)


class _EpochCallback(TrainerCallback):
    def __init__(self, epoch: Any) -> None:
        self._epoch = epoch

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._epoch.fill_(int(state.epoch or 0))


def _check_layout(model: Any, config: DataConfig) -> None:
    wanted = getattr(getattr(model, "config", None), "is_encoder_decoder", None)
    if wanted is not None and wanted != bool(config.encoder_decoder):
        kinds = {False: "a decoder-only", True: "an encoder-decoder"}
        raise ConfigError(
            f"The rows are laid out for {kinds[not wanted]} model, and this is {kinds[wanted]} one. "
            f"Set `encoder_decoder: {str(wanted).lower()}`."
        )


def _one_or_many(named: dict[str, Any]) -> Any:
    return named if len(named) > 1 else next(iter(named.values()), None)
