"""A data file, wherever it lies and however it is compressed."""

import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any

import fsspec
import pyarrow as pa
from fsspec.utils import compressions, get_protocol

from tuning_data.config import FileType

FILE_TYPES: dict[str, FileType] = {
    **dict.fromkeys(("json", "jsonl", "ndjson"), "json"),
    **dict.fromkeys(("csv", "tsv", "tab"), "csv"),
    **dict.fromkeys(("txt", "text", "md", "rst"), "text"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "feather"), "arrow"),
}
_COMPRESSIONS = {**compressions, "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "lz4": "lz4"}
_BLOCK = 8 << 20


def public_url(url: str) -> str:
    """For messages and manifests: without a password, or a query that may hold a signature."""
    return re.sub(r"(?<=://)[^/:@]*:[^/]*@", "", url.split("?")[0])


@dataclass
class File:
    """One data file, local or remote. Its name tells its type and its compression."""

    url: str
    storage_options: dict[str, Any] = field(default_factory=dict)
    shown_as: str | None = None  # where `url` is a place on this machine that the recipe does not name
    _lines_before: dict[int, int] = field(default_factory=lambda: {0: 0})

    @property
    def is_local(self) -> bool:
        return get_protocol(self.url) == "file"

    @property
    def name(self) -> str:
        return self.shown_as or (self.url if self.is_local else public_url(self.url))

    @property
    def compression(self) -> str | None:
        return _COMPRESSIONS.get(self._suffixes[-1])

    @property
    def suffix(self) -> str:
        return self._suffixes[-2 if self.compression else -1]

    @property
    def _suffixes(self) -> list[str]:
        return ["", "", *PurePosixPath(self.name).name.lower().split(".")[1:]]

    @property
    def is_seekable(self) -> bool:
        return not self.compression and not self._is_web  # many web servers ignore ranges

    @property
    def _is_web(self) -> bool:
        return self.url.startswith(("http://", "https://"))

    def size(self) -> int:
        filesystem, path = fsspec.url_to_fs(self.url, **self.storage_options)
        return filesystem.size(path)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The bytes, decompressed."""
        filesystem, path = fsspec.url_to_fs(self.url, **self.storage_options)
        with ExitStack() as stack:
            if self.is_local:
                stream: Any = stack.enter_context(Path(path).open("rb"))
            elif self._is_web and self.compression == "zip":
                stream = io.BytesIO(filesystem.cat_file(path))
            else:
                remote = stack.enter_context(filesystem.open(path, "rb", block_size=0 if self._is_web else None))
                stream = io.BufferedReader(_Raw(remote, can_seek=not self._is_web))
            if self.compression:
                stream = io.BufferedReader(_Raw(stack.enter_context(_decompressed(stream, self.compression))))
            yield stream

    @contextmanager
    def open_text(self, encoding: str, newline: str | None = None) -> Iterator[IO[str]]:
        with self.open() as stream:
            yield io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding, newline=newline)

    def lines_before(self, offset: int) -> int:
        """Counted only when a message needs it, so that a part can be opened without reading what precedes it."""
        start = max(known for known in self._lines_before if known <= offset)
        lines = self._lines_before[start]
        with self.open() as stream:
            stream.seek(start)
            for position in range(start, offset, _BLOCK):
                lines += stream.read(min(_BLOCK, offset - position)).count(b"\n")
        self._lines_before[offset] = lines
        return lines


class _Raw(io.RawIOBase):
    """Gives any stream what `io.BufferedReader` needs, and so a fast `readline` that takes a limit."""

    def __init__(self, stream: Any, *, can_seek: bool = False) -> None:
        self._stream, self._can_seek = stream, can_seek

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._can_seek

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell() if self._can_seek else 0

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _decompressed(stream: IO[bytes], compression: str) -> Any:
    if compression in ("zstd", "lz4"):  # the reader that `fsspec` has for zstd takes a truncated file for whole
        return pa.CompressedInputStream(stream, compression)
    return _only_member(stream) if compression == "zip" else fsspec.compression.compr[compression](stream, mode="rb")


def _only_member(stream: IO[bytes]) -> IO[bytes]:
    """`fsspec` would read an archive's first file and pass over the rest."""
    archive = zipfile.ZipFile(stream)
    members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(members) != 1:
        raise OSError(f"the archive holds {len(members)} files, not one; unpack it and name the folder")
    return archive.open(members[0])
