"""Datasets to a token store, through the shard cache: only shards that are not there yet are encoded."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from datasets.utils import tqdm

from tuning_data.build.bad_rows import BadRows
from tuning_data.build.setup import Setup
from tuning_data.build.workers import run_in_order
from tuning_data.config import DatasetConfig
from tuning_data.encode.shard import ShardEncoder
from tuning_data.errors import DataError, TuningDataError
from tuning_data.hashing import digest
from tuning_data.plan.corpus import Corpus
from tuning_data.plan.run import nothing_left
from tuning_data.plan.sample import KeyFilter
from tuning_data.ranks import is_main_process
from tuning_data.read.shards import Part, Shard
from tuning_data.read.sources import Source
from tuning_data.report import DatasetReport
from tuning_data.store.cache import ShardCache, read_shard, serialize
from tuning_data.store.megatron import Stretch
from tuning_data.store.tokens import CachedShard, Stored, TokenStore


@dataclass
class _Task:
    dataset: int
    shard: Shard
    digest: str
    rows: int | None  # how many count, if `max_samples` ends within the shard
    is_cached: bool


@dataclass
class _Encoding:
    """The job. Workers on this machine write to the cache themselves; others send the shard back."""

    encoders: list[ShardEncoder]
    filters: list[KeyFilter | None]
    caches: list[ShardCache] | None

    def warm_up(self) -> None:
        self.encoders[0].texts.warm_up()

    def __call__(self, task: _Task) -> bytes | TuningDataError | None:
        try:
            content = serialize(self.encoders[task.dataset].encode(task.shard, wanted=self.filters[task.dataset]))
            if not self.caches:
                return content
            self.caches[task.dataset].write(task.digest, content)
        except TuningDataError as error:  # returned, so that no executor wraps it in a traceback
            return error
        return None


@dataclass
class _Collected:
    bad_rows: BadRows
    handles: list[Stored] = field(default_factory=list)
    places: list[Callable[[int], str]] = field(default_factory=list)


@dataclass
class Tokenized:
    store: TokenStore
    corpora: list[Corpus]
    _bad_rows: list[BadRows]

    def first_bad_row(self) -> str:
        """To follow an error, since skipped rows may be why a dataset is empty."""
        return next((f" The first bad row: {own.messages[0]}" for own in self._bad_rows if own.messages), "")

    def record_bad_rows(self, reports: dict[str, DatasetReport]) -> None:
        for corpus, bad_rows in zip(self.corpora, self._bad_rows):
            bad_rows.record(reports.get(corpus.name) or DatasetReport())


def tokenize(
    setup: Setup, entries: list[DatasetConfig], filters: list[KeyFilter | None] | None = None, *, keyed: bool = False
) -> Tokenized:
    """`keyed` has a Megatron prefix read through for its rows' keys, even where no option needs them."""
    config, filters = setup.config, filters or [None] * len(entries)
    sources = [Source.find(entry) for entry in entries]
    encoders = [setup.encoder(entry) for entry in entries]
    keys = [digest(encoder.digest, repr(wanted)) for encoder, wanted in zip(encoders, filters)]
    caches = [ShardCache.under(setup.cache_dir, key) for key in keys]
    collected = [_Collected(BadRows(entry, setup.rejected_file(entry))) for entry in entries]
    by_content = keyed or any(entry.eval_size or entry.deduplicate for entry in entries)
    for source, own, wanted in zip(sources, collected, filters):
        if source.prefixes and not (wanted or source.config.handlers):
            _map_megatron(setup, source, own, by_content=by_content)

    def tasks() -> Iterator[_Task]:
        for index, source in enumerate(sources):
            parts = [] if collected[index].handles else source.parts()
            for shard, rows in leading_shards(parts, source.config.max_samples):
                cache, key = caches[index], shard.digest()
                is_cached = cache.has(key) and encoders[index].is_current(partial(read_shard, cache.path(key)))
                yield _Task(index, shard, key, rows, is_cached)

    job = _Encoding(encoders, filters, caches if config.executor == "local" else None)
    results = run_in_order(
        job,
        tasks(),
        lambda task: 0 if task.is_cached else len(task.shard.payload),
        executor=config.executor,
        count=config.num_workers,
    )
    progress: dict[str, Any] = {"unit": "B", "unit_scale": True, "delay": 0.5, "leave": False}
    with closing(results), tqdm(desc="Tokenizing", disable=not is_main_process(), **progress) as bar:
        for task, result in results:
            if isinstance(result, TuningDataError):
                raise result
            if result is not None:
                caches[task.dataset].write(task.digest, result)
            _collect(task, caches[task.dataset], collected[task.dataset])
            caches[task.dataset].note_use(task.digest, str(entries[task.dataset].name))
            bar.update(len(task.shard.payload))
    return _as_corpora(entries, collected)


def leading_shards(parts: Iterable[Part], rows: int | None) -> Iterator[tuple[Shard, int | None]]:
    """The shards that hold the first `rows` rows, each with how many rows are still wanted."""
    for part in parts:
        for shard in part.shards():
            yield shard, rows
            if rows is not None and (rows := rows - len(shard.rows)) <= 0:
                return


def _collect(task: _Task, cache: ShardCache, own: _Collected) -> None:
    path = cache.path(task.digest)
    encoded = read_shard(path)
    try:
        own.bad_rows.check(task.shard, encoded, range(task.rows or len(encoded.row_lines)))
    except DataError:
        path.unlink(missing_ok=True)  # the cause may pass, as when a handler calls a service
        raise
    own.handles.append(CachedShard(path))
    own.places.append(partial(_place, replace(task.shard, payload=b""), own.handles[-1]))


def _place(shard: Shard, handle: Stored, row: int) -> str:
    return shard.place(row, int(handle.open().row_lines[row]))


def _map_megatron(setup: Setup, source: Source, own: _Collected, *, by_content: bool) -> None:
    if setup.config.stage not in ("pt", "ul2"):
        raise DataError(
            f"Dataset {source.config.name!r} is a Megatron prefix, which fits the stages pt and ul2. Change `stage`."
        )
    for prefix in source.prefixes:
        for stretch in Stretch.all_of(prefix, by_content=by_content):
            stretch.check(len(setup.tokenizer))
            own.handles.append(stretch)
            own.places.append(partial(_document_place, stretch))


def _document_place(stretch: Stretch, row: int) -> str:
    return f"{stretch.prefix}, document {stretch.first_document + row + 1}"


def _as_corpora(entries: list[DatasetConfig], collected: list[_Collected]) -> Tokenized:
    for entry, own in zip(entries, collected):
        if not own.handles:
            raise nothing_left(str(entry.name), DatasetReport())
    store = TokenStore([handle for own in collected for handle in own.handles])
    corpora, first = [], 0
    for entry, own in zip(entries, collected):
        corpora.append(Corpus(entry, store, range(first, first + len(own.handles)), own.places))
        first += len(own.handles)
    return Tokenized(store, corpora, [own.bad_rows for own in collected])
