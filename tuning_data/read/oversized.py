"""Rows over the limit of size. None is ever held whole: a shard of its own stands in for it, as one bad row."""

from collections.abc import Callable, Iterator
from typing import IO, Any, AnyStr

from tuning_data.errors import BadRow
from tuning_data.read.shards import MAX_ROW_BYTES, Record, Shard

# How much of a long row is looked at in one step. Other modules read this as `oversized.PIECE_SIZE`.
PIECE_SIZE = 32 << 10
TOO_LARGE = (
    f"a row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB. "
    "Split it, or look for a missing line break, quote or bracket."
)


class OversizedRow(Exception):
    """Whoever goes on to the next row must first exhaust `rest`, which raises if this row has no end."""

    def __init__(self, line: int, begun: bytearray, rest: Iterator[Any]) -> None:
        self.line, self.begun, self.rest = line, begun, rest


class StandIn:
    """The codec of a shard that stands in for an oversized row."""

    stored_name = "StandIn"

    def split(self, payload: bytes) -> list[tuple[int, Any]]:
        return [(0, "(too large to show)")]

    def parse(self, raw: Any) -> Record:
        raise BadRow(TOO_LARGE)


def stand_in(source: str, **place: Any) -> Shard:
    # Where shards are reached by seeking, lines are numbered by the line breaks in the payloads before them.
    return Shard(StandIn(), b"\n", source, **place, is_oversized=True)


def whole_row(pieces: Iterator[AnyStr], limit: int, line: int = 1, size: Callable[[AnyStr], int] = len) -> bytearray:
    """The pieces joined as UTF-8, since one emoji makes a `str` four times as large. Raises `OversizedRow`."""
    row = bytearray()
    for piece in pieces:
        row += piece.encode() if isinstance(piece, str) else piece
        if (limit := limit - size(piece)) < 0:
            raise OversizedRow(line, row, pieces)
    return row


def pieces_of_line(stream: IO[AnyStr]) -> Iterator[AnyStr]:
    while piece := stream.readline(PIECE_SIZE):
        yield piece
        if piece[-1] in ("\n", ord("\n")):
            return


def read_text(stream: IO[str], count: int) -> str:
    """In ever smaller steps, since the stream keeps a copy of what it decoded last."""
    pieces = []
    while count > 0 and (piece := stream.read(min(count, max(count // 4, PIECE_SIZE)))):
        count -= len(piece)
        pieces.append(piece)
    return "".join(pieces)
