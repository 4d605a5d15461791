"""From a dataset's `path` to its files and parts. Nothing here reads rows."""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
import msgspec

from tuning_data.config import DatasetConfig
from tuning_data.errors import DataError, TuningDataError, show, suggest
from tuning_data.read.csv_files import csv_parts
from tuning_data.read.files import FILE_TYPES, File
from tuning_data.read.hub import download_from_modelscope, open_hub_dataset
from tuning_data.read.json_files import json_parts
from tuning_data.read.scripts import ScriptRows, script_at
from tuning_data.read.shards import Part, Shard, unreadable
from tuning_data.read.tables import arrow_parts, megatron_parts, object_parts, parquet_parts
from tuning_data.read.text_files import text_parts
from tuning_data.store.megatron import pair, prefix_at

logger = logging.getLogger(__name__)

_READERS: dict[str, Callable[[File, DatasetConfig], list[Part]]] = {
    "json": json_parts,
    "csv": csv_parts,
    "text": text_parts,
    "parquet": parquet_parts,
    "arrow": arrow_parts,
}
_NOT_DATA = re.compile(r"(readme|license|licence|notice)(\..*)?|dataset_infos?\.(json|yaml)|_success", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass
class Source:
    """What one dataset's `path` stands for, in reading order: files, Megatron prefixes or rows from Python."""

    config: DatasetConfig
    items: list[Any] = field(default_factory=list)

    @classmethod
    def find(cls, config: DatasetConfig, *, download: bool = True) -> "Source":
        if not config.paths:
            return cls(config, [_choose_split(config.path, config)])
        return cls(config, [item for path in config.paths for item in _items(path, config, download)])

    @property
    def prefixes(self) -> list[str]:
        """The Megatron prefixes, if that is all there is."""
        return self.items if all(isinstance(item, str) for item in self.items) else []

    def parts(self) -> list[Part]:
        return [part for item in self.items for part in self._parts_of(item)]

    def approximate_bytes(self, first_shard: Shard) -> int:
        """As stored, and so less for a compressed file. Where nothing tells, an item counts as the first shard."""
        total, guess = 0, len(first_shard.payload)
        for item in self.items:
            if isinstance(item, File | str):
                total += (item if isinstance(item, File) else File(f"{item}.bin")).size() or guess
            else:
                total += guess * len(item) // max(len(first_shard.rows), 1) if hasattr(item, "__len__") else guess
        return total

    def _parts_of(self, item: Any) -> list[Part]:
        if isinstance(item, str):
            return megatron_parts(item)
        if not isinstance(item, File):
            return object_parts(item, str(self.config.name))
        file_type = self.config.file_type or FILE_TYPES.get(item.suffix)
        if not file_type:
            raise DataError(
                f"Cannot tell from its name what kind of file {item.name} is. "
                f"Set `file_type` to one of {', '.join(_READERS)}, or save it as one of them."
            )
        try:
            return _READERS[file_type](item, self.config)
        except TuningDataError:
            raise
        except Exception as error:  # each file system and decompressor has exceptions of its own
            raise unreadable(item.name, error) from error


def _items(path: str, config: DatasetConfig, download: bool) -> list[Any]:
    if config.hub == "modelscope":
        path = str(Path(download_from_modelscope(path, config), config.subset or ""))
        config = config.model_copy(update={"hub": None, "split": config.split or "train"})
    if config.hub:
        return open_hub_dataset(path, config, download=download)
    if config.split and not config.split.replace("-", "_").replace(".", "_").isidentifier() and not _is_hub_id(path):
        raise DataError(
            f"Dataset {config.name!r}: only Hub datasets take the split {config.split!r}. "
            "Use `max_samples` or `subsample`."
        )
    try:
        if prefix := prefix_at(path):
            return [prefix]
        if script := script_at(path):
            return [ScriptRows(script, config)]
        if files := _remote_files(path, config) if "://" in path else _local_files(path, config):
            return files
    except TuningDataError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise unreadable(show(path), error) from error
    if _is_hub_id(path):
        return open_hub_dataset(path, config, download=download)
    raise DataError(f"Dataset {config.name!r}: no data file found at {path}. {_where_to_look(path)}")


def is_remote(path: str, config: DatasetConfig) -> bool:
    return bool(config.hub) or "://" in path or _is_hub_id(path)


def present_files(config: DatasetConfig) -> list[str]:
    """The dataset's local files that exist now."""
    found = []
    for path in config.paths:
        if prefix := prefix_at(path):
            found += [str(file) for file in pair(prefix) if file.is_file()]
        elif script := script_at(path):
            found.append(str(script))
        elif not is_remote(path, config) and (Path(path).expanduser().exists() or glob.has_magic(path)):
            found += [file.url for file in _local_files(path, config)]
    return found


def _is_hub_id(path: str) -> bool:
    file = File(path)
    return bool(_HUB_ID.fullmatch(path)) and file.suffix not in FILE_TYPES and not Path(path.split("/")[0]).exists()


def _local_files(path: str, config: DatasetConfig) -> list[File]:
    """The data files at a path or glob; none if nothing is there."""
    place = Path(path).expanduser()
    if place.is_file():
        return [File(str(place))]
    if not place.is_dir():
        matches = sorted(glob.glob(str(place), recursive=True))  # noqa: PTH207 - Path.glob takes no absolute pattern
        saved = [match for match in matches if _is_saved_dataset(Path(match))]
        loose = [match for match in matches if Path(match).is_file() and not match.startswith(tuple(saved))]
        return [file for folder in saved for file in _saved_files(Path(folder), config)] + _data_files(loose, config)
    if _is_saved_dataset(place):
        return _saved_files(place, config)
    place /= config.data_dir or ""
    if config.data_files:
        whole = config.model_copy(update={"data_files": None, "data_dir": None})
        found = {pattern: _local_files(str(place / pattern), whole) for pattern in config.data_files}
        if missing := [pattern for pattern, files in found.items() if not files]:
            raise DataError(f"Dataset {config.name!r}: nothing in {place} matches {missing[0]!r}. Check `data_files`.")
        return [file for files in found.values() for file in files]
    names = [str(Path(folder, name)) for folder, _, names in os.walk(place, followlinks=True) for name in names]
    return _data_files(_of_split(sorted(names), str(place), config), config)


def _remote_files(url: str, config: DatasetConfig) -> list[File]:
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
    steps = {name: PurePosixPath(os.path.relpath(name, folder)).parts for name in names}
    names = [name for name in names if not any(step.startswith((".", "__")) for step in steps[name])]

    def named(*splits: str) -> list[str]:
        word = re.compile(rf"(?<![a-z])({'|'.join(map(re.escape, splits))})(?![a-z])", re.IGNORECASE)
        return [name for name in names if any(map(word.search, steps[name]))]

    if config.split:
        if names and not named(config.split) and config.split != "train":
            raise DataError(f"No file in {folder} is named after the split {config.split!r}. Check `split`.")
        return named(config.split) or names
    if named("train") and (
        others := sorted(set(named("test", "validation", "valid", "val", "dev")) - set(named("train")))
    ):
        raise DataError(
            f"{folder} holds files of several splits, such as {named('train')[0]} and {others[0]}. "
            "Set `split` to the one to read, or use a glob to read them all."
        )
    return names


def _data_files(names: Iterable[str], config: DatasetConfig) -> list[File]:
    files = [File(name) for name in names if not _NOT_DATA.fullmatch(PurePosixPath(name).name)]
    if passed_over := [file.name for file in files if not config.file_type and file.suffix not in FILE_TYPES]:
        logger.warning("Dataset %r: not reading files of unknown type: %s", config.name, show(passed_over))
    return [file for file in files if config.file_type or file.suffix in FILE_TYPES]


def _is_saved_dataset(folder: Path) -> bool:
    has_state = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return has_state or (folder / "dataset_dict.json").is_file()


def _saved_files(folder: Path, config: DatasetConfig) -> list[File]:
    """The Arrow files of a `save_to_disk` folder, without the `cache-*.arrow` that `map` leaves beside them."""
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = msgspec.json.decode((folder / "dataset_dict.json").read_bytes())["splits"]
            folder /= _choose_split({split: split for split in splits}, config)
        state = msgspec.json.decode((folder / "state.json").read_bytes())
        return [File(str(folder / entry["filename"])) for entry in state["_data_files"]]
    except (OSError, msgspec.DecodeError, KeyError, TypeError) as error:
        raise unreadable(str(folder), error) from error


def _choose_split(rows: Any, config: DatasetConfig) -> Any:
    if not isinstance(rows, dict):
        return rows
    split = config.split or (next(iter(rows)) if len(rows) == 1 else "train")
    if split not in rows:
        raise DataError(f"Dataset {config.name!r} has no split {split!r}. Set `split`. {suggest(split, rows)}")
    return rows[split]


def _where_to_look(path: str) -> str:
    place = Path(path).expanduser()
    if not place.exists() and place.parent.is_dir():
        hint = suggest(place.name, (sibling.name for sibling in place.parent.iterdir()))
        if hint.startswith("Did"):
            return f"Check `path`. {hint}"
    return "Check `path`" + ("." if place.is_absolute() or "://" in path else f", which is relative to {Path.cwd()}.")
