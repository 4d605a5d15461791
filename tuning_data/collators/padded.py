from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from tuning_data.collators._rows import Row, document_lengths, labels_of, padded, padded_inputs
from tuning_data.store.block import IGNORE
from tuning_data.store.ragged import offsets_of


@dataclass
class PaddedCollator:
    """Pads on the right. Each document of a packed row gets a line of its own.

    >>> batch = PaddedCollator(pad_token_id=0)([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}])
    >>> batch["input_ids"].tolist(), batch["labels"].tolist()
    ([[5, 6, 7], [8, 9, 0]], [[5, 6, 7], [8, 9, -100]])

    With `encoder_decoder`, `labels` is a sequence of its own length.
    """

    pad_token_id: int
    pad_to_multiple_of: int | None = None
    encoder_decoder: bool = False

    def __call__(self, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
        ids, labels = [], []
        for row in rows:
            edges = [None, None] if self.encoder_decoder else offsets_of(document_lengths(row)).tolist()
            ids += [row["input_ids"][start:stop] for start, stop in pairwise(edges)]
            labels += [labels_of(row)[start:stop] for start, stop in pairwise(edges)]
        batch = padded_inputs(ids, self.pad_token_id, self.pad_to_multiple_of)
        return batch | {"labels": torch.from_numpy(padded(labels, IGNORE, self.pad_to_multiple_of))}
