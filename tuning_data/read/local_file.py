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
        # `abspath` would take `link/..` for `.`, and a `Path` for each of thousands of files takes long.
        path = strip_protocol(url) if url.startswith("file:") else url
        self.path = os.path.join(os.getcwd(), path)  # noqa: PTH109, PTH118
        self.name, self.stamp = name, Stamp.of(self.path)

    def size(self) -> int:
        return self.stamp.size

    def check(self) -> None:
        self.stamp.check(self.path, self.name)

    def open(self, wanted: range) -> io.BufferedReader:
        if self.size() > _BUFFER_BYTES:
            return io.BufferedReader(_Reader(self, wanted.start), _BUFFER_BYTES)
        self.read_into(content := bytearray(self.size()), 0)
        stream = io.BytesIO(content)
        stream.seek(wanted.start)
        return io.BufferedReader(stream)

    def read_into(self, buffer: Any, position: int) -> int:
        """It keeps no descriptor, since a stream may be in the middle of thousands of files."""
        try:
            with open(self.path, "rb") as stream:  # noqa: PTH123
                stream.seek(position)
                return stream.readinto(buffer)
        finally:
            self.check()  # afterwards, so that it vouches for these bytes


class _Reader(SeekableReader):
    def __init__(self, file: LocalFile, position: int) -> None:
        super().__init__(file.size(), position)
        self._file = file

    def read_here(self, buffer: Any) -> int:
        return self._file.read_into(buffer, self.position)
