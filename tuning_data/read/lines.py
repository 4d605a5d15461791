"""Files with a row on each line. Shards end at fixed sizes, so appending to a file changes only its last shard."""

from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from tuning_data.read import shards
from tuning_data.read.files import File
from tuning_data.read.shards import MAX_ROW_BYTES, Codec, Part, Shard, too_large

BOM = b"\xef\xbb\xbf"


def split_lines(payload: bytes) -> list[tuple[int, bytes]]:
    payload = payload.removeprefix(BOM)
    lines = payload.splitlines() if b"\r" in payload else payload.split(b"\n")  # the same lines, four times as fast
    return [(number, line) for number, line in enumerate(lines) if line and not line.isspace()]


def line_parts(file: File, codec: Codec, encoding: str) -> list[Part]:
    if file.is_seekable and encoding == "utf-8":
        starts = range(0, file.size(), shards.SHARD_BYTES)
        return [Part(file.name, partial(_read_range, file, codec, start), file) for start in starts]
    return [Part(file.name, partial(_read_through, file, codec, encoding), file)]


def _read_range(file: File, codec: Codec, start: int) -> Iterator[Shard]:
    """The lines that begin in the `SHARD_BYTES` from `start`."""
    stop = start + shards.SHARD_BYTES
    with file.open() as stream:
        if start:
            stream.seek(start - 1)
            start += len(stream.readline(shards.SHARD_BYTES + 1)) - 1
        payload, is_whole = _read_to_line_end(stream, stop - start) if start < stop else (b"", True)
    if not is_whole:
        line = file.lines_before(start) + payload.count(b"\n", 0, -1) + 1
        raise too_large(f"{file.name}:{line}")
    if payload:
        yield Shard(codec, payload, file.name, seek=(file, start))


def _read_through(file: File, codec: Codec, encoding: str) -> Iterator[Shard]:
    line = 1
    with file.open() if encoding == "utf-8" else file.open_text(encoding) as stream:
        while True:
            payload, is_whole = _read_to_line_end(stream, shards.SHARD_BYTES)
            if not payload:
                return
            if not is_whole:
                raise too_large(file.name + ":" + str(line + payload.count(b"\n", 0, -1)))
            yield Shard(codec, payload, file.name, line)
            line += payload.count(b"\n")


def _read_to_line_end(stream: IO[Any], size: int) -> tuple[bytes, bool]:
    head = stream.read(size - 1)
    tail = stream.readline(MAX_ROW_BYTES)
    payload = head + tail
    return payload.encode() if isinstance(payload, str) else payload, len(tail) < MAX_ROW_BYTES
