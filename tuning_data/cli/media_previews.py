"""Small copies of a row's media for the page of `inspect`, as the processor is given them."""

import base64
import io
import wave
from typing import Any

import numpy as np

from tuning_data.indexed.inspection import MediaFile
from tuning_data.media import AUDIO, IMAGES, VIDEO

_SIDE = 256  # pixels
_FRAMES = 8
_SECONDS = 30


def previews_of(file: MediaFile, processor: Any, media_dir: str | None) -> list[str]:
    """As `data:` URIs: one image, one sound, or some of the frames that are kept of a video."""
    if file.kind == AUDIO.kind:
        return [_sound(AUDIO.load(file.reference, processor, media_dir), AUDIO.rate(processor))]
    if file.kind == IMAGES.kind:
        return [_thumbnail(IMAGES.load(file.reference, processor, media_dir))]
    from PIL import Image

    frames = VIDEO.load(file.reference, processor, media_dir).pixels
    shown = np.unique(np.linspace(0, len(frames) - 1, _FRAMES).round().astype(int))
    return [_thumbnail(Image.fromarray(frames[at])) for at in shown]


def _thumbnail(image: Any) -> str:
    image.thumbnail((_SIDE, _SIDE))
    image.save(file := io.BytesIO(), "JPEG")
    return _as_uri(file, "image/jpeg")


def _sound(samples: np.ndarray, rate: int) -> str:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes((samples[: _SECONDS * rate].clip(-1, 1) * 32767).astype("<i2").tobytes())
    return _as_uri(file, "audio/wav")


def _as_uri(file: io.BytesIO, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(file.getvalue()).decode()}"
