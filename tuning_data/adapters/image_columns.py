"""The column of images for TRL's trainers of dpo, kto and prompt, which run the processor themselves.

They look at the first training row: if it has `images`, then every row of every set must, as decoded images.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Image

from tuning_data.adapters.stock_trainers import unshown_tools
from tuning_data.errors import BadRow, DataError
from tuning_data.media import IMAGES
from tuning_data.media.references import reference_to_bytes
from tuning_data.store.rows import IMAGE_FILES, Rows, WithColumn, as_batches


@dataclass
class ImageFile(Image):
    """Decodes as our own collators do, also after the files have moved."""

    media_dir: str | None = None

    def decode_example(self, value: dict[str, Any], token_per_repo_id: Any = None) -> Any:
        reference = value["path"] if value["bytes"] is None else reference_to_bytes(value["bytes"], IMAGES.kind)
        try:
            return IMAGES.load(reference, None, self.media_dir)
        except BadRow as error:
            raise DataError(f"Since the data was prepared, {error}") from None


def with_images_column(rows: Rows) -> Rows:
    return rows if "images" in rows.schema.names else WithColumn(rows, pa.field("images", IMAGE_FILES), _no_images)


def _no_images(rows: np.ndarray) -> list[list[Any]]:
    return [[]] * len(rows)


def has_rows_without_images(rows: Rows) -> bool:
    batches = as_batches(with_images_column(rows), np.arange(len(rows.lengths)), pa.schema({"images": IMAGE_FILES}))
    return any(0 in batch["images"].value_lengths().to_numpy() for batch in batches)


def with_images_decoded(stream: Any, media_dir: str | None, *, has_images: bool) -> Any:
    """For a `datasets.IterableDataset`, whose first rows have told whether it `has_images`."""
    return stream.map(partial(_decoded, ImageFile(media_dir=media_dir)) if has_images else _refusing_images)


def _decoded(feature: ImageFile, row: dict[str, Any]) -> dict[str, Any]:
    if row.get("tools"):
        raise unshown_tools(has_images=True)
    return {"images": [feature.decode_example(file) for file in row.get("images") or ()]}


def _refusing_images(row: dict[str, Any]) -> dict[str, Any]:
    if row.get("images"):
        raise DataError(
            "A row of the stream has images, and its first rows had none, so the trainer was set up for text. To set "
            "it up for images, name the column in the dataset's entry, as in `columns: {images: images}`."
        )
    return row
