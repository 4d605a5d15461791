"""One track of a sound or video file, through PyAV, which brings FFmpeg's decoders."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, BinaryIO

from tuning_data.errors import ConfigError
from tuning_data.media.references import PastLimit, Unreadable, opened

MAX_SECONDS = 3600

_TOO_LONG = f"is longer than {MAX_SECONDS // 60} minutes. Cut it into clips"
_CUT_SHORT = "it is shorter than its header says"
_SLACK_SECONDS = 0.25
_UNKNOWN_SIZE = 0x7FFF0000  # a program that writes WAV to a pipe states this size, or more


class Track:
    """The main track of one kind in an open file."""

    def __init__(self, container: Any, kind: str, file_bytes: int) -> None:
        self._container, self._file_bytes = container, file_bytes
        self.stream = container.streams.best(kind)
        if self.stream is None or self.stream.codec_context is None:
            raise Unreadable(f"it holds no {kind}")
        self.stream.codec_context.options = {"err_detect": "crccheck+explode"}  # or damage would be painted over
        self.stream.codec_context.thread_count = 1  # files are decoded side by side, and in forks
        self._stated_seconds = (container.duration or 0) / pyav().time_base
        if self._stated_seconds > MAX_SECONDS:
            raise PastLimit(_TOO_LONG)

    def packets(self) -> Iterator[Any]:
        """Once they are all read, a file that was cut short is refused."""
        first, last = float("inf"), float("-inf")
        for packet in self._container.demux():
            if packet.pts is not None:  # the stated length is that of the longest track
                start = packet.pts * float(packet.time_base)
                first, last = min(first, start), max(last, start + (packet.duration or 0) * float(packet.time_base))
            if last - first > MAX_SECONDS:
                raise PastLimit(_TOO_LONG)
            if packet.stream is self.stream:
                yield packet
        # Without a header, FFmpeg guesses the length from the size and the bit rate, and may guess too high.
        has_the_bytes = 0 < self._stated_seconds * (self.stream.bit_rate or 0) / 8 <= self._file_bytes
        if first <= last < 0.95 * self._stated_seconds - _SLACK_SECONDS and not has_the_bytes:
            raise Unreadable(_CUT_SHORT)

    def frames(self) -> Iterator[Any]:
        return (frame for packet in self.packets() for frame in packet.decode())


@contextmanager
def opened_track(reference: str, kind: str, media_dir: str | None) -> Iterator[Track]:
    av = pyav()
    with opened(reference, kind, media_dir, av.FFmpegError) as file:
        size = _size_if_whole(file)
        # A playlist names other files and URLs, and with no protocol allowed, none is opened.
        with av.open(file, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore") as container:
            yield Track(container, kind, size)


def _size_if_whole(file: BinaryIO) -> int:
    """FFmpeg takes a WAV that was cut short for a shorter one, so its header is read here."""
    head, size = file.read(8), file.seek(0, io.SEEK_END)
    file.seek(0)
    if head.startswith(b"RIFF") and size < int.from_bytes(head[4:], "little") < _UNKNOWN_SIZE:
        raise Unreadable(_CUT_SHORT)
    return size


def pyav() -> ModuleType:
    try:
        import av
    except ImportError:
        raise ConfigError("Audio and video need PyAV. Install this package with the extra `media`.") from None
    return av
