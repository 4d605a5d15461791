"""Bytes for each step of a run, appended as it goes. A run that is killed loses at most the step that it was writing.

A log is a series of files, each named after its first step, so that finding a step reads one of them. A file is a run
of frames: a header, the content under zstd, and a checksum of both.
"""

import os
import struct
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import pyarrow as pa

from tuning_data.store.disk import CHECKSUM_BYTES, with_checksum, without_checksum

_HEADER = struct.Struct("<QQQ")  # the step, the frame's size, and that of its content when unpacked
FILE_STEPS = 4096
FILE_BYTES = 64 << 20


class TornFrame(Exception):
    """The log is cut short or damaged at the step that was asked for, or before it."""


class _Frame(NamedTuple):
    step: int
    size: int
    unpacked: int
    offset: int


class StepLog:
    """The files `<name>-<first step>` in a folder. With `most_files`, a writer removes its oldest beyond so many."""

    def __init__(self, folder: Path, name: str, most_files: int | None = None) -> None:
        self._folder, self._name, self._most_files = folder, name, most_files
        self._written: deque[int] = deque()
        self._bytes = 0  # in the latest file

    def append(self, step: int, content: bytes) -> None:
        if not self._written or step - self._written[-1] >= FILE_STEPS or self._bytes >= FILE_BYTES:
            self._written.append(step)
            self._bytes = 0
            if self._most_files and len(self._written) > self._most_files:
                self._file(self._written.popleft()).unlink(missing_ok=True)
        packed = pa.compress(content, "zstd", asbytes=True)
        header = _HEADER.pack(step, _HEADER.size + len(packed) + CHECKSUM_BYTES, len(content))
        with self._file(self._written[-1]).open("ab") as file:
            self._bytes += file.write(with_checksum(memoryview(header + packed)))

    def read(self, step: int) -> bytes | None:
        if not (firsts := [first for first in self._first_steps() if first <= step]):
            return None
        with self._file(firsts[-1]).open("rb") as file:
            last = _Frame(firsts[-1] - 1, 0, 0, 0)
            for last in _frames(file):
                if last.step == step:
                    file.seek(last.offset)
                    if (whole := without_checksum(memoryview(file.read(last.size)))) is None:
                        raise TornFrame
                    return pa.decompress(whole[_HEADER.size :], last.unpacked, "zstd", asbytes=True)
            has_a_rest = file.seek(0, os.SEEK_END) > last.offset + last.size
        # A rest at the log's very end is the next step. Further back, it hides all steps up to the next file.
        if has_a_rest and (step == last.step + 1 or firsts != self._first_steps()):
            raise TornFrame
        return None

    def last_step(self) -> int | None:
        """Of those that were written to their end."""
        for first in reversed(self._first_steps()):
            with self._file(first).open("rb") as file:
                if steps := [frame.step for frame in _frames(file)]:
                    return steps[-1]
        return None

    def _file(self, first_step: int) -> Path:
        return self._folder / f"{self._name}-{first_step}"

    def _first_steps(self) -> list[int]:
        return numbers_after(self._folder, f"{self._name}-")


def numbers_after(folder: Path, prefix: str) -> list[int]:
    """Of the names in the folder that are the prefix and a number, in order."""
    ends = (path.name.removeprefix(prefix) for path in folder.glob(f"{prefix}*"))
    return sorted(int(end) for end in ends if end.isdecimal())


def _frames(file: IO[bytes]) -> Iterator[_Frame]:
    offset, end = 0, file.seek(0, os.SEEK_END)
    while offset + _HEADER.size <= end:
        file.seek(offset)
        step, size, unpacked = _HEADER.unpack(file.read(_HEADER.size))
        if not _HEADER.size < size <= end - offset:
            return
        yield _Frame(step, size, unpacked, offset)
        offset += size
