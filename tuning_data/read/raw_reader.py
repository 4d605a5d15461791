"""What `io.BufferedReader` needs of a stream, to give it a fast `readline` that takes a limit."""

import io
from abc import abstractmethod
from typing import Any


class SeekableReader(io.RawIOBase):
    """The base of readers that can start at any byte of a file of known size. A subclass adds `read_here`."""

    def __init__(self, size: int, position: int) -> None:
        self.size, self.position = size, position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self.position, self.size)[whence]
        if position < 0:
            raise OSError("the file is too short")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = self.read_here(buffer) if self.position < self.size else 0
        self.position += count
        return count

    @abstractmethod
    def read_here(self, buffer: Any) -> int:
        """Fill the buffer's start with some bytes from `position`, and return how many."""


class ForwardReader(io.RawIOBase):
    """Over anything that has `read`, such as a decompressor."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._stream.close()
        super().close()
