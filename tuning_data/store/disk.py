"""Files that are mapped to be read, and that appear whole when they are written."""

import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO

import pyarrow as pa
import xxhash

from tuning_data.errors import DataError

CHECKSUM_BYTES = 8


class CannotWrite(DataError):
    """The disk is full, or the place may only be read."""


class TemporaryFolder:
    """Made at its first use, and removed with this object. Copies of it in workers leave the folder alone."""

    @cached_property
    def path(self) -> Path:
        path = Path(tempfile.mkdtemp(prefix="tuning-data-stream-"))
        weakref.finalize(self, _remove_if_owner, path, os.getpid())
        return path


def _remove_if_owner(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def map_file(path: Path) -> memoryview:
    # Python's own `mmap` would keep a descriptor open for each of thousands of shards.
    with pa.memory_map(str(path)) as file:
        return memoryview(file.read_buffer()).cast("B")


def scratch_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def write_whole(path: Path, content: bytes) -> None:
    with _scratch_for(path) as scratch:
        scratch.write_bytes(content)


@contextmanager
def written_whole(path: Path) -> Iterator[IO[bytes]]:
    with _scratch_for(path) as scratch, scratch.open("wb") as file:
        yield file


@contextmanager
def _scratch_for(path: Path) -> Iterator[Path]:
    """It becomes the file at the end, so that readers see all of that or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_beside(path)
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def with_checksum(content: memoryview) -> bytes:
    return b"".join((content, xxhash.xxh3_64_digest(content)))


def without_checksum(stored: memoryview) -> memoryview | None:
    """None if it is damaged."""
    content = stored[:-CHECKSUM_BYTES]
    return content if xxhash.xxh3_64_digest(content) == stored[-CHECKSUM_BYTES:] else None


@contextmanager
def writing(place: Path, option: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise CannotWrite(f"Cannot write to {place}: {cause}. Make room there, or set `{option}` elsewhere.") from error
