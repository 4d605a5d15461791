"""Streamed data: each dataset's supply of rows, and the rows that are held out from it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tuning_data.build.feed import Supply
from tuning_data.build.indexed import prepare_indexed, warn_of_losses
from tuning_data.build.setup import Setup
from tuning_data.build.tokens import leading_shards, tokenize
from tuning_data.build.windows import LiveWindows
from tuning_data.config import DatasetConfig
from tuning_data.errors import DataError
from tuning_data.hashing import digest
from tuning_data.plan.run import nothing_left, plan_run
from tuning_data.plan.sample import KeyFilter, Lottery
from tuning_data.read.shards import Part, Shard
from tuning_data.read.sources import Source
from tuning_data.report import DatasetReport, Report
from tuning_data.serve.built import Built
from tuning_data.serve.planned import served_rows
from tuning_data.serve.rows import Rows
from tuning_data.serve.stream import StoredWindows, Stream


def prepare_stream(setup: Setup) -> Built:
    """Evaluation sets stay indexed."""
    if setup.config.tokenized_path:
        return _over_stored_rows(prepare_indexed(setup))
    evaluation, report, held_out = _evaluation(setup)
    supplies = [_supply(setup, entry, held_out) for entry in setup.training]
    stream = Stream(
        LiveWindows(setup.shaper, supplies),
        fingerprint=digest(setup.digest(), [supply.fingerprint for supply in supplies]),
        keys_noise=setup.config.stage == "ul2",
        encoding=setup.encoding_digest(),
    )
    return setup.built(stream, evaluation, report)


def _over_stored_rows(built: Built) -> Built:
    rows, config = built.train, built.config
    assert not isinstance(rows, Stream)
    fingerprint = digest(config.seed, rows.lengths.astype("<i8").tobytes())
    return replace(built, train=Stream(StoredWindows(rows, config.seed), fingerprint, config.stage == "ul2"))


def _supply(setup: Setup, entry: DatasetConfig, held_out: frozenset[int]) -> Supply:
    source = Source.find(entry, download=False)
    parts = source.parts()
    first_shard = next((shard for part in parts for shard in part.shards()), None)
    if first_shard is None:
        raise nothing_left(str(entry.name), DatasetReport())
    size = source.approximate_bytes(first_shard)
    fingerprint = digest(size, len(parts), first_shard.digest())
    # Datasets that are concatenated advance together, as a shuffle of the whole would have them.
    weight = (entry.weight or 1.0) if setup.config.interleaves else size
    if entry.max_samples:
        parts = [Part(str(entry.name), partial(_first_rows, parts, entry.max_samples))]
    wanted = KeyFilter(Lottery.of(setup.config.seed, "subsample"), entry.subsample or 1, held_out)
    return Supply(setup.encoder(entry), parts, wanted, weight, setup.rejected_file(entry), fingerprint)


def _first_rows(parts: list[Part], count: int) -> Iterator[Shard]:
    for shard, wanted in leading_shards(parts, count):
        shard.rows = shard.rows[:wanted]
        yield shard


def _evaluation(setup: Setup) -> tuple[dict[str, Rows], Report, frozenset[int]]:
    """A count holds out a dataset's first rows. A fraction goes by content, and reads the dataset through once."""
    split = [entry for entry in setup.training if entry.eval_size]
    if not split and not setup.evaluation:
        return {}, Report(), frozenset()
    entries = [_held_out_part(entry) for entry in split]
    lottery = Lottery.of(setup.config.seed, "eval")
    # A count has a filter too, which takes every row: that keys a Megatron prefix's rows as the stream will.
    filters: list[KeyFilter | None] = [KeyFilter(lottery, min(entry.eval_size or 0, 1)) for entry in split]
    with setup.turn_to_build():
        tokenized = tokenize(setup, entries + setup.evaluation, filters + [None] * len(setup.evaluation))
    held = tokenized.corpora[: len(split)]
    for entry, corpus in zip(split, held):
        if len(corpus.keys) and not len(corpus.example_rows):
            raise DataError(
                f"Dataset {entry.name!r}: `eval_size: {entry.eval_size:g}` holds out no usable row. Raise it."
                f"{tokenized.first_bad_row()}"
            )
    plan = plan_run(setup.shaper, [], tokenized.corpora)
    tokenized.record_bad_rows(plan.report.eval_datasets)
    for entry in split:  # the stream itself counts these datasets' rows
        del plan.report.eval_datasets[str(entry.name)]
    warn_of_losses(plan.report)
    keys = frozenset(key for corpus in held for key in corpus.keys[corpus.example_rows].tolist())
    evaluation = {name: served_rows(setup.shaper, tokenized.store, own) for name, own in plan.evaluation.items()}
    return evaluation, plan.report, keys


def _held_out_part(entry: DatasetConfig) -> DatasetConfig:
    count = int(entry.eval_size or 0)
    return entry.model_copy(update={"eval_size": None, "subsample": None, "max_samples": count or entry.max_samples})
