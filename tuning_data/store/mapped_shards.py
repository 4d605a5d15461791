"""The documents of a Megatron `.bin` as shards that need no encoding."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import xxhash

from tuning_data.errors import DataError
from tuning_data.store.block import EncodedShard, RowFlag, TokenBlock, whole_spans
from tuning_data.store.megatron import TokenFile, read_pair
from tuning_data.store.ragged import Ragged


class _MappedBlock(TokenBlock):
    """Looks at the file whenever its ids are asked for. To touch a mapping past the file's end kills the process."""

    _file: TokenFile
    _ids: Ragged

    def __init__(self, file: TokenFile, ids: Ragged) -> None:
        vars(self).update(_file=file, _ids=ids, spans=whole_spans(ids.lengths))  # as the base class is frozen

    @property
    def ids(self) -> Ragged:
        self._file.check_unchanged()
        return self._ids


@dataclass(frozen=True, eq=False)
class MappedShard:
    """A run of a `.bin`'s documents. They have `keys` only where an option needs them, as hashing reads every token."""

    file: TokenFile
    edges: np.ndarray
    first_document: int
    keys: np.ndarray | None = None

    @classmethod
    def all_of(cls, prefix: str, *, tokens: int = 1 << 26) -> list["MappedShard"]:
        file, index = read_pair(prefix)
        edges = index.edges[index.documents]
        file.check_unchanged()
        if (np.diff(edges) >= 2**31).any():
            raise DataError(f"{prefix} has a document of over 2 billion tokens. Write it as several.")
        cuts = sorted({0, *np.searchsorted(edges, range(0, int(edges[-1]), tokens)).tolist(), len(edges) - 1})
        return [cls(file, edges[first : last + 1], first) for first, last in pairwise(cuts)]

    @property
    def prefix(self) -> str:
        return self.file.prefix

    def ids(self) -> Ragged:
        """A copy, which no later change to the file can reach. `open` copies nothing."""
        values = np.empty(self.edges[-1] - self.edges[0], self.file.dtype)
        with self.file.reading() as file:
            file.seek(int(self.edges[0]) * values.itemsize)
            file.readinto(values.data)
        return Ragged(values, self.edges - self.edges[0])

    def hash_documents(self) -> np.ndarray:
        ids = self.ids()
        return np.array([xxhash.xxh3_64_intdigest(ids[row].astype("<i4").data) for row in range(len(ids))], np.uint64)

    def open(self) -> EncodedShard:
        ids = Ragged(self.file.mapped[self.edges[0] : self.edges[-1]], self.edges - self.edges[0])
        count = len(ids)
        no_extras = Ragged(np.zeros(0, np.uint8), np.zeros(count + 1, np.int64))
        lines, flags = np.zeros(count, np.int32), np.full(count, RowFlag.DOCUMENT, RowFlag.DTYPE)
        return EncodedShard(
            _MappedBlock(self.file, ids),
            np.arange(count, dtype=np.int32),
            no_extras,
            lines,
            np.zeros(count, np.uint64) if self.keys is None else self.keys,
            flags,
        )
