"""Version 1 of the position, which had a lane for each DataLoader worker, and how it becomes today's."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from tuning_data.config.data import MAX_LANES
from tuning_data.errors import ConfigError
from tuning_data.hashing import digest
from tuning_data.pipeline import Pipeline
from tuning_data.read.code_digest import code_digest
from tuning_data.stream.fingerprint import PROBE
from tuning_data.stream.first_look import FirstLook
from tuning_data.stream.lanes import Turns
from tuning_data.stream.position import BufferStart, Count, LaneCount, Mark, Position, Size, decoded, unusable


class _Layout(msgspec.Struct):
    ranks: LaneCount = 1
    workers: Count = 0
    batch_size: Size = 1


class _Lane(msgspec.Struct):
    mark: BufferStart = msgspec.field(default_factory=BufferStart)
    rows: Count = 0


class _Position(msgspec.Struct):
    """A trainer counted the `batches` that each rank had had, and a plain loop the `rows` of each lane."""

    recipe: str
    layout: _Layout
    epoch: Count = 0
    batches: Count = 0
    lanes: dict[int, _Lane] = {}
    encoding: str = ""  # the oldest positions lack it
    edition: int = 1


@dataclass
class Version1:
    """What version 1 knew a stream by: two digests, and weights that were the stored sizes unless a recipe had any."""

    recipe: str
    encoding: str = ""
    weights: list[float] = field(default_factory=list)

    @classmethod
    def of_stream(cls, pipeline: Pipeline, looks: list[FirstLook]) -> "Version1":
        sizes = [sum(look.stored_sizes) for look in looks]
        contents = [digest(size, len(look.source_parts), look.first_digest) for size, look in zip(sizes, looks)]
        arguments = [[handler.arguments for handler in pipeline.handlers_of(entry)] for entry in pipeline.training]
        templates = [pipeline.template_of(entry) for entry in pipeline.training]
        probe = pipeline.texts.reference.ids([PROBE]).values.tolist()
        weights = [entry.weight or 1.0 for entry in pipeline.training] if pipeline.config.interleaves else sizes
        encoding = digest(code_digest(arguments, version=2), templates, probe)
        return cls(digest(pipeline.recipe_digest(), contents), encoding, list(weights))

    def upgraded(self, saved: Any, start: Position, afresh: str) -> Position:
        """`start` is where the stream would begin today."""
        old = decoded(saved, _Position, afresh)
        if old.recipe != self.recipe:
            raise ConfigError(
                "The stream was saved with other `data` options or files, by an earlier release that did not record "
                f"which. Resume with the recipe and files that it was saved with. {afresh}"
            )
        if old.encoding not in ("", self.encoding):
            raise ConfigError(
                "The stream was saved with another tokenizer or chat template, or other arguments to its handlers. "
                f"Resume with those that it was saved with. {afresh}"
            )
        replicas, batch_size = _count_replicas(old), old.layout.batch_size
        if (lanes := replicas * max(old.layout.workers, 1)) > MAX_LANES:
            raise unusable(f"it has {lanes} lanes", afresh)
        marks = {index: Mark(lane.mark, lane.rows) for index, lane in old.lanes.items()}
        turns, step = Turns(lanes, batch_size), replicas * batch_size
        first_unserved = min(turns.slot_of(lane, marks.get(lane, Mark()).rows) for lane in range(lanes))
        served = (old.batches or first_unserved // step) * step
        rules = replace(start.rules, edition=old.edition, weights=self.weights)
        return replace(start, rules=rules, lanes=lanes, stride=batch_size, epoch=old.epoch, served=served, marks=marks)


def _count_replicas(old: _Position) -> int:
    """`ranks` counted every process, though a trainer gives the ranks of one replica the same lanes.

    The stored lanes tell, if all of them are there. Then their rows add up to the batches.
    """
    workers, rows = max(old.layout.workers, 1), sum(lane.rows for lane in old.lanes.values())
    replicas, rest = divmod(len(old.lanes), workers)
    if not replicas or rest or old.batches < workers:
        return old.layout.ranks
    return replicas if rows == replicas * old.batches * old.layout.batch_size else old.layout.ranks
