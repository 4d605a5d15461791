"""Files that are mapped to be read, and that appear whole when they are written."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from tuning_data.errors import DataError


class CannotWrite(DataError):
    """The disk is full, or the place may only be read."""


def map_file(path: Path) -> memoryview:
    # Python's own `mmap` would keep a descriptor open for each of thousands of shards.
    with pa.memory_map(str(path)) as file:
        return memoryview(file.read_buffer()).cast("B")


def scratch_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def write_whole(path: Path, content: bytes) -> None:
    """Readers see all of the file or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_beside(path)
    try:
        scratch.write_bytes(content)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def writing(place: Path, option: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise CannotWrite(f"Cannot write to {place}: {cause}. Make room there, or set `{option}` elsewhere.") from error
