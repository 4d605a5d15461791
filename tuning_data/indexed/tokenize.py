"""Datasets to a token store, through the shard cache: only shards that are not there yet are encoded."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from tuning_data.config import DatasetConfig
from tuning_data.config.dataset import BY_ROW
from tuning_data.config.effects import Affects, keys_that_affect
from tuning_data.encode.dataset_encoder import DatasetEncoder
from tuning_data.errors import DataError, TuningDataError
from tuning_data.hashing import digest
from tuning_data.indexed.bundles import Bundle, bundled
from tuning_data.indexed.megatron_source import mapped_shards
from tuning_data.indexed.progress_bar import progress_bar
from tuning_data.indexed.source_shards import FileFacts, source_shards
from tuning_data.indexed.workers import run_in_order
from tuning_data.media.processor import processor_digest
from tuning_data.pipeline import Pipeline
from tuning_data.plan.ledger import RowLedger, nothing_left
from tuning_data.plan.select import KeyFilter
from tuning_data.read import shards
from tuning_data.read.bad_rows import BadRows, count_bad_rows
from tuning_data.read.shards import Shard, reading
from tuning_data.read.sources import Source
from tuning_data.report import CONTAMINATED, DatasetReport
from tuning_data.store.cache import CACHE_VERSION, ShardCache, deserialize, note_use, read_shard, serialize
from tuning_data.store.file_index import FileIndex
from tuning_data.store.origins import ShardStart, SourceFile, place_among
from tuning_data.store.stamps import are_unchanged
from tuning_data.store.token_store import CachedShard, HeldShard, PlacedShard, TokenStore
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
            bad_rows.add_contaminated(self.store, ledger.by_shard(ledger.dropped_as(CONTAMINATED)))
            bad_rows.record(reports.get(ledger.name) or DatasetReport())


@dataclass
class _ShardToEncode:
    dataset: int
    shards: list[Shard]
    digest: str


@dataclass
class _EncodeAndCache:
    """The workers' job. They write to the cache themselves, unless they are on other machines, and return the file.

    A shard with a bad row is sent back too, as it must not be kept if it stops the run: the cause may pass.
    """

    encoders: list[ShardEncoder]
    filters: list[KeyFilter | None]
    caches: list[ShardCache] | None

    def warm_up(self) -> None:
        self.encoders[0].warm_up()

    def __call__(self, item: _ShardToEncode) -> Path | bytes | TuningDataError:
        try:
            encoded = self.encoders[item.dataset].encode(item.shards, wanted=self.filters[item.dataset])
            if not self.caches or count_bad_rows(encoded):
                return serialize(encoded)
            return self.caches[item.dataset].write(item.digest, serialize(encoded))
        except TuningDataError as error:  # returned, so that no executor wraps it in a traceback
            return error


@dataclass
class _DatasetShards:
    """One dataset's encoded shards, as they are collected in order."""

    name: str
    source: Source
    index: FileIndex[FileFacts]
    cache: ShardCache
    bad_rows: BadRows
    shards: list[PlacedShard] = field(default_factory=list)

    def bundles(self) -> Iterator[tuple[Bundle, int | None]]:
        """Each with how many rows `max_samples` still wants."""
        rows = self.source.config.max_samples
        for bundle in bundled(source_shards(self.source, self.index), len(self.source.items)):
            yield bundle, rows
            if rows is not None and (rows := rows - bundle.rows) <= 0:
                return

    def cached(self, bundle: Bundle, rows: int | None) -> Path | None:
        """A job that skips bad rows keeps to the result that has them, whatever another job has found since."""
        results = ((read_shard(path), path) for path in self.cache.results(bundle.digest))
        usable = [
            (count_bad_rows(encoded), path)
            for encoded, path in results
            if (self.bad_rows.skips or not count_bad_rows(encoded, rows)) and are_unchanged(encoded.file_stamps)
        ]
        return max(usable, default=(0, None))[1]

    def add(self, bundle: Bundle, rows: int | None, result: Path | bytes) -> Path:
        starts = bundle.starts(self.name)
        place = partial(place_among, starts)
        if isinstance(result, bytes):
            if not self.bad_rows.skips:
                self.bad_rows.check(HeldShard(deserialize(result)), place, rows)
            result = self.cache.write(bundle.digest, result)
        shard = CachedShard(result)
        self.bad_rows.check(shard, place, rows)
        bundle.members[-1].facts.rows = shard.open().source_count - starts[-1].from_row
        self.shards.append((shard, *starts))
        note_use(result, self.name)
        return result

    def finish(self) -> None:
        """A file that changed after its last byte was read is refused too, as the result would be out of date."""
        for file in self.source.files:
            with reading(file.name):
                file.check()
        self.index.save()

    def add_megatron(self, prefix: str, pipeline: Pipeline, *, needs_keys: bool) -> None:
        for mapped in mapped_shards(prefix, len(pipeline.tokenizer), pipeline.cache_dir, needs_keys=needs_keys):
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
    # A stream that holds out its first rows must not download all the rest.
    sources = [
        Source.find(entry, download=not (wanted and entry.max_samples)) for entry, wanted in zip(entries, filters)
    ]
    encoders = [pipeline.shard_encoder(entry) for entry in entries]
    datasets, caches = [], dict[str, ShardCache]()
    for entry, source, encoder, wanted in zip(entries, sources, encoders, filters):
        key = _cache_key(pipeline, entry, encoder, wanted)
        cache = caches.setdefault(key, ShardCache(pipeline.cache_dir, key))
        index = FileIndex[FileFacts](pipeline.cache_dir, entry.paths, _index_key(entry, key), FileFacts)
        bad_rows = BadRows(entry.on_bad_row, pipeline.rejected_file(entry))
        datasets.append(_DatasetShards(str(entry.name), source, index, cache, bad_rows))
    needs_keys = needs_keys or any(entry.eval_size or entry.deduplicate for entry in entries)
    for source, own, wanted, encoder in zip(sources, datasets, filters, encoders):
        for prefix in [] if wanted or _needs_records(source.config, encoder) else source.prefixes:
            if pipeline.task.support.reads_conversations:
                raise DataError(
                    f"Dataset {own.name!r} is a Megatron prefix, which fits the stages pt and ul2. Change `stage`."
                )
            own.add_megatron(prefix, pipeline, needs_keys=needs_keys)
    own_caches = [own.cache for own in datasets] if pipeline.config.executor == "local" else None
    _encode_missing(pipeline, _EncodeAndCache(encoders, filters, own_caches), datasets)
    for own in datasets:
        own.finish()

    if empty := next((own for own in datasets if not own.shards), None):
        raise nothing_left(empty.name, DatasetReport())
    store = TokenStore([each for own in datasets for each in own.shards], pipeline.task.encoder.sequences_per_example)
    edges = np.cumsum([0, *(len(own.shards) for own in datasets)]).tolist()
    ledgers = [RowLedger(entry, store, range(first, stop)) for entry, first, stop in zip(entries, edges, edges[1:])]
    return Tokenized(store, ledgers, [own.bad_rows for own in datasets])


def _needs_records(entry: DatasetConfig, encoder: ShardEncoder) -> bool:
    """If not, a Megatron prefix is mapped as it is."""
    return bool(entry.handlers or encoder.benchmarks or (entry.eval_size and entry.split_by != BY_ROW))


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
        "split_by": pipeline.grouping_of(entry),
        "decontaminate": encoder.benchmarks and encoder.benchmarks.digest,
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


def _index_key(entry: DatasetConfig, cache_key: str) -> object:
    """Of all that decides a file's shards, besides its bytes."""
    options = {key: getattr(entry, key) for key in keys_that_affect(DatasetConfig, Affects.SOURCE) if key != "path"}
    return cache_key, options, shards.SHARD_BYTES


def _encode_missing(pipeline: Pipeline, job: _EncodeAndCache, datasets: list[_DatasetShards]) -> None:
    waiting: deque[tuple[_DatasetShards, Bundle, int | None, Path | None]] = deque()
    # A shard that comes twice is encoded once, so that the ranks which only look it up find the same result.
    encoded: dict[tuple[ShardCache, str], Path] = {}
    begun: set[tuple[ShardCache, str]] = set()

    def missing() -> Iterator[_ShardToEncode | None]:
        for number, own in enumerate(datasets):
            for bundle, rows in () if own.shards else own.bundles():
                key = own.cache, bundle.digest
                waiting.append((own, bundle, rows, path := own.cached(bundle, rows)))
                if path or key in begun:
                    yield None
                else:
                    begun.add(key)
                    yield _ShardToEncode(number, bundle.read(), bundle.digest)
                if bundle.members[0].facts.is_oversized and not own.bad_rows.skips:
                    return  # it ends the run, which must not wait for the end of an endless row

    results = run_in_order(
        job,
        missing(),
        lambda item: sum(len(shard.payload) for shard in item.shards) if item else 0,
        executor=pipeline.config.executor,
        count=pipeline.config.num_workers,
    )
    with closing(results), progress_bar() as bar:
        for item, result in results:
            if isinstance(result, TuningDataError):
                raise result
            own, bundle, rows, path = waiting.popleft()
            key = own.cache, bundle.digest
            path = own.add(bundle, rows, result or path or encoded[key])
            if item:
                encoded[key] = path
            bar.update(bundle.size)
