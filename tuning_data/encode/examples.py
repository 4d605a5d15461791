"""A record becomes *examples*: what the model learns from, before any cutting or packing.

An example is one sequence, or two for a pair. Most records give one example. A conversation that is served as a row
for each reply gives several, and so does a pair in stage kto.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import msgspec

from tuning_data.encode.tokenizer.texts import Text, Tokens
from tuning_data.read.notes import UnreadKey
from tuning_data.read.shards import Record
from tuning_data.store.block import TokenBlock


class Examples(msgspec.Struct, gc=False):
    """One record's sequences; what each example serves besides tokens, if anything; and what the report says."""

    sequences: list[Text | Tokens]
    extras: Sequence[Record] = ()
    flags: int = 0  # of `RowFlag`
    notes: Sequence[str] = ()  # each is counted as often as it is here


class RecordEncoder(ABC):
    """Says what a record's sequences are, and which of their characters are trained. They are tokenized later."""

    sequences_per_example = 1
    unknown_id: int | None = None  # the report counts the rows that hold it
    reads_files = False  # it may, so `files_of` and `look_ahead` are called
    merges_rows = True  # as `chat/merging.py` does. False only for a stream that began without

    @abstractmethod
    def encode(self, record: Record) -> Examples:
        """Raises `BadRow` or `Dropped`."""

    def reads(self, key: UnreadKey) -> bool:
        """Whether a key that the record's reader passed on has an effect here."""
        return False

    def identity(self, record: Record) -> Any:
        """What makes two rows the same, to splits and to `deduplicate`."""
        return record

    def files_of(self, record: Record) -> Sequence[str]:
        """The files that `encode` reads for it, which its shard's digest does not cover."""
        return ()

    def look_ahead(self, records: list[Record]) -> None:  # noqa: B027 - it is optional
        """May be called with a shard's records before any is encoded."""

    def start_shard(self) -> None:  # noqa: B027 - it is optional
        """Called before a shard's first record."""

    def finish(self, block: TokenBlock) -> TokenBlock:
        """Called with a shard's sequences once they are tokens."""
        return block
