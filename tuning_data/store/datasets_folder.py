"""The folders of `datasets`' `save_to_disk`. Their layout is private to that library, and only this file knows it.

`save_to_disk` itself writes one file at a time, and copies each batch twice on the way.
"""

import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tuning_data.store.arrow_rows import write_rows
from tuning_data.store.rows import IMAGE_FILES, Rows

WRITERS = 4

_SPLITS, _STATE, _INFO = "dataset_dict.json", "state.json", "dataset_info.json"
_FILE_BYTES = 128 << 20


def has_splits(folder: Path) -> bool:
    """Whether it holds a `DatasetDict`."""
    return (folder / _SPLITS).is_file()


def is_split(folder: Path) -> bool:
    """Whether it holds a `Dataset`."""
    return (folder / _STATE).is_file() and (folder / _INFO).is_file()


def split_names(folder: Path) -> list[str]:
    return msgspec.json.decode((folder / _SPLITS).read_bytes())["splits"]


def arrow_files(split: Path) -> list[Path]:
    """Without the `cache-*.arrow` that `map` leaves beside them."""
    return [split / entry["filename"] for entry in msgspec.json.decode((split / _STATE).read_bytes())["_data_files"]]


def write_splits(folder: Path, splits: dict[str, Rows]) -> None:
    (folder / _SPLITS).write_bytes(msgspec.json.encode({"splits": list(splits)}))
    for name, rows in splits.items():
        _write_split(folder / name, rows)


def features_of(schema: pa.Schema, image: Any = None) -> Any:
    """`image` makes the feature of one image, in place of `datasets.Image`."""
    from datasets import Features, Image, List

    images = {field.name: List((image or Image)(mode="RGB")) for field in schema if field.type == IMAGE_FILES}
    return Features(Features.from_arrow_schema(schema) | images)


def _write_split(folder: Path, rows: Rows) -> None:
    from datasets import DatasetInfo

    folder.mkdir()
    features, size = features_of(rows.schema), 4 * len(rows.schema) * int(rows.lengths.sum())
    count = min(max(-(-size // _FILE_BYTES), 1), len(rows.lengths))
    files = [folder / f"data-{number:05}-of-{count:05}.arrow" for number in range(count)]
    parts, schema = np.array_split(np.arange(len(rows.lengths)), count), features.arrow_schema
    with ThreadPoolExecutor(WRITERS) as pool:
        list(pool.map(lambda file, part: write_rows(file, rows, part, schema), files, parts))
    state: dict[str, object] = {
        "_data_files": [{"filename": file.name} for file in files],
        "_fingerprint": uuid.uuid4().hex,
        "_split": None,
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
    }
    (folder / _STATE).write_bytes(msgspec.json.encode(state))
    DatasetInfo(features=features).write_to_directory(str(folder))
