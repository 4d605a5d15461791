"""The bytes of a file on this machine, all of one version."""

import io
import os
from typing import Any

from fsspec.core import strip_protocol

from tuning_data.read.raw_reader import SeekableReader
from tuning_data.store.stamps import Stamp

_BUFFER_BYTES = 64 << 10


class LocalFile:
    """Holds to the version that is there when it is made."""

    def __init__(self, url: str, name: str) -> None:
        self.path = strip_protocol(url) if url.startswith("file:") else os.path.abspath(url)  # noqa: PTH100 - faster
        self.name, self.stamp = name, Stamp.of(self.path)

    def size(self) -> int:
        return self.stamp.size

    def check(self) -> None:
        self.stamp.check(self.path, self.name)

    def open(self, wanted: range) -> io.BufferedReader:
        return io.BufferedReader(_Reader(self, wanted.start), min(self.size() + 1, _BUFFER_BYTES))


class _Reader(SeekableReader):
    """Keeps no descriptor between reads, since a stream may be in the middle of thousands of files."""

    def __init__(self, file: LocalFile, position: int) -> None:
        super().__init__(file.size(), position)
        self._file = file

    def read_here(self, buffer: Any) -> int:
        try:
            with io.FileIO(self._file.path) as stream:
                stream.seek(self.position)
                return stream.readinto(buffer) or 0
        finally:
            self._file.check()  # afterwards, so that it vouches for these bytes
