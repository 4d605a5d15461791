"""Shuffling a dataset that can be read only from its start: its rows are copied to a temporary file, in small parts."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tuning_data.read.files import File
from tuning_data.read.shards import Codec, Part, Record, Shard
from tuning_data.store.disk import TemporaryFolder, writing

# These two decide the order of rows, which saved positions count on.
SPOOL_BYTES = 128 << 20  # for all of a recipe's datasets, since every start fills it anew
_PARTS_PER_SHARD = 16


@dataclass
class _SpooledRows:
    """A codec's raw rows. The payload is pickled here, into a folder that only this user can write to."""

    codec: Codec
    stored_name = "SpooledRows"

    def split(self, payload: bytes) -> list[tuple[int, Any]]:
        return pickle.loads(payload)

    def parse(self, raw: Any) -> Record:
        return self.codec.parse(raw)


def spooled(shards: Iterable[Shard], files: list[File], limit: int) -> list[Part] | None:
    """Parts that open independently, and remove the copy once they are dropped. None if the rows exceed the limit."""
    folder, parts, by_name = TemporaryFolder(), [], {file.name: file for file in files}
    with writing(Path(tempfile.gettempdir()), "TMPDIR"), (folder.path / "rows").open("wb") as copy:
        for shard in shards:
            if (limit := limit - len(shard.payload)) < 0 or shard.is_oversized:
                return None
            step = max(-(-len(shard.rows) // _PARTS_PER_SHARD), 1)
            for first in range(0, len(shard.rows), step):
                rows, start = shard.rows[first : first + step], copy.tell()
                size = copy.write(pickle.dumps(rows))
                first_row = shard.first_row and shard.first_row + first
                empty = replace(shard, codec=_SpooledRows(shard.codec), payload=b"", first_row=first_row)
                read = partial(_read, folder, start, size, empty)
                parts.append(Part(shard.source, read, by_name.get(shard.source), rows=len(rows)))
    return parts


def _read(folder: TemporaryFolder, start: int, size: int, empty: Shard) -> Iterator[Shard]:
    with (folder.path / "rows").open("rb") as copy:
        copy.seek(start)
        ready = [replace(empty, payload=copy.read(size))]
    yield ready.pop()
