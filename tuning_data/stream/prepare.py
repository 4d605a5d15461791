"""Setting a stream up: finding its datasets' parts, and holding rows out. Evaluation sets are indexed."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

from tuning_data.config import DatasetConfig
from tuning_data.errors import DataError
from tuning_data.hashing import digest
from tuning_data.indexed.prepare import Prepared, evaluation_of, plan_tokenized, prepare_indexed
from tuning_data.indexed.rendezvous import turn_to_build
from tuning_data.indexed.tokenize import tokenize
from tuning_data.pipeline import Pipeline
from tuning_data.plan.ledger import nothing_left
from tuning_data.plan.mix import Mix, set_shares
from tuning_data.plan.select import KeyFilter, Selector
from tuning_data.read.code_digest import code_digest
from tuning_data.read.shards import Part, Shard
from tuning_data.read.sources import Source
from tuning_data.report import DatasetReport, Report
from tuning_data.stream.buffers import LiveBuffers, SavedBuffers
from tuning_data.stream.dataset_reader import StreamedDataset
from tuning_data.stream.stream import Stream

_PROBE = " Hello, World! é 12\n"


def prepare_stream(pipeline: Pipeline) -> Prepared[Stream]:
    config, task = pipeline.config, pipeline.task
    if config.tokenized_path:
        saved = prepare_indexed(pipeline)
        recipe = digest(config.seed, saved.train.lengths.astype("<i8").tobytes())
        stream = Stream(SavedBuffers(saved.train, config.seed), task.has_noise, recipe)
        return saved.with_train(stream)
    # First, so that a file which changes while rows are held out of it is refused.
    found, sizes, contents = map(list, zip(*(_found(pipeline, number) for number in range(len(pipeline.training)))))
    evaluation, held_out = stream_evaluation(pipeline)
    datasets = [replace(dataset, held_out=held_out) for dataset in found]
    if config.interleaves:
        mix = Mix([entry.weight or 1.0 for entry in pipeline.training], config.mix_by, config.stop)
    else:  # concatenated datasets advance together, as a shuffle of the whole would have them
        mix = Mix(sizes, "tokens", "all_exhausted_without_replacement")
    buffers, recipe = LiveBuffers(task, task.planner, mix, datasets), digest(pipeline.recipe_digest(), contents)
    return evaluation.with_train(Stream(buffers, task.has_noise, recipe, _encoding_digest(pipeline)))


def report_so_far(pipeline: Pipeline, data: Prepared[Stream]) -> Report:
    """With what this process's lanes have read."""
    if not (reports := data.train.progress.reports()):
        return data.report
    rows = {name: own.rows_kept - own.rows_held_out for name, own in reports.items()}
    set_shares(reports, rows, pipeline.config.mix_by)
    return replace(data.report, datasets=reports)


def _found(pipeline: Pipeline, number: int) -> tuple[StreamedDataset, int, str]:
    """A training dataset, its size in bytes, and a digest by which a position knows its content."""
    entry = pipeline.training[number]
    source = Source.find(entry, download=False)
    with source.keeping_downloads():
        parts = source.parts()
        first_shard = next((shard for part in parts for shard in part.shards()), None)
    if first_shard is None:
        raise nothing_left(str(entry.name), DatasetReport())
    size = source.approximate_bytes(first_shard)
    content = digest(size, len(parts), first_shard.digest())
    if entry.max_samples:
        parts = [Part(str(entry.name), partial(_first_rows, parts, entry.max_samples))]
    config, encoder = entry.model_copy(update={"max_samples": None}), pipeline.shard_encoder(entry)
    return StreamedDataset(number, config, encoder, parts, pipeline.rejected_file(entry)), size, content


def _first_rows(parts: list[Part], count: int) -> Iterator[Shard]:
    """It holds no shard itself, since the lane's budget covers only those that its readers hold."""
    shards = chain.from_iterable(part.shards() for part in parts)

    def next_shard() -> Shard | None:
        nonlocal count
        if shard := next(shards, None) if count else None:
            shard.rows = shard.rows[:count]
            count -= len(shard.rows)
        return shard

    return iter(next_shard, None)


def _encoding_digest(pipeline: Pipeline) -> str:
    """Of what the recipe's digest leaves out, and would change the rows.

    A tokenizer counts by what it does, since one that is loaded from a checkpoint may be written differently.
    """
    arguments = [[handler.arguments for handler in pipeline.handlers_of(entry)] for entry in pipeline.training]
    templates = [pipeline.template_of(entry) for entry in pipeline.training]
    return digest(code_digest(arguments, version=2), templates, pipeline.texts.reference.ids([_PROBE]).values.tolist())


def stream_evaluation(pipeline: Pipeline) -> tuple[Prepared[None], frozenset[int]]:
    """The evaluation sets, and the keys of the rows that training must pass over."""
    split = pipeline.with_held_out_rows
    if not split and not pipeline.evaluation:
        return Prepared(None, {}, Report()), frozenset()
    parts = [_held_out_part(entry, pipeline.config.seed) for entry in split]
    parts += [(entry, None) for entry in pipeline.evaluation]
    with turn_to_build(pipeline):
        tokenized = tokenize(pipeline, [entry for entry, _ in parts], [wanted for _, wanted in parts])
    held = tokenized.ledgers[: len(split)]
    for entry, ledger in zip(split, held):
        if len(ledger.keys) and not len(ledger.example_rows):
            raise DataError(
                f"Dataset {entry.name!r}: `eval_size: {entry.eval_size:g}` holds out no usable row. Raise it."
                f"{tokenized.first_bad_row()}"
            )
    plan = plan_tokenized(pipeline, tokenized, training=0)
    for entry in split:  # the stream itself counts these datasets' rows
        del plan.report.eval_datasets[str(entry.name)]
    plan.report.warn_of_losses()
    keys = frozenset(key for ledger in held for key in ledger.keys[ledger.example_rows].tolist())
    return evaluation_of(pipeline, tokenized, plan), keys


def _held_out_part(entry: DatasetConfig, seed: int) -> tuple[DatasetConfig, KeyFilter | None]:
    """For a fraction, the dataset is read through once.

    A count has a filter too, which passes every row: that gives a Megatron prefix's rows the keys that the stream will.
    """
    wanted, rows = Selector(entry, seed, sees_all_rows=False).evaluation_filter()
    return entry.model_copy(update={"eval_size": None, "subsample": None, "max_samples": rows}), wanted
