"""A row's images, as references: a path, or the encoded file as a `data:` URI. Pixels are read only when needed."""

import base64
import io
import os
from pathlib import Path
from typing import Any

from tuning_data.errors import BadRow, ConfigError, show
from tuning_data.read.columns import as_structure
from tuning_data.read.messages import Message

IMAGE_MARK = "<image>"

_DATA = "data:image;base64,"
_UNDER = f"{os.sep}.{os.sep}"  # between `media_dir` and the row's own path


def gather_images(messages: list[Message], column: Any, media_dir: str | None) -> tuple[list[Message], list[str]]:
    """Messages with a bare image part for each mark or image part, and the images' references in that order."""
    if isinstance(column, str) and column.startswith('["'):
        column = as_structure(column, list, "`images`")
    listed = list(column) if isinstance(column, list) else [column] if column else []
    gathered, sources, unnamed = [], [], 0
    for message in messages:
        parts = _parts(message.get("content"))
        if not any("text" not in part for part in parts):
            gathered.append(message)
            continue
        if message["role"] == "assistant":
            raise BadRow("a reply holds an image, which a model cannot be trained to write. Remove it.")
        for part in parts:
            if "text" not in part:
                source = next(
                    (part[key] for key in ("image", "image_url", "url", "path", "base64") if key in part), None
                )
                unnamed += source is None
                sources.append(
                    source if source is not None else listed[unnamed - 1] if unnamed <= len(listed) else None
                )
        gathered.append(message | {"content": [part if "text" in part else {"type": "image"} for part in parts]})
    if unnamed != len(listed):
        raise BadRow(
            f"the text has {unnamed} {IMAGE_MARK} marks, and the row has {len(listed)} images. "
            "Give each image one mark."
        )
    return gathered, [_reference(source, media_dir) for source in sources]


def images_of(kept: list[int], messages: list[Message], references: list[str]) -> list[str]:
    """Those of some of the messages that `gather_images` gave."""
    owners = (at for at, each in enumerate(messages) for part in _parts(each.get("content")) if "text" not in part)
    return [reference for at, reference in zip(owners, references) if at in kept]


def _parts(content: Any) -> list[dict[str, Any]]:
    parts = []
    for part in [{"text": content}] if isinstance(content, str) else content or ():
        if "text" not in part:
            parts.append(part)
            continue
        for at, text in enumerate(part["text"].split(IMAGE_MARK)):
            if at:
                parts.append({"type": "image"})
            if text:
                parts.append({"type": "text", "text": text})
    return parts


def _reference(source: Any, media_dir: str | None) -> str:
    if isinstance(source, dict):
        source = source.get("bytes") or source.get("path") or source.get("url")
    if hasattr(source, "save"):  # a PIL image
        source.save(file := io.BytesIO(), "PNG")
        source = file.getvalue()
    if isinstance(source, bytes):
        return _DATA + base64.b64encode(source).decode()
    if not isinstance(source, str | os.PathLike) or "://" in str(source)[:12]:
        raise BadRow(f"an image must be a local path or the file's bytes, not {show(source)}. Download it first.")
    is_whole = str(source).startswith("data:") or Path(source).is_absolute()
    return str(source) if is_whole or not media_dir else f"{Path(media_dir).expanduser()}{_UNDER}{source}"


def is_path(reference: str) -> bool:
    return not reference.startswith("data:")


def open_image(reference: str, media_dir: str | None = None) -> Any:
    """`media_dir` stands in for the one that the reference was made with, for data that has moved."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise ConfigError("Images need Pillow. Install this package with the extra `images`.") from None
    if media_dir and is_path(reference) and not os.path.exists(reference):  # noqa: PTH110 - it never raises
        reference = str(Path(media_dir).expanduser() / reference.partition(_UNDER)[2 if _UNDER in reference else 0])
    try:
        is_data = not is_path(reference)
        with Image.open(io.BytesIO(base64.b64decode(reference.partition(",")[2])) if is_data else reference) as image:
            return ImageOps.exif_transpose(image).convert("RGB")  # as the processor's own loader does
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        name = "given as bytes" if is_data else reference.replace(_UNDER, os.sep)
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise BadRow(f"the image {name} cannot be read ({cause}). Check the file, and `media_dir`.") from error
