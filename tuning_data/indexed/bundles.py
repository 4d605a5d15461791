"""A bundle is what is encoded and cached as one: a shard, or the small shards of many files.

Each encoding, and each file in the cache, costs as much as some dozens of rows.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from tuning_data.errors import DataError
from tuning_data.hashing import digest
from tuning_data.indexed.source_shards import SourceShard
from tuning_data.read import shards
from tuning_data.read.shards import Shard
from tuning_data.store.origins import ShardStart, SourceFile

FEW_FILES = 32  # so many are encoded apart, and an edit then costs only its own file
_SMALL_SHARE = 16  # a shard is small if so many fit in a usual one
_USUAL_MEMBERS = 128


@dataclass
class Bundle:
    """Shards that follow one another."""

    members: list[SourceShard]

    @property
    def digest(self) -> str:
        digests = [member.facts.digest for member in self.members]
        return digests[0] if len(digests) == 1 else digest(digests)

    @property
    def size(self) -> int:
        return sum(member.facts.size for member in self.members)

    @property
    def rows(self) -> int:
        return sum(member.rows for member in self.members)

    def starts(self, dataset: str) -> list[ShardStart]:
        from_rows = accumulate((member.rows for member in self.members[:-1]), initial=0)
        return [
            ShardStart(SourceFile(dataset, member.source), member.facts.line, member.facts.row, from_row=from_row)
            for member, from_row in zip(self.members, from_rows)
        ]

    def read(self) -> list[Shard]:
        return [member.read() for member in self.members]


def bundled(found: Iterable[SourceShard], files: int) -> Iterator[Bundle]:
    """Where a bundle ends follows from its last member's content, so a new file changes only the one that it joins."""
    members: list[SourceShard] = []
    size = 0
    try:
        for shard in found:
            facts = shard.facts
            is_small = files > FEW_FILES and facts.size < shards.SHARD_BYTES // _SMALL_SHARE and not facts.is_oversized
            if members and not is_small:
                yield Bundle(members)
                members, size = [], 0
            members.append(shard)
            size += facts.size
            if not is_small or size >= shards.SHARD_BYTES or int(facts.digest, 16) % _USUAL_MEMBERS == 0:
                yield Bundle(members)
                members, size = [], 0
    except DataError:
        if members:  # `max_samples` may end among these, before the file at fault
            yield Bundle(members)
        raise
    if members:
        yield Bundle(members)
