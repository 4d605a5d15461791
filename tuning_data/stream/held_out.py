"""A stream's evaluation sets, which are indexed, and the rows that it holds out for them."""

from tuning_data.config import DatasetConfig
from tuning_data.errors import DataError
from tuning_data.indexed.prepare import Prepared, evaluation_of, plan_tokenized
from tuning_data.indexed.rendezvous import turn_to_build
from tuning_data.indexed.tokenize import tokenize
from tuning_data.pipeline import Pipeline
from tuning_data.plan.select import KeyFilter, Selector
from tuning_data.report import Report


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
