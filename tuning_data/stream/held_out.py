"""A stream's evaluation sets, which are indexed, and the rows that it holds out for them."""

import numpy as np

from tuning_data.config import DatasetConfig
from tuning_data.config.dataset import BY_ROW
from tuning_data.errors import DataError
from tuning_data.indexed.prepare import Prepared, evaluation_of, plan_tokenized
from tuning_data.indexed.rendezvous import turn_to_build
from tuning_data.indexed.tokenize import tokenize
from tuning_data.pipeline import Pipeline
from tuning_data.plan.held_out import HeldOut
from tuning_data.plan.select import KeyFilter, Selector
from tuning_data.report import Report


def stream_evaluation(pipeline: Pipeline) -> tuple[Prepared[None], HeldOut]:
    """The evaluation sets, and what training must pass over."""
    split = pipeline.with_held_out_rows
    if not split and not pipeline.evaluation:
        return Prepared(None, {}, Report()), HeldOut({})
    with turn_to_build(pipeline):
        parts = [_held_out_part(pipeline, entry) for entry in split] + [(entry, None) for entry in pipeline.evaluation]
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
    held_out = HeldOut({ledger: np.arange(len(ledger.example_rows)) for ledger in held})
    return evaluation_of(pipeline, tokenized, plan), held_out


def _held_out_part(pipeline: Pipeline, entry: DatasetConfig) -> tuple[DatasetConfig, KeyFilter | None]:
    """For a fraction, the dataset is read through once. For a count of groups it is read twice, first to find them.

    A count of rows has a filter too, which passes all: so a Megatron prefix's rows get the keys that the stream gives.
    """
    selector, size = Selector(entry, pipeline.config.seed, sees_all_rows=False), entry.eval_size or 0
    part = entry.model_copy(update={"eval_size": None, "subsample": None})
    if size < 1:
        return part, selector.evaluation_filter(size)
    if entry.split_by == BY_ROW:
        return part.model_copy(update={"max_samples": int(size)}), selector.evaluation_filter(1)
    (ledger,) = tokenize(pipeline, [part], [selector.evaluation_filter(0)]).ledgers
    return part, selector.evaluation_filter(selector.threshold(ledger.groups(entry.split_by)))
