"""The bytes at an `http` or `https` URL, all of one version, however often the connection drops."""

import io
from contextlib import suppress
from functools import partial
from typing import Any

import fsspec

from tuning_data.read.raw_reader import ForwardReader
from tuning_data.read.retries import retried
from tuning_data.store.stamps import changed_while_read

_BLOCK_BYTES = 16 << 10  # `aiohttp` buffers twice this, and loses what it holds when the connection drops
_OVERLAP_BYTES = 4096
_SILENT_SECONDS = 60


class WebFile:
    """Holds to the version of the first response. It is read from its start, as many servers ignore ranges."""

    def __init__(self, url: str, name: str) -> None:
        self.url, self.name = url, name
        self._version: dict[str, str] = {}

    def size(self) -> int:
        """0 if the server does not tell."""
        return retried(partial(_filesystem().size, self.url), self.name) or 0

    def is_short(self, received: int) -> bool:
        """Whether a response that ended after so many of the file's bytes was cut off."""
        if "size" not in self._version:
            with suppress(OSError):  # it may tell if it is asked for the size alone
                return received < (_filesystem().size(self.url) or 0)
        return "encoding" not in self._version and received < int(self._version.get("size", 0))

    def open(self, wanted: range) -> io.BufferedReader:
        return io.BufferedReader(ForwardReader(_Download(self)))

    def request(self, start: int) -> tuple[Any, int]:
        """The body, and the byte of the file at which it starts."""
        from aiohttp import ClientTimeout

        filesystem = _filesystem()
        headers = {**filesystem.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        if start and "encoding" not in self._version:  # a range would count the bytes before decoding
            headers["Range"] = f"bytes={start}-"
        options = {
            "size": -1,  # spares a request for it
            "timeout": ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS),  # and none on the whole
            "read_bufsize": _BLOCK_BYTES,
        }
        try:
            body = filesystem.open(self.url, block_size=0, headers=headers, **options)
        except FileNotFoundError:
            raise FileNotFoundError("the server answered 404") from None
        except Exception as error:
            if getattr(error, "status", None) == 416:  # the file is now shorter than what was read
                raise changed_while_read(self.name) from None
            raise
        version = _version_of(body.r.headers)
        if any(self._version.setdefault(key, value) != value for key, value in version.items()):
            body.close()
            raise changed_while_read(self.name)
        return body, start if body.r.status == 206 else 0


def _filesystem() -> Any:
    return fsspec.filesystem("http", get_client=_client)


async def _client(**options: Any) -> Any:
    """With no limit on connections: a stream holds one for each open file, and would wait for itself."""
    from aiohttp import ClientSession, TCPConnector

    options = {"connector": TCPConnector(limit=0)} | options
    return ClientSession(**options)


def _version_of(headers: Any) -> dict[str, str]:
    version = {
        "etag": headers.get("ETag", "").removeprefix("W/"),
        "size": headers.get("Content-Range", headers.get("Content-Length", "")).rpartition("/")[2].strip("*"),
        "encoding": headers.get("Content-Encoding", "").removeprefix("identity"),
    }
    # A server that makes the file for each request gives the present time.
    if not version["etag"] and headers.get("Last-Modified") != headers.get("Date"):
        version["modified"] = headers.get("Last-Modified", "")
    return {key: value for key, value in version.items() if value}


class _Download:
    """Goes on from the byte at which a connection dropped."""

    def __init__(self, file: WebFile) -> None:
        self._file = file
        self._body: Any = None
        self._position = 0
        self._is_at_end = False
        self._last_bytes = b""
        self._block = io.BytesIO()

    def read(self, size: int) -> bytes:
        if (data := self._block.read(size)) or self._is_at_end:
            return data
        block = retried(self._next_block, self._file.name)
        self._position, self._is_at_end = self._position + len(block), not block
        self._block, self._last_bytes = io.BytesIO(block), (self._last_bytes + block)[-_OVERLAP_BYTES:]
        return self._block.read(size)

    def close(self) -> None:
        if self._body:
            self._body.close()
        self._body = None

    def _next_block(self) -> bytes:
        try:
            if not self._body:
                self._connect()
            if not (block := self._body.read(_BLOCK_BYTES)) and self._file.is_short(self._position):
                raise ConnectionError(f"the response ended after {self._position} bytes of the file")
            return block
        except Exception:
            self.close()
            raise

    def _connect(self) -> None:
        """The last bytes are read again and compared, since not every server's headers tell versions apart."""
        self._body, position = self._file.request(self._position - len(self._last_bytes))
        overlap = b""
        while position < self._position and (data := self._body.read(min(self._position - position, _BLOCK_BYTES))):
            position, overlap = position + len(data), (overlap + data)[-_OVERLAP_BYTES:]
        if position < self._position:
            raise ConnectionError("the response ended before the bytes that were read already")
        if overlap != self._last_bytes:
            raise changed_while_read(self._file.name)
