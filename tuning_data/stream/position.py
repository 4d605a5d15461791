"""How far a stream has been served, as a checkpoint stores it. A field's `name=` is its name in the stored JSON."""

from typing import Annotated, Any

import msgspec

from tuning_data.errors import ConfigError, DataError
from tuning_data.stream.lanes import Lane

POSITION_VERSION = 1
# The rules by which rows are made. A run goes on by those that it began with.
# Edition 2 obeys `subsample_by: rows`, and edition 3 merges the rows of a run of tool calls.
EDITION = 3

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class Hardware(msgspec.Struct):
    """What decides the lanes, and in which turns they are read."""

    ranks: int = 1
    workers: int = 0
    batch_size: int = 1

    @property
    def lanes_per_rank(self) -> int:
        return max(self.workers, 1)


class BufferStart(msgspec.Struct):
    """How many rows a lane had served before a buffer, and the state from which that buffer is made again."""

    rows: Count = 0
    state: Any = None


class LanePosition(msgspec.Struct):
    """An earlier `buffer` is as right as the one in use. It is only slower to resume from."""

    buffer: BufferStart = msgspec.field(default_factory=BufferStart, name="mark")
    rows: Count = 0  # served so far


class Position(msgspec.Struct):
    """Where every lane is, and what the stream must be for that to hold.

    A DataLoader takes a batch from each of its workers in turn. A trainer's lanes never run out, so the count of
    `batches` tells whose turn it is and how much each has served. A plain loop's lanes do, so it notes both itself.
    """

    version: int
    recipe: str  # a digest of the options and the files
    hardware: Hardware = msgspec.field(name="layout")
    epoch: Count = 0
    batches: Count = 0  # that each rank has had from a trainer's loader
    lanes: dict[int, LanePosition] = {}
    next_workers: dict[int, Count] = {}  # by rank, in a plain loop
    encoding: str = ""  # a digest of the tokenizer, templates and handlers' arguments. The oldest positions lack it
    edition: int = 1

    def lane_in_turn(self, asked: Lane) -> Lane:
        """A new DataLoader starts at worker 0, so the lanes are rotated by the batches that were served already."""
        ranks, rest = divmod(asked.count, self.hardware.lanes_per_rank)
        if rest:
            return asked
        turns = self.batches + self.next_workers.get(asked.index % ranks, 0)
        return asked._replace(index=(asked.index + turns * ranks) % asked.count)

    def of_lane(self, lane: Lane) -> LanePosition:
        own, workers = self.lanes.get(lane.index, LanePosition()), self.hardware.lanes_per_rank
        if not self.batches:
            return own
        worker = lane.index // max(lane.count // workers, 1)
        return LanePosition(own.buffer, len(range(worker, self.batches, workers)) * self.hardware.batch_size)

    def restored(self, saved: Any, afresh: str) -> "Position":
        """`saved`, if it suits the run that would otherwise start here. `afresh` says how to go on without it."""
        position = _decoded(saved, afresh)
        if (was := position.hardware) != self.hardware:
            raise ConfigError(
                f"The stream was saved with {was.ranks} ranks, {was.workers} DataLoader workers and a batch size of "
                f"{was.batch_size}, and each has its own share of the rows. Resume with those numbers. {afresh}"
            )
        if position.recipe != self.recipe:
            raise ConfigError(
                f"The stream was saved with other `data` options or files. Resume with the same. {afresh}"
            )
        if position.encoding not in ("", self.encoding):
            raise ConfigError(
                "The stream was saved with another tokenizer or chat template, or other arguments to its handlers. "
                f"Resume with the same. {afresh}"
            )
        return position

    def to_json(self) -> dict[str, Any]:
        return msgspec.to_builtins(self, str_keys=True)


def _decoded(saved: Any, afresh: str) -> Position:
    for key, known in (("version", POSITION_VERSION), ("edition", EDITION)):
        number = saved.get(key) if isinstance(saved, dict) else None
        if isinstance(number, int) and not 1 <= number <= known:
            raise DataError(
                f"The stream's position has format {key} {number}, and this release reads up to {known}. "
                "Upgrade tuning-data."
            )
    try:
        return msgspec.json.decode(msgspec.json.encode(saved), type=Position)  # all of it must be JSON
    except (ValueError, TypeError, OverflowError) as error:
        raise DataError(f"The checkpoint holds no usable position of the stream ({error}). {afresh}") from None
