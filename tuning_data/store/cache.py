"""The shard cache: one file for each encoded shard, named by the content of everything that made it.

A file is an Arrow table of one row, with an array in each cell, followed by a checksum. It appears by renaming. The
same input may give another result, as when an image is added or a handler's service is back. So the checksum is in the
name too, and no job ever replaces or removes a file that another is reading.
"""

import os
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from tuning_data.errors import DataError
from tuning_data.store.block import EncodedShard, TokenBlock
from tuning_data.store.disk import CHECKSUM_BYTES, map_file, with_checksum, without_checksum, write_whole, writing
from tuning_data.store.ragged import Ragged

# Part of every key. Raise it when the layout changes, or when any row would be encoded differently.
CACHE_VERSION = 11

SHARDS_FOLDER = "shards"
DATASET_NOTE = "dataset"
_GROUPS = "groups by "


def default_cache_dir() -> Path:
    from huggingface_hub import constants

    return Path(os.environ.get("HF_HOME") or constants.HF_HOME).expanduser() / "tuning_data"


class ShardCache:
    """The shards encoded with one set of tokenizer, template, handlers and options."""

    def __init__(self, root: Path, encoder_digest: str) -> None:
        self.folder = root / SHARDS_FOLDER / encoder_digest

    def results(self, shard_digest: str) -> list[Path]:
        """The undamaged files for a shard, of those that were there at the first call."""
        return list(filter(_is_whole, (self.folder / name for name in self._names.get(shard_digest, ()))))

    def write(self, shard_digest: str, content: bytes) -> Path:
        path = self.folder / f"{shard_digest}-{content[-CHECKSUM_BYTES:].hex()}.shard"
        if not _is_whole(path):
            with writing(self.folder, "cache_dir"):
                write_whole(path, content)
        return path

    @cached_property
    def _names(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        with suppress(OSError):
            for name in sorted(os.listdir(self.folder)):  # noqa: PTH208 - a `Path` for each of a million takes long
                names.setdefault(name.partition("-")[0], []).append(name)
        return names


def _is_whole(path: Path) -> bool:
    try:
        return without_checksum(map_file(path)) is not None
    except (OSError, ValueError):
        return False


def note_use(file: Path, dataset: str = "") -> None:
    """For `tuning-data cache`: the access time is set explicitly, as most disks are mounted without it."""
    with suppress(OSError):  # a cache that can only be read still serves
        os.utime(file, ns=(time.time_ns(), file.stat().st_mtime_ns))
        if dataset and not file.with_name(DATASET_NOTE).exists():
            file.with_name(DATASET_NOTE).write_text(dataset, "utf-8")


def serialize(shard: EncodedShard) -> bytes:
    ids = shard.tokens.ids.values
    arrays = {
        "ids": ids.astype(np.uint16) if ids.max(initial=0) < 2**16 else ids,
        "id_offsets": shard.tokens.ids.offsets,
        "spans": shard.tokens.spans.values.ravel(),
        "span_offsets": shard.tokens.spans.offsets,
        "example_rows": shard.example_rows,
        "extras": shard.example_extras.values,
        "extra_offsets": shard.example_extras.offsets,
        "row_lines": shard.row_lines,
        "row_keys": shard.row_keys,
        "row_flags": shard.row_flags,
        "rejections": _as_json({reason: rows.tolist() for reason, rows in shard.rejections.items()}),
        "bad_rows": shard.bad_rows.values,
        "bad_row_offsets": shard.bad_rows.offsets,
        "notes": _as_json(shard.notes),
        "slow_paths": _as_json(shard.slow_paths),
        "file_stamps": np.frombuffer(shard.file_stamps, np.uint8),
        "quotes": shard.quotes.values,
        "quote_offsets": shard.quotes.offsets,
        **{_GROUPS + split_by: groups for split_by, groups in shard.row_groups.items()},
    }
    if shard.row_sources is not None:
        arrays["row_sources"] = shard.row_sources
    batch = pa.record_batch(
        {name: pa.LargeListArray.from_arrays([0, len(array)], array) for name, array in arrays.items()}
    )
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return with_checksum(memoryview(sink.getvalue()))


def _as_json(value: object) -> np.ndarray:
    return np.frombuffer(msgspec.json.encode(value), np.uint8)


def read_shard(path: Path) -> EncodedShard:
    """Its arrays are views of the mapped file."""
    try:
        return deserialize(map_file(path))
    except OSError as error:
        raise DataError(f"The cache lost {path} while it was in use ({error}). Start again to rebuild it.") from None


def deserialize(content: bytes | memoryview) -> EncodedShard:
    batch = pa.ipc.open_stream(pa.py_buffer(content)).read_next_batch()
    arrays = {name: column.values.to_numpy() for name, column in zip(batch.schema.names, batch.columns)}
    return EncodedShard(
        TokenBlock(
            Ragged(arrays["ids"], arrays["id_offsets"]),
            Ragged(arrays["spans"].reshape(-1, 2), arrays["span_offsets"]),
        ),
        arrays["example_rows"],
        Ragged(arrays["extras"], arrays["extra_offsets"]),
        arrays["row_lines"],
        arrays["row_keys"],
        arrays["row_flags"],
        {reason: np.array(rows, np.int32) for reason, rows in msgspec.json.decode(arrays["rejections"].data).items()},
        Ragged(arrays["bad_rows"], arrays["bad_row_offsets"]),
        msgspec.json.decode(arrays["notes"].data),
        arrays["file_stamps"].data,
        arrays.get("row_sources"),
        {name.removeprefix(_GROUPS): groups for name, groups in arrays.items() if name.startswith(_GROUPS)},
        Ragged(arrays["quotes"], arrays["quote_offsets"]),
        msgspec.json.decode(arrays["slow_paths"].data),
    )
