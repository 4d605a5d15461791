"""A reference stands for one image, sound or video: a path, the encoded file as a `data:` URI, or a list of frames."""

import base64
import io
import json
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tuning_data.errors import BadRow, show

_DATA, _FRAMES = "data:", "frames:"
_PNG_MODES = "1", "L", "LA", "P", "RGB", "RGBA", "I;16"
_UNDER = f"{os.sep}.{os.sep}"  # between `media_dir` and the row's own path


def reference_to(source: Any, kind: str, media_dir: str | None) -> str:
    """`source` is what a row holds. Raises `BadRow`."""
    if isinstance(source, dict) and kind == "audio" and source.get("array") is not None:
        source = _as_wav(source["array"], source.get("sampling_rate"))
    elif isinstance(source, dict):
        source = source.get("bytes") or source.get("path") or source.get("url") or source.get("bytes")
    if isinstance(source, list) and kind == "video" and source:
        return _FRAMES + json.dumps([reference_to(frame, "image", media_dir) for frame in source])
    if hasattr(source, "save"):  # a PIL image
        (source if source.mode in _PNG_MODES else source.convert("RGB")).save(file := io.BytesIO(), "PNG")
        source = file.getvalue()
    if isinstance(source, bytes):
        return reference_to_bytes(source, kind)
    if not isinstance(source, str | os.PathLike) or "://" in str(source)[:12] or str(source).startswith(_FRAMES):
        raise BadRow(f"the {kind} must be a local path or the file's bytes, not {show(source)}. Download it first.")
    is_whole = str(source).startswith(_DATA) or Path(source).is_absolute()
    return str(source) if is_whole or not media_dir else f"{Path(media_dir).expanduser()}{_UNDER}{source}"


def reference_to_bytes(content: bytes, kind: str) -> str:
    return f"{_DATA}{kind};base64,{base64.b64encode(content).decode()}"


def frames_in(reference: str) -> list[str]:
    """The images of a video that was given as a list of them."""
    return json.loads(reference.removeprefix(_FRAMES)) if reference.startswith(_FRAMES) else []


def paths_in(reference: str) -> list[str]:
    return [each for each in frames_in(reference) or [reference] if not each.startswith(_DATA)]


def bytes_in(reference: str) -> bytes:
    return base64.b64decode(reference.partition(",")[2])


def name_of(reference: str) -> str:
    """To follow the medium's name in a message."""
    paths = paths_in(reference)
    return paths[0].replace(_UNDER, os.sep) + " and on" * (len(paths) > 1) if paths else "given as bytes"


@contextmanager
def opened(reference: str, kind: str, media_dir: str | None, *faults: type[Exception]) -> Iterator[BinaryIO]:
    """The disk's errors become a `BadRow`, and so do a decoder's `faults`.

    `media_dir` stands in for the one that the reference was made with, for data that has moved.
    """
    is_path = not reference.startswith(_DATA)
    if media_dir and is_path and not os.path.exists(reference):  # noqa: PTH110 - it never raises
        reference = str(Path(media_dir).expanduser() / reference.partition(_UNDER)[2 if _UNDER in reference else 0])
    errors: tuple[type[Exception], ...] = Unreadable, OSError, ValueError, *faults
    try:
        with Path(reference).open("rb") if is_path else io.BytesIO(bytes_in(reference)) as file:
            if not file.read(1):
                raise Unreadable("it is empty")
            file.seek(0)
            yield file
    except PastLimit as error:
        raise BadRow(f"the {kind} {name_of(reference)} {error}.") from None
    except errors as error:
        cause = str(error) if isinstance(error, Unreadable) else getattr(error, "strerror", None)
        problem = BadRow(
            f"the {kind} {name_of(reference)} cannot be read ({cause or type(error).__name__}). "
            "Check the file, and `media_dir`."
        )
        # Only a fault of the disk may pass by itself, and so is tried again.
        raise problem from (None if isinstance(error, faults) else error)


class Unreadable(Exception):
    """Why a file that a decoder accepts is of no use all the same."""


class PastLimit(Exception):
    """The rest of a sentence that begins with the file's name."""


def _as_wav(samples: Any, rate: Any) -> bytes:
    """For the `array` and `sampling_rate` that `datasets` decodes sound to. A row of the array is a channel."""
    try:
        channels = np.atleast_2d(np.asarray(samples))
        if channels.dtype.kind != "f" or channels.ndim > 2 or len(channels) > max(channels.shape[1], 1):
            raise ValueError
        data = channels.mean(axis=0).astype("<f4").tobytes()
        layout = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, rate, 4 * rate, 4, 32)  # one channel of floats
    except (ValueError, TypeError, struct.error):
        raise BadRow(
            "an `array` of sound needs floats, with a row for each channel, and a whole `sampling_rate`."
        ) from None
    return struct.pack("<4sI4s24s4sI", b"RIFF", 36 + len(data), b"WAVE", layout, b"data", len(data)) + data
