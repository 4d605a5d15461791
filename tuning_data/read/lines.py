"""Files with a row on each line. Shards end at fixed sizes, so appending to a file changes only its last shard."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, Any

from tuning_data.errors import DataError
from tuning_data.read import shards
from tuning_data.read.files import File
from tuning_data.read.oversized import OversizedRow, pieces_of_line, read_text, stand_in, whole_row
from tuning_data.read.shards import MAX_ROW_BYTES, Codec, Part, Shard, hand_over

BOM = b"\xef\xbb\xbf"
_USUAL_LINE_BYTES = 16 << 10  # asked for beyond a range, so that its last line seldom takes another request
_LONE_RETURN = re.compile(rb"\r[^\r\n]")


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
    stop = min(start + shards.SHARD_BYTES, file.size())
    with file.open(range(max(start - 1, 0), stop + _USUAL_LINE_BYTES)) as stream:
        if start:
            start += len(stream.readline(shards.SHARD_BYTES + 1)) - 1
        payload, rest = _read_to_line_end(stream, stop - start, file) if start < stop else (b"", None)
        ready = [Shard(codec, payload, file.name, seek=(file, start))] if payload else []
        start += len(payload)
        del payload
        if rest:
            ready.append(stand_in(file.name, seek=(file, start)))
            yield from hand_over(ready)
            _pass_over(rest, file)
    del stream  # of a remote file, it holds the whole range
    yield from hand_over(ready)


def _read_through(file: File, codec: Codec, encoding: str) -> Iterator[Shard]:
    line = 1
    with file.open() if encoding == "utf-8" else file.open_text(encoding) as stream:
        while True:
            payload, rest = _read_to_line_end(stream, shards.SHARD_BYTES, file)
            ready = [Shard(codec, payload, file.name, line)] if payload else []
            line += payload.count(b"\n")
            del payload
            if rest:
                ready.append(stand_in(file.name, first_line=line))
                line += 1
            if not ready:
                return
            yield from hand_over(ready)
            _pass_over(rest or (), file)


def _read_to_line_end(stream: IO[Any], size: int, file: File) -> tuple[bytes, Iterator[Any] | None]:
    """Whole lines. If an oversized one follows them, also what is still unread of it."""
    is_text = isinstance(stream.read(0), str)
    head = read_text(stream, size - 1).encode() if is_text else stream.read(size - 1)
    try:
        return head + whole_row(pieces_of_line(stream), MAX_ROW_BYTES - 1), None
    except OversizedRow as row:
        end = head.rfind(b"\n") + 1
        _pass_over([head[end:], row.begun], file)
        return head[:end], map(str.encode, row.rest) if is_text else row.rest


def _pass_over(pieces: Iterable[bytes | bytearray], file: File) -> None:
    """A carriage return ends a row too, though no shard. An oversized line that has one would take rows with it."""
    last = b""
    for piece in pieces:
        if _LONE_RETURN.search(piece) or _LONE_RETURN.match(last + piece[:1]):
            raise DataError(
                f"{file.name} has more than {MAX_ROW_BYTES >> 20} MiB of lines that end in a carriage return alone. "
                "Save it with Unix or Windows line breaks."
            )
        last = bytes(piece[-1:])
