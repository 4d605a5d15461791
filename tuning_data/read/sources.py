"""From a dataset's `path` to its files and parts. Nothing here reads rows."""

import glob
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tuning_data.config import DatasetConfig
from tuning_data.errors import DataError, TuningDataError, show, suggest
from tuning_data.read.csv_files import csv_parts
from tuning_data.read.files import FILE_TYPES, File
from tuning_data.read.hub import download_from_modelscope, open_hub_dataset
from tuning_data.read.json_files import json_parts
from tuning_data.read.listing import (
    choose_split,
    local_files,
    remote_files,
)
from tuning_data.read.remote_file import RemoteFile
from tuning_data.read.scripts import ScriptRows, script_at
from tuning_data.read.shards import Part, Shard, reading, unreadable
from tuning_data.read.sniffing import type_by_content
from tuning_data.read.tables import arrow_parts, megatron_parts, object_parts, parquet_parts
from tuning_data.read.text_files import text_parts
from tuning_data.store import datasets_folder
from tuning_data.store.disk import TemporaryFolder
from tuning_data.store.megatron import pair, prefix_at

_READERS: dict[str, Callable[[File, DatasetConfig], list[Part]]] = {
    "json": json_parts,
    "csv": csv_parts,
    "text": text_parts,
    "parquet": parquet_parts,
    "arrow": arrow_parts,
}
_OF_ONE_FILE_TYPE = {"delimiter": "csv", "quoted": "csv", "document": "text"}
_QUICK_TO_UNPACK_BYTES = 32 << 20
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass
class Source:
    """What one dataset's `path` stands for, in reading order: files, Megatron prefixes or rows from Python."""

    config: DatasetConfig
    items: list[Any] = field(default_factory=list)

    @classmethod
    def find(cls, config: DatasetConfig, *, download: bool = True) -> "Source":
        if not config.paths:
            return cls(config, [choose_split(config.path, config)])
        return cls(config, [item for path in config.paths for item in _items(path, config, download)])

    @property
    def prefixes(self) -> list[str]:
        """The Megatron prefixes, if that is all there is."""
        return self.items if all(isinstance(item, str) for item in self.items) else []

    @property
    def files(self) -> list[File]:
        return [item for item in self.items if isinstance(item, File)]

    @property
    def is_local(self) -> bool:
        """Whether all its rows are on this machine. Those of an iterable may come from anywhere."""
        return self.has_a_size and all(file.is_local for file in self.files)

    @property
    def has_a_size(self) -> bool:
        return all(isinstance(item, File) or hasattr(item, "__len__") for item in self.items)

    def parts(self) -> list[Part]:
        return [part for item in self.items for part in self.parts_of(item)]

    @contextmanager
    def keeping_downloads(self) -> Iterator[None]:
        """For a first look at files that will then be read in earnest."""
        folder = TemporaryFolder()
        with ExitStack() as stack:
            for file in self.files:
                with reading(file.name):
                    if isinstance(file.stored, RemoteFile):
                        stack.enter_context(file.stored.keeping(folder))
            yield

    def stored_sizes(self, first_shard: Shard) -> list[int]:
        """Of each item, in bytes. Where nothing tells, an item counts as the first shard."""
        sizes, guess = [], len(first_shard.payload)
        for item in self.items:
            if isinstance(item, File | str):
                file = item if isinstance(item, File) else File(f"{item}.bin")
                with reading(file.name):
                    sizes.append(file.size() or guess)
            else:
                sizes.append(guess * len(item) // max(len(first_shard.rows), 1) if hasattr(item, "__len__") else guess)
        return sizes

    def parts_of(self, item: Any) -> list[Part]:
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
        with reading(item.name):
            _ = item.stored  # from here on it may not change
            if file_type == "text" and not self.config.file_type:
                file_type = type_by_content(item, self.config)
            parts = _READERS[file_type](item, self.config)
        # These decompressors hold megabytes, and are fast.
        if item.is_local and item.compression in ("zstd", "lz4") and item.size() <= _QUICK_TO_UNPACK_BYTES:
            return [replace(part, is_heavy=True) for part in parts]
        return parts


def _items(path: str, config: DatasetConfig, download: bool) -> list[Any]:
    if config.hub == "modelscope":
        path = str(Path(download_from_modelscope(path, config), config.subset or ""))
        config = config.model_copy(update={"hub": None, "subset": None, "split": config.split or "train"})
    if config.hub:
        return open_hub_dataset(path, config, download=download)
    if config.split and not config.split.replace("-", "_").replace(".", "_").isidentifier() and not _is_hub_id(path):
        raise DataError(
            f"Dataset {config.name!r}: only Hub datasets take the split {config.split!r}. "
            "Use `max_samples` or `subsample`."
        )
    with _finding(path):
        if prefix := prefix_at(path):
            return [prefix]
        if script := script_at(path):
            return [ScriptRows(script, config)]
        if files := remote_files(path, config) if "://" in path else local_files(path, config):
            return [_under_home(file) for file in files] if path.startswith("~/") else files
    if _is_hub_id(path):
        return open_hub_dataset(path, config, download=download)
    raise DataError(f"Dataset {config.name!r}: no data file found at {path}. {_where_to_look(path)}")


def _under_home(file: File) -> File:
    return replace(file, shown_as=str("~" / Path(file.url).relative_to(Path.home())))


def idle_source_options(config: DatasetConfig) -> dict[str, str]:
    """The keys that are set and have no effect on this source, as far as the names in its `path` tell, and why."""
    types = {config.file_type or FILE_TYPES.get(File(path).suffix) for path in config.paths}
    reasons = {
        key: f"as that option is only for {kind} files"
        for key, kind in _OF_ONE_FILE_TYPE.items()
        if None not in types and kind not in types
    }
    if not any(is_remote(path, config) for path in config.paths):
        reasons["revision"] = "as that option is only for Hub datasets"
        if None not in types and not any(Path(path).is_dir() for path in config.paths) and config.paths:
            choices = ("subset", "data_dir") if config.split == "train" else ("subset", "data_dir", "split")
            reasons |= dict.fromkeys(choices, "as its `path` names the files themselves")
    changed = config.changed_keys()
    return {key: why for key, why in reasons.items() if key in changed}


def is_remote(path: str, config: DatasetConfig) -> bool:
    return bool(config.hub) or "://" in path or _is_hub_id(path)


def present_files(config: DatasetConfig) -> list[str]:
    """The dataset's local files that exist now."""
    found = []
    for path in config.paths:
        with _finding(path):
            if prefix := prefix_at(path):
                found += [str(file) for file in pair(prefix) if file.is_file()]
            elif script := script_at(path):
                found.append(str(script))
            elif not is_remote(path, config) and (Path(path).expanduser().exists() or glob.has_magic(path)):
                found += [file.url for file in local_files(path, config)]
    return found


def has_splits(config: DatasetConfig) -> bool:
    """Whether `split` may choose among several, of which the default is `train`. It opens nothing remote."""
    if isinstance(config.path, Mapping):
        return len(config.path) > 1
    for path in config.paths:
        with suppress(OSError, RuntimeError):  # a path that is none gets its error when it is read
            is_on_a_hub = (config.hub or _is_hub_id(path)) and not config.data_files
            if is_on_a_hub or datasets_folder.has_splits(Path(path).expanduser()):
                return True
    return False


@contextmanager
def _finding(path: str) -> Iterator[None]:
    try:
        yield
    except TuningDataError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise unreadable(show(path), error) from error


def _is_hub_id(path: str) -> bool:
    file = File(path)
    return bool(_HUB_ID.fullmatch(path)) and file.suffix not in FILE_TYPES and not Path(path.split("/")[0]).exists()


def _where_to_look(path: str) -> str:
    place = Path(path).expanduser()
    if not place.exists() and place.parent.is_dir():
        hint = suggest(place.name, (sibling.name for sibling in place.parent.iterdir()))
        if hint.startswith("Did"):
            return f"Check `path`. {hint}"
    return "Check `path`" + ("." if place.is_absolute() or "://" in path else f", which is relative to {Path.cwd()}.")
