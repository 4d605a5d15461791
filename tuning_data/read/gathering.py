"""Shards for the text formats whose rows can be found only by reading from the start."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from tuning_data.read import shards
from tuning_data.read.oversized import OversizedRow, stand_in
from tuning_data.read.shards import MAX_ROW_BYTES, Codec, Shard, hand_over

Rows = Iterator[tuple[int, Any, int]]  # each is its line, the raw row and its size


def gather_shards(codec: Codec, source: str, rows: Callable[[], Rows], *, number_rows: bool = False) -> Iterator[Shard]:
    """Group rows into shards whose payload `unpack_rows` reads.

    `rows` is called anew for each shard and goes on after the last row that it gave, so that none of its locals
    outlives the shard. It may raise `OversizedRow`.
    """
    first_row = 1
    while True:
        batch, oversized_line, rest = _next_batch(rows())
        ready = []
        if batch:
            ready.append(Shard(codec, _packed(batch), source, batch[0][0], first_row if number_rows else None))
            first_row += len(batch)
        if oversized_line:
            ready.append(stand_in(source, first_line=oversized_line))
            first_row += 1
        if not ready:
            return
        del batch
        yield from hand_over(ready)
        deque(rest, maxlen=0)


def _next_batch(rows: Rows) -> tuple[list[tuple[int, Any]], int | None, Iterator[Any]]:
    """If an oversized row ends the batch, also its line and what is still unread of it."""
    batch: list[tuple[int, Any]] = []
    room = shards.SHARD_BYTES
    try:
        for line, raw, size in rows:
            if size > MAX_ROW_BYTES:
                return batch, line, iter(())
            batch.append((line, raw))
            if (room := room - size) <= 0:
                break
    except OversizedRow as row:
        return batch, row.line, row.rest
    return batch, None, iter(())


def _packed(batch: list[tuple[int, Any]]) -> bytes:
    first_line = batch[0][0]
    return msgspec.msgpack.encode([(line - first_line, raw) for line, raw in batch])


def unpack_rows(payload: bytes) -> list[tuple[int, Any]]:
    return msgspec.msgpack.decode(payload, type=list[tuple[int, Any]])
