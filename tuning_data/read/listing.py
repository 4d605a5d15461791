"""The data files that a folder, glob or URL stands for, in reading order."""

import glob
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import fsspec
import msgspec

from tuning_data.config import DatasetConfig
from tuning_data.errors import DataError, TuningDataError, show, suggest
from tuning_data.read.files import FILE_TYPES, File
from tuning_data.read.shards import unreadable
from tuning_data.store import datasets_folder

logger = logging.getLogger(__name__)
_NOT_DATA = re.compile(
    r"(readme|licen[sc]e|notice)((\..*)?\.(md|txt|rst))?|dataset_infos?\.(json|yaml)|_success", re.IGNORECASE
)
_HIDDEN = re.compile(rf"[/{re.escape(os.sep)}](\.|__)")
_SPLITS = "train", "test", "validation", "valid", "val", "dev", "eval", "evaluation"


def local_files(path: str, config: DatasetConfig) -> list[File]:
    """The data files at a path or glob; none if nothing is there."""
    place = Path(path).expanduser()
    if place.is_file():
        return [File(str(place))]
    if not place.is_dir():
        return _matching_files(place, config)
    if _is_saved_dataset(place):
        return _saved_files(place, config)
    if config.subset and not (config.data_dir or config.data_files):
        place = _subset_folder(place, config)
    place /= config.data_dir or ""
    if config.data_files:
        whole = config.model_copy(update={"data_files": None, "data_dir": None})
        found = {pattern: local_files(str(place / pattern), whole) for pattern in config.data_files}
        if missing := [pattern for pattern, files in found.items() if not files]:
            raise DataError(f"Dataset {config.name!r}: nothing in {place} matches {missing[0]!r}. Check `data_files`.")
        return [file for files in found.values() for file in files]
    walked = ((str(Path(folder, "*"))[:-1], names) for folder, _, names in os.walk(place, followlinks=True))
    names = [prefix + name for prefix, names in walked for name in names]
    return _data_files(_of_split(sorted(names), str(place), config), config)


def _matching_files(pattern: Path, config: DatasetConfig) -> list[File]:
    matches = sorted(glob.glob(str(pattern), recursive=True))  # noqa: PTH207 - Path.glob takes no absolute pattern
    saved = [Path(match) for match in matches if _is_saved_dataset(Path(match))]
    loose = [match for match in matches if Path(match).is_file() and not any(map(Path(match).is_relative_to, saved))]
    base = next((str(folder) for folder in pattern.parents if not glob.has_magic(str(folder))), ".")
    if config.split and (others := _of_other_splits(loose, base, config.split)):
        logger.warning(
            "Dataset %r: `split` does not narrow a glob, so %s is read too. To leave it out, change the glob.",
            config.name,
            others[0],
        )
    return [file for folder in saved for file in _saved_files(folder, config)] + _data_files(loose, config)


def _subset_folder(place: Path, config: DatasetConfig) -> Path:
    if (place / str(config.subset)).is_dir():
        return place / str(config.subset)
    logger.warning(
        "Dataset %r: %s has no folder %r for `subset`, so all of it is read.", config.name, place, config.subset
    )
    return place


def remote_files(url: str, config: DatasetConfig) -> list[File]:
    if url.startswith(("http://", "https://")):
        return [File(url)]
    options = {"token": config.token} if config.token else {}
    try:
        filesystem, path = fsspec.url_to_fs(url, **options)
        if filesystem.isfile(path):
            return [File(url, options)]
        names = _of_split(sorted(filesystem.find(path)), path, config) or sorted(filesystem.glob(path))
    except TuningDataError:
        raise
    except Exception as error:
        raise unreadable(url, error) from error
    return [File(file.url, options) for file in _data_files(map(filesystem.unstrip_protocol, names), config)]


def _of_split(names: list[str], folder: str, config: DatasetConfig) -> list[str]:
    """A folder's visible files. Where their names tell splits apart, test rows must not slip into training."""
    names = [name for name in names if not _HIDDEN.search(_within(name, folder))]
    if config.split and (wanted := _named(names, folder, config.split)):
        return wanted
    if names and config.split not in (None, "train"):
        raise DataError(f"No file in {folder} is named after the split {config.split!r}. Check `split`.")
    training, others = _named(names, folder, "train"), _of_other_splits(names, folder, "train")
    if training and others:
        raise DataError(
            f"{folder} holds files of several splits, such as {training[0]} and {others[0]}. "
            "Set `split` to the one to read, or use a glob to read them all."
        )
    if 0 < len(others) < len(names):
        logger.warning(
            "Dataset %r: reading %s with the rest, though it is named like another split. To leave it out, use a glob.",
            config.name,
            others[0],
        )
    return names


def _of_other_splits(names: list[str], folder: str, split: str) -> list[str]:
    return sorted(set(_named(names, folder, *_SPLITS)) - set(_named(names, folder, split)))


def _named(names: list[str], folder: str, *splits: str) -> list[str]:
    word = re.compile(rf"(?<![a-z])({'|'.join(map(re.escape, splits))})(?![a-z])", re.IGNORECASE)
    return [name for name in names if word.search(_within(name, folder))]


def _within(name: str, folder: str) -> str:
    """The rest of the name, from a separator on. `relpath` is slow enough to matter with thousands of files."""
    return name[len(folder) :] if name.startswith(folder + os.sep) else os.sep + os.path.relpath(name, folder)


def _data_files(names: Iterable[str], config: DatasetConfig) -> list[File]:
    files = [File(name) for name in names if not _NOT_DATA.fullmatch(name.rpartition("/")[2])]
    if passed_over := [file.name for file in files if not config.file_type and file.suffix not in FILE_TYPES]:
        logger.warning("Dataset %r: not reading files of unknown type: %s", config.name, show(passed_over))
    return [file for file in files if config.file_type or file.suffix in FILE_TYPES]


def _is_saved_dataset(folder: Path) -> bool:
    return datasets_folder.is_split(folder) or datasets_folder.has_splits(folder)


def _saved_files(folder: Path, config: DatasetConfig) -> list[File]:
    try:
        if datasets_folder.has_splits(folder):
            folder /= choose_split({split: split for split in datasets_folder.split_names(folder)}, config)
        return [File(str(file)) for file in datasets_folder.arrow_files(folder)]
    except (OSError, msgspec.DecodeError, KeyError, TypeError) as error:
        raise unreadable(str(folder), error) from error


def choose_split(rows: Any, config: DatasetConfig) -> Any:
    if not isinstance(rows, dict):
        return rows
    split = config.split or (next(iter(rows)) if len(rows) == 1 else "train")
    if split not in rows:
        raise DataError(f"Dataset {config.name!r} has no split {split!r}. Set `split`. {suggest(split, rows)}")
    return rows[split]
