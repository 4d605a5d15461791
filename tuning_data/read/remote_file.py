"""The bytes of a file in a bucket, or on another of `fsspec`'s file systems, all of one version."""

import io
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import fsspec

from tuning_data.read.raw_reader import SeekableReader
from tuning_data.read.retries import retried
from tuning_data.store.disk import TemporaryFolder
from tuning_data.store.stamps import changed_while_read

# Where nothing says how much is wanted, requests double between the first two sizes. The largest holds a shard.
_FIRST_REQUEST_BYTES, _USUAL_REQUEST_BYTES, _LARGEST_REQUEST_BYTES = 16 << 10, 512 << 10, 2200 << 10
# What file systems call the mark of a version, the most telling first.
_VERSION_KEYS = "ETag", "etag", "generation", "xet_hash", "mtime", "LastModified", "last_modified", "modify", "created"


class RemoteFile:
    """Holds to the version that is there when it is made, and downloads only the ranges that are read."""

    def __init__(self, url: str, name: str, options: dict[str, Any]) -> None:
        self._url, self.name, self._options = url, name, options
        self._folder: TemporaryFolder | None = None
        self._is_keeping = False
        self._kept: list[tuple[range, Path]] = []
        self._size = retried(self._find_size, name)

    def size(self) -> int:
        return self._size

    def open(self, wanted: range) -> io.BufferedReader:
        return io.BufferedReader(_Reader(self, wanted))

    @contextmanager
    def keeping(self, folder: TemporaryFolder) -> Iterator[None]:
        """What is downloaded meanwhile stays in the folder, and is never downloaded again."""
        self._folder, self._is_keeping = folder, True
        yield
        self._is_keeping = False

    def fetch(self, start: int, stop: int) -> bytes:
        """At least the first of these bytes."""
        for kept, copy in self._kept:
            if start in kept:
                with suppress(OSError), copy.open("rb") as stream:
                    stream.seek(start - kept.start)
                    return stream.read(stop - start)
            elif start < kept.start:
                stop = min(stop, kept.start)
        content = retried(
            partial(self._some_of, start, min(stop, start + _LARGEST_REQUEST_BYTES, self._size)), self.name
        )
        if self._folder and self._is_keeping:
            with suppress(OSError):  # without room, it is downloaded again
                (copy := self._folder.path / uuid.uuid4().hex).write_bytes(content)
                self._kept.append((range(start, start + len(content)), copy))
        return content

    def _some_of(self, start: int, stop: int) -> bytes:
        if not (content := self._download(start, stop)):
            raise ConnectionError("the response is empty")
        return content

    def _find_size(self) -> int:
        """It also notes the version to hold to."""
        self._version = self._version_now()
        return self._version[0]

    def _download(self, start: int, stop: int) -> bytes:
        filesystem, path = fsspec.url_to_fs(self._url, **self._options)
        try:
            with filesystem.open(path, "rb", cache_type="none") as stream:
                stream.seek(start)
                return stream.read(stop - start)
        finally:
            if self._version_now() != self._version:
                raise changed_while_read(self.name)

    def _version_now(self) -> tuple[int, str]:
        filesystem, path = fsspec.url_to_fs(self._url, **self._options)
        filesystem.invalidate_cache(path)
        info = filesystem.info(path)
        return info["size"], next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")


class _Reader(SeekableReader):
    """Asks for the `wanted` bytes in few requests, and for little beyond them."""

    def __init__(self, file: RemoteFile, wanted: range) -> None:
        super().__init__(file.size(), wanted.start)
        self._file, self._wanted = file, wanted
        self._block, self._block_start = b"", 0
        self._read_ahead = _FIRST_REQUEST_BYTES

    def read_here(self, buffer: Any) -> int:
        if not 0 <= self.position - self._block_start < len(self._block):
            self._block, self._block_start = self._file.fetch(self.position, self._stop(len(buffer))), self.position
        data = memoryview(self._block)[self.position - self._block_start :][: len(buffer)]
        buffer[: len(data)] = data
        if self.position + len(data) == self._block_start + len(self._block):
            self._block = b""
        return len(data)

    def _stop(self, asked: int) -> int:
        if self.position in self._wanted:
            return self._wanted.stop
        size, self._read_ahead = max(asked, self._read_ahead), min(2 * self._read_ahead, _USUAL_REQUEST_BYTES)
        return self.position + size
