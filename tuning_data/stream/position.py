"""How far a stream has been served, as a checkpoint stores it. It says nothing of the hardware that served it."""

from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

import msgspec

from tuning_data.config.data import MAX_LANES
from tuning_data.errors import DataError
from tuning_data.stream.fingerprint import Fingerprint
from tuning_data.stream.lanes import Turns
from tuning_data.tasks.token_batches import TokenBatches

POSITION_VERSION = 2
# Edition 2 obeys `subsample_by: rows`, and edition 3 merges the rows of a run of tool calls.
# Edition 4 shuffles through a spool, and paces unlike datasets by how much of each has been read.
EDITION = 4

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
LaneCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_LANES)]
Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
Stored = TypeVar("Stored")


class Rules(msgspec.Struct):
    """What decides the rows besides the recipe and the data. A run keeps the rules that it began with."""

    edition: int = EDITION
    weights: list[Annotated[float, msgspec.Meta(gt=0, le=1e300)]] = []  # without a `weight`, estimated sizes
    seed_names: list[str] = []  # the datasets' names, which seed their order
    token_batches: TokenBatches | None = None


class BufferStart(msgspec.Struct):
    """How many rows a lane had made before a buffer, and the state from which that buffer is made again."""

    rows: Count = 0
    state: Any = None


class Mark(msgspec.Struct):
    """A lane has served at least `rows`. An earlier `buffer` is as right as the one in use, and only slower."""

    buffer: BufferStart = msgspec.field(default_factory=BufferStart)
    rows: Count = 0


class Position(msgspec.Struct):
    """All slots before `served` have been served. The `marks` let each lane go on without making its rows again.

    Near the end of a pass, a replica may get ahead of the others. Then its lanes' marks lie beyond `served`.
    """

    version: int
    fingerprint: Fingerprint
    rules: Rules
    lanes: LaneCount | None = None  # these two are settled by the first start
    stride: Size | None = None
    epoch: Count = 0
    served: Count = 0
    marks: dict[int, Mark] = {}  # by lane

    def turns(self, workers: int, batch_size: int) -> Turns:
        return Turns(self.lanes or workers, self.stride or batch_size)

    def settle(self, workers: int, batch_size: int) -> Turns:
        """From here on, the hardware does not enter."""
        self.lanes, self.stride = turns = self.turns(workers, batch_size)
        return turns

    def note(self, marks: Iterable[tuple[int, Mark]]) -> None:
        """Several workers may run one lane, and the one that is furthest counts."""
        for lane, mark in marks:
            self.marks[lane] = max(mark, self.marks.get(lane, mark), key=lambda each: (each.rows, each.buffer.rows))

    def start_of(self, epoch: int) -> "Position":
        return msgspec.structs.replace(self, epoch=epoch, served=0, marks={})

    def to_json(self) -> dict[str, Any]:
        return msgspec.json.decode(msgspec.json.encode(self))


def decoded(saved: Any, layout: type[Stored], afresh: str) -> Stored:
    """`afresh` says how to go on without the position."""
    try:
        return msgspec.json.decode(msgspec.json.encode(saved), type=layout)  # all of it must be JSON
    except (ValueError, TypeError, OverflowError) as error:
        raise unusable(error, afresh) from None


def unusable(reason: object, afresh: str) -> DataError:
    return DataError(f"The checkpoint holds no usable position of the stream ({reason}). {afresh}")


def refuse_unknown(what: str, number: int, known: int) -> None:
    if not 1 <= number <= known:
        raise DataError(
            f"The stream's position has format {what} {number}, and this release reads up to {known}. "
            "Upgrade tuning-data."
        )
