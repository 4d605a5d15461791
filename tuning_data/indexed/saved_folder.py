"""A recipe's `tokenized_path`: whether what is there still holds, and saving a new one."""

from pathlib import Path

from tuning_data.errors import ConfigError, DataError
from tuning_data.indexed.folder_readme import folder_readme
from tuning_data.indexed.provenance import differences
from tuning_data.pipeline import Pipeline
from tuning_data.ranks import is_first_on_node
from tuning_data.report import Report
from tuning_data.store import tokenized_path
from tuning_data.store.rows import Rows
from tuning_data.store.tokenized_path import MANIFEST_VERSION, Manifest, Outdated, Provenance


def folder_of(pipeline: Pipeline) -> Path:
    return Path(str(pipeline.config.tokenized_path)).expanduser()


def current_manifest(pipeline: Pipeline) -> Manifest | None:
    """None where there is no folder yet. One that was made from something else is refused."""
    folder, can_build = folder_of(pipeline), bool(pipeline.config.datasets)
    if tokenized_path.is_vacant(folder):
        if can_build:
            return None
        raise ConfigError(f"There is nothing at the tokenized_path {folder}. Check it, or give `datasets` to build it.")
    manifest = tokenized_path.read_manifest(folder)
    if manifest is None:
        raise DataError(
            f"{folder} exists and was not written by tuning-data, so it is left alone. Choose another `tokenized_path`."
        )
    if changes := list(differences(manifest.provenance, pipeline)):
        raise Outdated(
            f"The tokenized_path {folder} no longer matches this recipe: {'; '.join(changes[:5])}. Set `rebuild: "
            f"true`{'' if can_build else ' and give `datasets`'} to replace it, or choose another `tokenized_path`."
        )
    return manifest


def usable_manifest(pipeline: Pipeline) -> Manifest | None:
    """Of a folder that is current and undamaged. None where it is to be built, or built again."""
    try:
        if manifest := pipeline.saved or current_manifest(pipeline):
            tokenized_path.check_contents(
                folder_of(pipeline), manifest, pipeline.cache_dir, thoroughly=is_first_on_node()
            )
    except Outdated:
        if pipeline.config.rebuild and pipeline.config.datasets:
            return None
        raise
    return manifest


def save(
    pipeline: Pipeline, provenance: Provenance, train: Rows, evaluation: dict[str, Rows], report: Report
) -> Manifest:
    names = tokenized_path.split_folders(list(evaluation))
    splits = {"train": train} | {names[name]: rows for name, rows in evaluation.items()}
    manifest = Manifest(MANIFEST_VERSION, provenance, pipeline.chat_template, names, report)
    tokenized_path.save(folder_of(pipeline), splits, manifest, folder_readme(pipeline, splits), pipeline.cache_dir)
    return manifest
