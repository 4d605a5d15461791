from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tuning_data.collators._rows import Row
from tuning_data.collators.padded import PaddedCollator
from tuning_data.errors import BadRow, DataError
from tuning_data.forks import use_one_thread_in_dataloader_worker
from tuning_data.read.images import open_image


@dataclass
class VisionCollator:
    """Pads the text, and adds what the processor makes of the rows' `images`. They are decoded here, in the workers."""

    processor: Any
    pad_token_id: int
    media_dir: str | None = None
    pad_to_multiple_of: int | None = None

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        use_one_thread_in_dataloader_worker()
        batch = PaddedCollator(self.pad_token_id, self.pad_to_multiple_of)(rows)
        try:
            images = [[open_image(reference, self.media_dir) for reference in row.get("images") or ()] for row in rows]
        except BadRow as error:
            raise DataError(f"Since the data was prepared, {error}") from None
        if not any(images):
            return batch
        marks = [self.processor.image_token * len(own) for own in images]
        output = self.processor(text=marks, images=images, padding=True, return_tensors="pt")
        for name in output.keys() & {"token_type_ids", "mm_token_type_ids"}:
            # These follow the text, so they are ours to make.
            batch[name] = torch.tensor(self.processor.create_mm_token_type_ids(batch["input_ids"]))
        return {**output, **batch}
