"""Megatron's indexed datasets: ids end to end in `<prefix>.bin`, and their index in `<prefix>.idx`."""

import errno
import os
import shutil
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from io import BufferedReader
from pathlib import Path
from typing import IO, Any
from weakref import WeakValueDictionary

import numpy as np

from tuning_data.errors import DataError
from tuning_data.store.disk import map_file, scratch_beside, writing
from tuning_data.store.ragged import Ragged, offsets_of
from tuning_data.store.stamps import Stamp

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type of the ids, sequences, documents + 1
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BLOCK_IDS = 1 << 18  # few enough to stay in the processor's cache


def pair(prefix: str) -> tuple[Path, Path]:
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


def prefix_at(path: str) -> str | None:
    """The prefix that a path names, with or without an ending."""
    path = os.path.expanduser(path)  # noqa: PTH111 - `Path` would also rewrite the rest
    has_ending = path.endswith((".bin", ".idx"))
    if Path(path).exists() and not has_ending:
        return None
    prefixes = (path, path[:-4]) if has_ending else (path,)
    return next((prefix for prefix in prefixes if any(file.is_file() for file in pair(prefix))), None)


@dataclass(frozen=True)
class Index:
    """What an `.idx` file says: the type of the ids, and where sequences and documents lie in the `.bin`."""

    dtype: np.dtype
    lengths: np.ndarray  # of the sequences
    documents: np.ndarray  # their boundaries, as numbers of sequences

    @classmethod
    def read(cls, prefix: str, size: int) -> "Index":
        """`size` is that of the `.bin`."""
        tokens_file, index_file = pair(prefix)

        def fault(what: str) -> DataError:
            return DataError(f"{index_file} {what}. Copy or write both files of the pair again.")

        content = map_file(index_file)
        if len(content) < _HEADER.size or content[: len(_MAGIC)] != _MAGIC:
            raise fault("is not a Megatron index, or is truncated")
        _, version, code, sequences, boundaries = _HEADER.unpack_from(content)
        if version != 1 or code not in _TYPES:
            raise fault(f"has version {version} and type code {code}, and only version 1 with integer ids can be read")
        needed = _HEADER.size + 12 * sequences + 8 * boundaries
        if len(content) != needed:
            is_multimodal = len(content) == needed + sequences
            raise fault(
                "is multimodal, not text"
                if is_multimodal
                else f"is truncated or damaged: it has {len(content)} bytes and describes {needed}"
            )
        lengths = np.frombuffer(content, "<i4", sequences, _HEADER.size)
        pointers = np.frombuffer(content, "<i8", sequences, _HEADER.size + 4 * sequences)
        documents = np.frombuffer(content, "<i8", boundaries, _HEADER.size + 12 * sequences)
        index = cls(np.dtype(_TYPES[code]), lengths, documents)
        edges = index.edges * index.dtype.itemsize
        if (lengths < 0).any() or not np.array_equal(pointers, edges[:-1]):
            raise fault("is damaged: its sequences do not follow one another")
        if not boundaries or documents[0] != 0 or documents[-1] != sequences or (documents[1:] < documents[:-1]).any():
            raise fault("is damaged: its documents do not cover its sequences in order")
        if edges[-1] != size:
            raise fault(
                f"describes {edges[-1]} bytes, but {tokens_file.name} has {size}: one is truncated, "
                "or they do not match"
            )
        return index

    @cached_property
    def edges(self) -> np.ndarray:
        return offsets_of(self.lengths)

    def write(self, file: IO[bytes]) -> None:
        code = next(code for code, name in _TYPES.items() if np.dtype(name) == self.dtype)
        file.write(_HEADER.pack(_MAGIC, 1, code, len(self.lengths), len(self.documents)))
        for values, name in (
            (self.lengths, "<i4"),
            (self.edges[:-1] * self.dtype.itemsize, "<i8"),
            (self.documents, "<i8"),
        ):
            file.write(np.ascontiguousarray(values, name).data)


@dataclass(frozen=True)
class TokenFile:
    """A `.bin` as it was when its index was read. Whatever reads it fails once either file has changed."""

    prefix: str
    location: str  # the absolute prefix, since the working folder may change
    dtype: np.dtype
    stamp: Stamp
    index_stamp: Stamp

    def check_unchanged(self) -> None:
        self.stamp.check(f"{self.location}.bin", f"{self.prefix}.bin")
        self.index_stamp.check(f"{self.location}.idx", f"{self.prefix}.idx")

    @contextmanager
    def reading(self) -> Iterator[BufferedReader]:
        self.check_unchanged()
        try:
            with pair(self.location)[0].open("rb") as file:
                yield file
        finally:
            self.check_unchanged()

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the mapping."""
        return TokenFile, (self.prefix, self.location, self.dtype, self.stamp, self.index_stamp)

    @cached_property
    def mapped(self) -> np.ndarray:
        """All ids. A process has one mapping, however many shards and datasets use it, for as long as any does."""
        if (ids := _mappings.get(version := (self.location, self.stamp, self.dtype))) is None:
            with self.reading():
                ids = _mappings[version] = np.frombuffer(map_file(pair(self.location)[0]), self.dtype)
        return ids

    def id_range(self) -> tuple[int, int]:
        """The smallest and the largest id, or zeros if there is none. It reads the file once, in flat memory."""
        block, extremes, position = np.empty(_BLOCK_IDS, self.dtype), set(), 0
        with self.reading() as file:
            while position < self.stamp.size:
                start = _next_data(file, position, self.stamp.size)
                if start > position:
                    extremes.add(0)
                file.seek(start)
                if len(ids := block[: file.readinto(block.data) // block.itemsize]):
                    extremes |= {int(ids.min()), int(ids.max())}
                position = start + block.nbytes
        return min(extremes, default=0), max(extremes, default=0)


_mappings: WeakValueDictionary[tuple[str, Stamp, np.dtype], np.ndarray] = WeakValueDictionary()


def read_pair(prefix: str) -> tuple[TokenFile, Index]:
    """The index's arrays are mapped: once done with them, check that the files are unchanged."""
    try:
        stamp, index_stamp = map(Stamp.of, pair(prefix))
        index = Index.read(prefix, stamp.size)
    except OSError as error:
        raise DataError(f"{prefix} needs both its .bin and its .idx: {error}.") from None
    location = str(pair(prefix)[0].absolute()).removesuffix(".bin")
    return TokenFile(prefix, location, index.dtype, stamp, index_stamp), index


def _next_data(file: BufferedReader, position: int, size: int) -> int:
    """Past the hole of a sparse file that `position` is in, which holds only zeros."""
    try:
        return file.seek(position, getattr(os, "SEEK_DATA", os.SEEK_SET))
    except OSError as error:
        return size if error.errno == errno.ENXIO else position


class Writer:
    """Appends documents of one sequence each."""

    def __init__(self, file: IO[bytes], dtype: np.dtype) -> None:
        self.file, self.dtype = file, dtype
        self.lengths = [np.zeros(0, np.int32)]
        self.sequences_per_document = [np.zeros(0, np.int32)]

    def add(self, documents: Ragged) -> None:
        if len(documents.values) and documents.values.max() > np.iinfo(self.dtype).max:
            raise DataError(f"The id {documents.values.max()} does not fit the file's type {self.dtype}.")
        self.file.write(documents.values.astype(self.dtype, copy=False).data)
        self.lengths.append(documents.lengths.astype(np.int32))
        self.sequences_per_document.append(np.ones(len(documents), np.int32))


@contextmanager
def writer(prefix: str, dtype: np.dtype) -> Iterator[Writer]:
    """The index appears last, and an older one goes first, so that a crash leaves no pair that looks valid."""
    files = pair(prefix)
    scratches = [scratch_beside(file) for file in files]
    try:
        with writing(files[0].parent, "--output-prefix"):
            files[0].parent.mkdir(parents=True, exist_ok=True)
            with scratches[0].open("wb") as tokens_file:
                yield (appender := Writer(tokens_file, dtype))
            documents = offsets_of(np.concatenate(appender.sequences_per_document))
            with scratches[1].open("wb") as index_file:
                Index(dtype, np.concatenate(appender.lengths), documents).write(index_file)
            files[1].unlink(missing_ok=True)
            for scratch, file in zip(scratches, files):
                scratch.replace(file)
    finally:
        for scratch in filter(Path.exists, scratches):
            scratch.unlink()


def merge(prefixes: Sequence[str], output_prefix: str) -> None:
    files, indexes = zip(*map(read_pair, prefixes))
    if len(dtypes := {index.dtype.name for index in indexes}) > 1:
        raise DataError(
            f"The pairs hold different types of id ({', '.join(sorted(dtypes))}), so different tokenizers wrote them."
        )
    with writer(output_prefix, indexes[0].dtype) as merged:
        for file, index in zip(files, indexes):
            with file.reading() as tokens_file:
                merged.lengths.append(index.lengths.copy())
                merged.sequences_per_document.append(np.diff(index.documents))
                shutil.copyfileobj(tokens_file, merged.file)


def dtype_for(largest_id: int) -> np.dtype:
    """The caller counts added tokens too, so that no id can wrap."""
    return np.dtype("<u2" if largest_id + 1 < 65535 else "<i4")
