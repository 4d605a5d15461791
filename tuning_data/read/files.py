"""A data file, wherever it lies and however it is compressed."""

import io
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, Any

import fsspec
import pyarrow as pa
from fsspec.utils import compressions, get_protocol

from tuning_data.config import FileType
from tuning_data.read.hub_file import HubFile, is_in_a_repository
from tuning_data.read.local_file import LocalFile
from tuning_data.read.raw_reader import ForwardReader
from tuning_data.read.remote_file import RemoteFile
from tuning_data.read.web_file import WebFile

FILE_TYPES: dict[str, FileType] = {
    **dict.fromkeys(("json", "jsonl", "ndjson"), "json"),
    **dict.fromkeys(("csv", "tsv", "tab"), "csv"),
    **dict.fromkeys(("txt", "text", "md", "rst"), "text"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("arrow", "feather"), "arrow"),
}
_COMPRESSIONS = {**compressions, "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "lz4": "lz4"}
_BLOCK = 8 << 20
USUAL_COMPRESSION = 4  # of text. A stream's order counts on it
# Of a compressed file: how much is unpacked to tell its ratio, and the most that this may grow to.
_SAMPLE_BYTES, _SAMPLE_BYTES_UNPACKED = 1 << 20, 256 << 20


def public_url(url: str) -> str:
    """For messages and manifests: without a password, or a query that may hold a signature."""
    return re.sub(r"(?<=://)[^/:@]*:[^/]*@", "", url.split("?")[0])


@dataclass
class File:
    """One data file, local or remote. Its name tells its type and its compression.

    All that is read from it is of the version that was there at its first use, or else a `DataError`.
    """

    url: str
    storage_options: dict[str, Any] = field(default_factory=dict)
    shown_as: str | None = None  # where `url` is a place on this machine that the recipe does not name
    rows: int | None = field(default=None, compare=False)  # once a reader has come across their count
    _lines_before: dict[int, int] = field(default_factory=lambda: {0: 0})

    @cached_property
    def is_local(self) -> bool:
        return ":" not in self.url or get_protocol(self.url) == "file"

    @property
    def name(self) -> str:
        return self.shown_as or (self.url if self.is_local else public_url(self.url))

    @property
    def compression(self) -> str | None:
        return _COMPRESSIONS.get(self._suffixes[-1])

    @property
    def suffix(self) -> str:
        return self._suffixes[-2 if self.compression else -1]

    @cached_property
    def _suffixes(self) -> list[str]:
        return ["", "", *self.name.rstrip("/").rpartition("/")[2].lower().split(".")[1:]]

    @property
    def is_seekable(self) -> bool:
        return not self.compression and not self._is_web

    @property
    def _is_web(self) -> bool:
        return self.url.startswith(("http://", "https://"))

    @cached_property
    def stored(self) -> LocalFile | WebFile | RemoteFile:
        """The bytes as they are stored."""
        if self.is_local:
            return LocalFile(self.url, self.name)
        if self._is_web:
            return WebFile(self.url, self.name)
        return (HubFile if is_in_a_repository(self.url) else RemoteFile)(self.url, self.name, self.storage_options)

    def check(self) -> None:
        """That a local file which has been used is still as it was. A remote one is checked as it is downloaded."""
        if isinstance(stored := vars(self).get("stored"), LocalFile):
            stored.check()

    def size(self) -> int:
        return self.stored.size()

    def compression_ratio(self) -> float:
        """How many times its size it unpacks to, judged by its start. A zip archive's index lies at its end."""
        with self.stored.open(range(_SAMPLE_BYTES)) as stream:
            if self.compression == "zip" and stream.seekable():
                return sum(member.file_size for member in zipfile.ZipFile(stream).infolist()) / self.size()
            sample = io.BytesIO(stream.read(_SAMPLE_BYTES))
        unpacked = 0
        with suppress(EOFError, OSError, zipfile.BadZipFile):  # the sample is cut off
            stream = _decompressed(sample, str(self.compression))
            while unpacked < _SAMPLE_BYTES_UNPACKED and (block := stream.read(64 << 10)):
                unpacked += len(block)
        return unpacked / sample.tell() if unpacked else USUAL_COMPRESSION

    @contextmanager
    def open(self, wanted: range = range(0)) -> Iterator[IO[bytes]]:
        """The bytes, decompressed.

        A seekable file opens at the start of `wanted`. If it is remote, that range is downloaded in few requests.
        """
        with ExitStack() as stack:
            stream: IO[bytes] = stack.enter_context(self.stored.open(wanted))
            if self.compression == "zip" and not stream.seekable():
                stream = stack.enter_context(seekable_copy(stream))
            if self.compression:
                stream = stack.enter_context(io.BufferedReader(ForwardReader(_decompressed(stream, self.compression))))
            yield stream

    @contextmanager
    def open_text(self, encoding: str) -> Iterator[IO[str]]:
        with self.open() as stream:
            # Text is read with `read1`, which would pass the stream's buffer by and open a local file for each 8 KB.
            source = stream if self.compression else io.BufferedReader(ForwardReader(stream))
            yield io.TextIOWrapper(source, "utf-8-sig" if encoding == "utf-8" else encoding)

    def lines_before(self, offset: int) -> int:
        """Counted only when a message needs it, so that a part can be opened without reading what precedes it."""
        start = max(known for known in self._lines_before if known <= offset)
        lines = self._lines_before[start]
        with self.open(range(start, offset)) as stream:
            for position in range(start, offset, _BLOCK):
                lines += stream.read(min(_BLOCK, offset - position)).count(b"\n")
        self._lines_before[offset] = lines
        return lines


@contextmanager
def seekable_copy(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """In a temporary file, for formats whose index lies at their end."""
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy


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
