"""The token block: the uncut tokens of many sequences, and which of them are trained."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tuning_data.store.ragged import Ragged

IGNORE = -100


@dataclass(frozen=True)
class TokenBlock:
    """`spans` holds each sequence's trained ranges, in order, as rows of `(start, stop)` within the sequence."""

    ids: Ragged
    spans: Ragged

    def __len__(self) -> int:
        return len(self.ids)

    def replaced(self, indices: np.ndarray, others: "TokenBlock") -> "TokenBlock":
        return TokenBlock(self.ids.replaced(indices, others.ids), self.spans.replaced(indices, others.spans))


def spans_of(lists: Sequence[Sequence[int]]) -> Ragged:
    """From lists of `start, stop, start, stop...`."""
    flat = Ragged.of(lists)
    return Ragged(flat.values.reshape(-1, 2), flat.offsets // 2)


def whole_spans(lengths: np.ndarray) -> Ragged:
    pairs = np.zeros((len(lengths), 2), np.int32)
    pairs[:, 1] = lengths
    return Ragged(pairs, np.arange(len(lengths) + 1))


class RowFlag:
    """Bits for what encoding found out about a row."""

    DTYPE = np.uint16

    DOCUMENT = 1  # text, which is split and never cut
    TYPED_CONTROL_TOKEN = 2
    ROW_PER_REPLY = 4
    NO_END_TOKEN = 8
    TOOLS_NOT_SHOWN = 16
    REASONING_MOVED = 32
    SPLIT = 64  # by `overflow: split`
    RESULT_MISPLACED = 128
    REPLIES_MERGED = 256  # of its rows for each reply, some became one
    HAS_SIBLINGS = 512  # handlers made it, and others, of one row of the source
    QUOTES_A_BENCHMARK = 1024
    HAS_IMAGES = 2048
    HAS_AUDIO = 4096
    HAS_VIDEO = 8192


@dataclass(frozen=True)
class EncodedShard:
    """A shard's rows as examples. A row gives any number of them, and each has one sequence, or two for a pair.

    Handlers may make several rows of one *source row*. Places, `max_samples` and a stream's cursors go by source rows.
    """

    tokens: TokenBlock
    example_rows: np.ndarray  # the row that each example came from
    example_extras: Ragged  # JSON of what each example serves besides tokens
    row_lines: np.ndarray  # counted from the shard's first line
    row_keys: np.ndarray  # equal for rows of equal content
    row_flags: np.ndarray
    rejections: dict[str, np.ndarray] = field(default_factory=dict)  # the rows that gave no tokens, by reason
    bad_rows: Ragged = field(default=Ragged.of([], np.uint8))  # for each of those that is bad, JSON of why, and of it
    notes: dict[str, list[int]] = field(default_factory=dict)  # for the report, with the rows that each is about
    file_stamps: bytes | memoryview = b"{}"  # JSON of the `Stamp`s of the files that its rows name, such as images
    row_sources: np.ndarray | None = None  # each row's source row, unless each source row gave one
    row_groups: dict[str, np.ndarray] = field(default_factory=dict)  # by `split_by`, where they differ from the keys
    quotes: Ragged = field(default=Ragged.of([], np.uint8))  # as `bad_rows`, for each row that quotes a benchmark
    slow_paths: dict[str, list[int]] = field(default_factory=dict)  # as `notes`: why rows missed a fast path

    def sources_of(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.row_sources is None else self.row_sources[rows]

    @property
    def source_count(self) -> int:
        return len(self.row_lines) if self.row_sources is None else int(self.row_sources[-1]) + 1

    def rows_from(self, sources: int | None) -> int:
        """How many rows came from the first so many source rows, or from all."""
        if sources is None or sources >= self.source_count:
            return len(self.row_lines)
        return sources if self.row_sources is None else int(np.searchsorted(self.row_sources, sources))
