"""The shard cache: one file for each encoded shard, named by the content of everything that made it.

A file is an Arrow table of one row, with an array in each cell, followed by a checksum. It appears by renaming.
"""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from tuning_data.errors import DataError
from tuning_data.store.block import EncodedShard, Rejection, TokenBlock
from tuning_data.store.disk import map_file, write_whole, writing
from tuning_data.store.ragged import Ragged

# Part of every key. Raise it when the layout changes, or when any row would be encoded differently.
CACHE_VERSION = 7

SHARDS_FOLDER = "shards"
DATASET_NOTE = "dataset"
_CHECKSUM_BYTES = 8


def default_cache_dir() -> Path:
    from huggingface_hub import constants

    return Path(os.environ.get("HF_HOME") or constants.HF_HOME).expanduser() / "tuning_data"


@dataclass(frozen=True)
class ShardCache:
    """The shards encoded with one set of tokenizer, template, handlers and options."""

    folder: Path

    @classmethod
    def under(cls, root: Path, encoder_digest: str) -> "ShardCache":
        return cls(root / SHARDS_FOLDER / encoder_digest)

    def path(self, shard_digest: str) -> Path:
        return self.folder / f"{shard_digest}.shard"

    def has(self, shard_digest: str) -> bool:
        """Whether the shard is there and undamaged."""
        try:
            content = map_file(self.path(shard_digest))
        except (OSError, ValueError):
            return False
        return xxhash.xxh3_64_digest(content[:-_CHECKSUM_BYTES]) == content[-_CHECKSUM_BYTES:]

    def write(self, shard_digest: str, content: bytes) -> None:
        with writing(self.folder, "cache_dir"):
            write_whole(self.path(shard_digest), content)


def note_use(file: Path, dataset: str) -> None:
    """For `tuning-data cache`: the access time is set explicitly, as most disks are mounted without it."""
    with suppress(OSError):  # a cache that can only be read still serves
        os.utime(file, ns=(time.time_ns(), file.stat().st_mtime_ns))
        if not file.with_name(DATASET_NOTE).exists():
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
        "rejections": np.frombuffer(msgspec.json.encode(shard.rejections), np.uint8),
        "notes": np.frombuffer(msgspec.json.encode(shard.notes), np.uint8),
        "line_breaks": np.array([shard.line_breaks]),
    }
    batch = pa.record_batch(
        {name: pa.LargeListArray.from_arrays([0, len(array)], array) for name, array in arrays.items()}
    )
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    content = memoryview(sink.getvalue())
    return b"".join((content, xxhash.xxh3_64_digest(content)))


def read_shard(path: Path) -> EncodedShard:
    """Its arrays are views of the mapped file."""
    try:
        batch = pa.ipc.open_stream(pa.py_buffer(map_file(path))).read_next_batch()
    except OSError as error:
        raise DataError(f"The cache lost {path} while it was in use ({error}). Start again to rebuild it.") from None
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
        msgspec.json.decode(arrays["rejections"].data, type=list[Rejection]),
        msgspec.json.decode(arrays["notes"].data),
        int(arrays["line_breaks"][0]),
    )
