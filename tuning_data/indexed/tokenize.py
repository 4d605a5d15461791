"""Datasets to a token store, through the shard cache: only shards that are not there yet are encoded."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from datasets.utils import tqdm

from tuning_data.config import DatasetConfig
from tuning_data.config.effects import Affects, keys_that_affect
from tuning_data.encode.dataset_encoder import DatasetEncoder
from tuning_data.encode.images import images_unchanged, processor_digest
from tuning_data.errors import DataError, TuningDataError
from tuning_data.hashing import digest
from tuning_data.indexed.workers import run_in_order
from tuning_data.pipeline import Pipeline
from tuning_data.plan.ledger import RowLedger, nothing_left
from tuning_data.plan.select import KeyFilter
from tuning_data.ranks import is_main_process
from tuning_data.read.bad_rows import BadRows
from tuning_data.read.shards import Shard, leading_shards
from tuning_data.read.sources import Source
from tuning_data.report import DatasetReport
from tuning_data.store.cache import CACHE_VERSION, ShardCache, note_use, read_shard, serialize
from tuning_data.store.megatron import MappedShard
from tuning_data.store.origins import ShardStart, SourceFile
from tuning_data.store.token_store import CachedShard, ShardHandle, TokenStore
from tuning_data.tasks.shard_encoder import ShardEncoder


@dataclass
class Tokenized:
    """The tokens of some datasets, and a ledger for each."""

    store: TokenStore
    ledgers: list[RowLedger]
    _bad_rows: list[BadRows]

    def first_bad_row(self) -> str:
        """To follow an error, since skipped rows may be why a dataset is empty."""
        return next((f" The first bad row: {own.messages[0]}" for own in self._bad_rows if own.messages), "")

    def record_bad_rows(self, reports: dict[str, DatasetReport]) -> None:
        for ledger, bad_rows in zip(self.ledgers, self._bad_rows):
            bad_rows.record(reports.get(ledger.name) or DatasetReport())


@dataclass
class _ShardToEncode:
    dataset: int
    shard: Shard
    digest: str
    rows: int | None  # how many count, if `max_samples` ends within the shard
    is_cached: bool


@dataclass
class _EncodeAndCache:
    """The workers' job. Those on this machine write to the cache themselves; others send the shard back."""

    encoders: list[ShardEncoder]
    filters: list[KeyFilter | None]
    caches: list[ShardCache] | None

    def warm_up(self) -> None:
        self.encoders[0].texts.warm_up()

    def __call__(self, item: _ShardToEncode) -> bytes | TuningDataError | None:
        try:
            encoded = self.encoders[item.dataset].encode(item.shard, wanted=self.filters[item.dataset])
            line_breaks = np.count_nonzero(np.frombuffer(item.shard.payload, np.uint8) == ord("\n"))
            content = serialize(replace(encoded, line_breaks=int(line_breaks)))
            if not self.caches:
                return content
            self.caches[item.dataset].write(item.digest, content)
        except TuningDataError as error:  # returned, so that no executor wraps it in a traceback
            return error
        return None


@dataclass
class _DatasetShards:
    """One dataset's encoded shards, as they are collected in order."""

    name: str
    cache: ShardCache
    bad_rows: BadRows
    shards: list[tuple[ShardHandle, ShardStart]] = field(default_factory=list)
    _next_line: int = 1

    def add_cached(self, item: _ShardToEncode) -> None:
        shard, path = item.shard, self.cache.path(item.digest)
        encoded = read_shard(path)
        try:
            self.bad_rows.check(shard, encoded, range(item.rows or len(encoded.row_lines)))
        except DataError:
            path.unlink(missing_ok=True)  # the cause may pass, as when a handler calls a service
            raise
        line = shard.first_line
        if shard.seek:  # a file's shards come in order, so its lines need not be counted again
            line = self._next_line if shard.seek[1] else 1
            self._next_line = line + encoded.line_breaks
        self.shards.append((CachedShard(path), ShardStart(SourceFile(self.name, shard.source), line, shard.first_row)))
        note_use(path, self.name)

    def add_megatron(self, prefix: str, vocabulary_size: int, *, by_content: bool) -> None:
        for mapped in MappedShard.all_of(prefix, by_content=by_content):
            mapped.check(vocabulary_size)
            self.shards.append((mapped, ShardStart(SourceFile(self.name, prefix), row=mapped.first_document + 1)))


def tokenize(
    pipeline: Pipeline,
    entries: list[DatasetConfig],
    filters: list[KeyFilter | None] | None = None,
    *,
    needs_keys: bool = False,
) -> Tokenized:
    """`needs_keys` has a Megatron prefix read through for its rows' keys, even where no option needs them."""
    filters = filters or [None] * len(entries)
    sources = [Source.find(entry) for entry in entries]
    encoders = [pipeline.shard_encoder(entry) for entry in entries]
    datasets = []
    for entry, encoder, wanted in zip(entries, encoders, filters):
        cache = ShardCache.under(pipeline.cache_dir, _cache_key(pipeline, entry, encoder, wanted))
        datasets.append(
            _DatasetShards(str(entry.name), cache, BadRows(entry.on_bad_row, pipeline.rejected_file(entry)))
        )
    needs_keys = needs_keys or any(entry.eval_size or entry.deduplicate for entry in entries)
    for source, own, wanted in zip(sources, datasets, filters):
        for prefix in [] if wanted or source.config.handlers else source.prefixes:
            if pipeline.task.support.reads_conversations:
                raise DataError(
                    f"Dataset {own.name!r} is a Megatron prefix, which fits the stages pt and ul2. Change `stage`."
                )
            own.add_megatron(prefix, len(pipeline.tokenizer), by_content=needs_keys)
    caches = [own.cache for own in datasets] if pipeline.config.executor == "local" else None
    _encode_missing(pipeline, _EncodeAndCache(encoders, filters, caches), sources, datasets)

    if empty := next((own for own in datasets if not own.shards), None):
        raise nothing_left(empty.name, DatasetReport())
    store = TokenStore([each for own in datasets for each in own.shards], pipeline.task.encoder.sequences_per_example)
    edges = np.cumsum([0, *(len(own.shards) for own in datasets)]).tolist()
    ledgers = [RowLedger(entry, store, range(first, stop)) for entry, first, stop in zip(entries, edges, edges[1:])]
    return Tokenized(store, ledgers, [own.bad_rows for own in datasets])


def _cache_key(pipeline: Pipeline, entry: DatasetConfig, encoder: ShardEncoder, wanted: KeyFilter | None) -> str:
    """Of all that decides a shard's tokens, besides the shard."""
    template, handlers, reference = pipeline.template_of(entry), pipeline.handlers_of(entry), pipeline.texts.reference
    options = {
        key: getattr(section, key)
        for section in (pipeline.config, entry)
        for key in keys_that_affect(type(section), Affects.TOKENS)
    }
    # These count by what they stand for.
    options |= {
        "encoder_decoder": pipeline.task.name,
        "chat_template": template,
        "split_length": entry.split_length,
        "handlers": [handler.digest() for handler in handlers],
    }
    used = repr(template) + repr([handler.arguments for handler in handlers])
    special_tokens = {name: token for name, token in reference.tokenizer.special_tokens_map.items() if name in used}
    tokenizer = (
        reference.digest,
        pipeline.task.target_sample,
        special_tokens,
        processor_digest(pipeline.processor),
    )
    assert isinstance(encoder.examples, DatasetEncoder)
    return digest(CACHE_VERSION, options, tokenizer, encoder.examples.dated_sample(), repr(wanted))


def _encode_missing(
    pipeline: Pipeline, job: _EncodeAndCache, sources: list[Source], datasets: list[_DatasetShards]
) -> None:
    def shards() -> Iterator[_ShardToEncode]:
        for index, (source, own) in enumerate(zip(sources, datasets)):
            for shard, rows in leading_shards([] if own.shards else source.parts(), source.config.max_samples):
                key = shard.digest()
                # Images are files of their own, which a shard's digest does not cover.
                is_cached = own.cache.has(key) and (
                    pipeline.processor is None or images_unchanged(read_shard(own.cache.path(key)))
                )
                yield _ShardToEncode(index, shard, key, rows, is_cached)

    results = run_in_order(
        job,
        shards(),
        lambda item: 0 if item.is_cached else len(item.shard.payload),
        executor=pipeline.config.executor,
        count=pipeline.config.num_workers,
    )
    progress: dict[str, Any] = {"unit": "B", "unit_scale": True, "delay": 0.5, "leave": False}
    with closing(results), tqdm(desc="Tokenizing", disable=not is_main_process(), **progress) as bar:
        for item, result in results:
            if isinstance(result, TuningDataError):
                raise result
            if result is not None:
                datasets[item.dataset].cache.write(item.digest, result)
            datasets[item.dataset].add_cached(item)
            bar.update(len(item.shard.payload))
