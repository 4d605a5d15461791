"""Indexed data: from a `tokenized_path` that still holds, or else planned over the cache."""

import logging
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from tuning_data.errors import DataError
from tuning_data.hashing import digest
from tuning_data.indexed import saved_folder
from tuning_data.indexed.provenance import check_files, provenance_of
from tuning_data.indexed.rendezvous import turn_to_build
from tuning_data.indexed.tokenize import Tokenized, tokenize
from tuning_data.pipeline import Pipeline
from tuning_data.plan.pieces import Plan
from tuning_data.plan.run import RunPlan, plan_run
from tuning_data.report import Report
from tuning_data.store.disk import CannotWrite
from tuning_data.store.rows import Rows
from tuning_data.store.saved_rows import SavedRows
from tuning_data.store.text_cache import cached_text
from tuning_data.store.tokenized_path import Manifest

logger = logging.getLogger(__name__)

Train = TypeVar("Train")
Other = TypeVar("Other")


@dataclass
class Prepared(Generic[Train]):
    """A recipe's data, ready to be served. `train` is `Rows`, a `Stream`, or None for evaluation alone."""

    train: Train
    evaluation: dict[str, Rows]
    report: Report
    unjoined: dict[str, Rows] = field(default_factory=dict)  # as `RunPlan` has it; a saved folder does not

    def with_train(self, train: Other) -> "Prepared[Other]":
        return Prepared(train, self.evaluation, self.report, self.unjoined)


def prepare_indexed(pipeline: Pipeline) -> Prepared[Rows]:
    if not pipeline.config.tokenized_path:
        with turn_to_build(pipeline):
            tokenized, plan, train = _planned(pipeline)
            return evaluation_of(pipeline, tokenized, plan).with_train(served_rows(pipeline, tokenized, train))
    manifest = saved_folder.usable_manifest(pipeline)
    if manifest is None:
        with turn_to_build(pipeline):
            manifest = saved_folder.usable_manifest(pipeline) or _save(pipeline)
    return _opened(pipeline, manifest)


def prepare_evaluation(pipeline: Pipeline) -> Prepared[None]:
    """A training dataset is read only if rows are held out of it."""
    training = pipeline.with_held_out_rows
    with turn_to_build(pipeline):
        tokenized = tokenize(pipeline, training + pipeline.evaluation)
        plan = plan_tokenized(pipeline, tokenized, len(training), mixes=False)
        plan.report.warn_of_losses()
        plan.report.train_rows = 0
        return evaluation_of(pipeline, tokenized, plan)


def evaluation_of(pipeline: Pipeline, tokenized: Tokenized, plan: RunPlan) -> Prepared[None]:
    evaluation, unjoined = (
        {name: served_rows(pipeline, tokenized, own) for name, own in plans.items()}
        for plans in (plan.evaluation, plan.unjoined)
    )
    return Prepared(None, evaluation, plan.report, unjoined)


def plan_tokenized(pipeline: Pipeline, tokenized: Tokenized, training: int, *, mixes: bool = True) -> RunPlan:
    """The first `training` datasets are for training, and the rest for evaluation.

    Where they are only some of the recipe's, their mix would not be the recipe's, so `mixes` is turned off.
    """
    planner = pipeline.task.planner
    if not mixes:
        planner = replace(planner, config=planner.config.model_copy(update={"mix": "concat", "phases": []}))
    try:
        plan = plan_run(
            planner,
            tokenized.ledgers[:training],
            tokenized.ledgers[training:],
            joins_documents=pipeline.task.joins_documents,
        )
    except DataError as error:
        raise DataError(f"{error}{tokenized.first_bad_row()}") from None
    tokenized.record_bad_rows(plan.report.datasets | plan.report.eval_datasets)
    return plan


def served_rows(pipeline: Pipeline, tokenized: Tokenized, plan: Plan) -> Rows:
    """Tokens are served from their shards. Text is first written to a file of its own."""
    store = tokenized.store
    if not pipeline.task.serves_text:
        return _lazy_rows(pipeline, tokenized, plan)
    shards = store.scan(range(len(store)))
    content = [digest(each.example_extras.values.data, each.example_extras.offsets.data) for each in shards]
    key = digest(content, store.sequences_per_example, plan.sequences.tobytes())
    return _from_text_cache(pipeline, key, _lazy_rows(pipeline, tokenized, plan))


def _lazy_rows(pipeline: Pipeline, tokenized: Tokenized, plan: Plan) -> Rows:
    return pipeline.task.rows(tokenized.store, plan)


def _planned(pipeline: Pipeline) -> tuple[Tokenized, RunPlan, Plan]:
    tokenized = tokenize(pipeline, pipeline.training + pipeline.evaluation)
    plan = plan_tokenized(pipeline, tokenized, len(pipeline.training))
    assert plan.train is not None
    plan.report.warn_of_losses()
    return tokenized, plan, plan.train


def _save(pipeline: Pipeline) -> Manifest:
    provenance = provenance_of(pipeline)
    tokenized, plan, train = _planned(pipeline)
    check_files(provenance, pipeline)
    evaluation = {name: _lazy_rows(pipeline, tokenized, own) for name, own in plan.evaluation.items()}
    return saved_folder.save(pipeline, provenance, _lazy_rows(pipeline, tokenized, train), evaluation, plan.report)


def _opened(pipeline: Pipeline, manifest: Manifest) -> Prepared[Rows]:
    def rows(split: str, *, is_streamed: bool = False) -> Rows:
        own = SavedRows(saved_folder.folder_of(pipeline), manifest, split)
        if is_streamed or not pipeline.task.serves_text:
            return own
        # A copy, or the trainer's `map` would write into the folder.
        content = [entry for name, entry in manifest.contents.items() if name.startswith(f"{split}/data-")]
        return _from_text_cache(pipeline, digest(content), own)

    evaluation = {name: rows(split) for name, split in manifest.splits.items()}
    report = replace(manifest.report, sharing_needs=pipeline.task.planner.sharing_needs)
    return Prepared(rows("train", is_streamed=pipeline.config.streaming), evaluation, report)


def _from_text_cache(pipeline: Pipeline, key: str, rows: Rows) -> Rows:
    try:
        return cached_text(pipeline.cache_dir, key, rows, ", ".join(str(entry.name) for entry in pipeline.leading))
    except CannotWrite as error:
        logger.warning("%s Until it can be written, the trainer tokenizes on every rank, at every start.", error)
        return rows
