"""Indexed data: from a `tokenized_path` that still holds, or else planned over the cache."""

import logging
import uuid
from pathlib import Path

from tuning_data.build.provenance import differences, provenance_of
from tuning_data.build.setup import Setup
from tuning_data.build.tokens import tokenize
from tuning_data.config import DataConfig
from tuning_data.config.dataset import SharedOptions
from tuning_data.errors import ConfigError, DataError
from tuning_data.plan.run import plan_run
from tuning_data.ranks import is_first_on_node, is_main_process
from tuning_data.report import Report
from tuning_data.serve.built import Built, Terms
from tuning_data.serve.indexed import as_dataset
from tuning_data.serve.planned import served_rows
from tuning_data.serve.rows import Rows, StoredRows
from tuning_data.store import saved

logger = logging.getLogger(__name__)


def prepare_indexed(setup: Setup) -> Built:
    if not setup.config.tokenized_path:
        with setup.turn_to_build():
            return setup.built(*_planned(setup))
    folder = Path(setup.config.tokenized_path).expanduser()
    if found := _open_if_current(setup, folder):
        return found
    with setup.turn_to_build():
        if found := _open_if_current(setup, folder):
            return found
        provenance = provenance_of(setup)
        train, evaluation, report = _planned(setup)
        folders = saved.split_folders(list(evaluation))
        splits = {"train": train} | {folders[name]: rows for name, rows in evaluation.items()}
        manifest = saved.Manifest(saved.MANIFEST_VERSION, provenance, setup.chat_template, folders, report)
        saved.remove_leftovers(folder)
        saved.save(folder, {name: as_dataset(rows, uuid.uuid4().hex) for name, rows in splits.items()}, manifest)
        return _open(setup, folder, manifest)


def _planned(setup: Setup) -> tuple[Rows, dict[str, Rows], Report]:
    tokenized, count = tokenize(setup, setup.training + setup.evaluation), len(setup.training)
    try:
        plan = plan_run(setup.shaper, tokenized.corpora[:count], tokenized.corpora[count:])
    except DataError as error:
        raise DataError(f"{error}{tokenized.first_bad_row()}") from None
    assert plan.train is not None
    tokenized.record_bad_rows(plan.report.datasets | plan.report.eval_datasets)
    warn_of_losses(plan.report)
    evaluation = {name: served_rows(setup.shaper, tokenized.store, own) for name, own in plan.evaluation.items()}
    return served_rows(setup.shaper, tokenized.store, plan.train), evaluation, plan.report


def warn_of_losses(report: Report) -> None:
    for name, own in (report.datasets | report.eval_datasets).items():
        if own.remarks() and is_main_process():
            logger.warning("Dataset %r, of %s rows: %s.", name, f"{own.rows_read:,}", "; ".join(own.remarks()))


def _open_if_current(setup: Setup, folder: Path) -> Built | None:
    """None where it is to be built."""
    config = setup.config
    if saved.is_vacant(folder):
        if not config.datasets:
            raise ConfigError(
                f"There is nothing at the tokenized_path {folder}. Check it, or give `datasets` to build it."
            )
        return None
    try:
        manifest = saved.read_manifest(folder)
        if manifest is None:
            raise DataError(
                f"{folder} exists and was not written by tuning-data, so it is left alone. "
                "Choose another `tokenized_path`."
            )
        if changes := list(differences(manifest.provenance, setup)):
            needs = "" if config.datasets else " and give `datasets`"
            raise saved.Outdated(
                f"The tokenized_path {folder} was made from something else: {'; '.join(changes[:5])}. "
                f"Set `rebuild: true`{needs} to replace it, or choose another `tokenized_path`."
            )
        saved.check_contents(folder, manifest, thoroughly=is_first_on_node())
        return _open(setup, folder, manifest)
    except saved.Outdated:
        if config.rebuild and config.datasets:
            return None
        raise


def _open(setup: Setup, folder: Path, manifest: saved.Manifest) -> Built:
    stored = {key: value for key, value in manifest.provenance.options.items() if key in DataConfig.model_fields}
    serving = {key: getattr(setup.config, key) for key in setup.config.model_fields_set - stored.keys()}
    try:
        config = DataConfig(**stored, **serving)
        terms = list(map(_terms, manifest.provenance.datasets))
    except ConfigError as error:
        raise DataError(f"The tokenized_path {folder} cannot be served with this recipe: {error}") from None
    evaluation: dict[str, Rows] = {
        name: StoredRows(saved.load(folder, split)) for name, split in manifest.splits.items()
    }
    train = StoredRows(saved.load(folder, "train"))
    return Built(train, evaluation, manifest.report, config, manifest.chat_template, terms)


def _terms(origin: saved.Origin) -> Terms:
    keys = "max_length", "overflow", "chat_template_kwargs"
    shared = SharedOptions.parse({key: origin.options.get(key) for key in keys})
    return Terms(origin.name, shared.max_length, shared.overflow, origin.template, shared.chat_template_kwargs)
