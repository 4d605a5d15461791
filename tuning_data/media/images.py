"""Images, through Pillow."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from tuning_data.errors import ConfigError
from tuning_data.media.medium import Medium
from tuning_data.media.references import PastLimit, Unreadable, opened
from tuning_data.store.block import RowFlag

_ORIENTATION, _ON_ITS_SIDE = 0x0112, (5, 6, 7, 8)  # a tag of EXIF, and its values that swap width and height


class Images(Medium):
    """A size is the width and height of the upright image."""

    kind, column, flag = "image", "images", RowFlag.HAS_IMAGES
    singular, plural = "an image", "images"
    is_html_tag = False
    processor_parts = ("image_processor",)

    def measure(self, reference: str, processor: Any) -> tuple[int, int]:
        with _opened_image(reference, None) as image:
            width, height = image.size
            image.draft("L", (1, 1))  # JPEG still reads every byte, and computes one pixel in 64
            image.load()
            if image.mode.startswith(("I", "F")) and np.asarray(image).max() > 255:
                raise Unreadable("it is greyscale with over 8 bits, and would turn white in RGB; convert it to 8 bits")
            return (height, width) if image.getexif().get(_ORIENTATION) in _ON_ITS_SIDE else (width, height)

    def load(self, reference: str, processor: Any, media_dir: str | None = None) -> Any:
        with _opened_image(reference, media_dir) as image:
            return pillow().ImageOps.exif_transpose(image).convert("RGB")  # as the processor's own loader does

    def blank(self, size: tuple[int, int], processor: Any) -> Any:
        return pillow().Image.new("RGB", size, "silver")

    def noise(self, rng: np.random.Generator, scale: int, processor: Any) -> Any:
        # It is wide, since processors that cut images into tiles then make fewer.
        return pillow().Image.fromarray(rng.integers(0, 256, (64 * scale, 256, 3), np.uint8))

    def arguments(self, loaded: list[list[Any]], processor: Any) -> dict[str, Any]:
        return {"images": loaded}

    def quick_arguments(self) -> dict[str, Any]:
        nearest = pillow().Image.Resampling.NEAREST
        return {"images_kwargs": {"resample": nearest, "do_rescale": False, "do_normalize": False}}


@contextmanager
def _opened_image(reference: str, media_dir: str | None) -> Iterator[Any]:
    images = pillow().Image
    with opened(reference, "image", media_dir, SyntaxError) as file:
        try:
            if (image := images.open(file)).format == "EPS":
                raise Unreadable("PostScript is a program, and is not run; convert it to PNG or JPEG")
            yield image
        except images.DecompressionBombError:
            raise PastLimit(f"has over {2 * images.MAX_IMAGE_PIXELS:,} pixels. Scale it down") from None


def pillow() -> ModuleType:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError:
        raise ConfigError("Images need Pillow. Install this package with the extra `images`.") from None
    return PIL
