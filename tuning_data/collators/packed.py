from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tuning_data.collators._handover import for_handover
from tuning_data.collators._rows import Row, document_lengths, labels_of, padded
from tuning_data.store.block import IGNORE
from tuning_data.store.ragged import offsets_of


@dataclass
class PackedCollator:
    """Keeps the documents of packed rows from seeing each other, under sdpa, eager and flash attention.

    >>> batch = PackedCollator(pad_token_id=0)([{"input_ids": [5, 6, 7, 8, 9], "seq_lengths": [3, 2]}])
    >>> batch["position_ids"].tolist(), batch["labels"].tolist()
    ([[0, 1, 2, 0, 1]], [[-100, 6, 7, -100, 9]])

    Each row stays one line of the batch, which distributed evaluation relies on. Its padding is one more document.
    With `flatten`, all rows make a single line instead, as the kernels of recurrent layers need.
    """

    pad_token_id: int
    pad_to_multiple_of: int | None = None
    flatten: bool = False

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        columns = [[document_lengths(row), row["input_ids"], labels_of(row)] for row in rows]
        documents, id_lines, label_lines = (
            [np.concatenate(column)] if self.flatten else column for column in zip(*columns)
        )
        ids = padded(id_lines, self.pad_token_id, self.pad_to_multiple_of)
        labels = padded(label_lines, IGNORE, self.pad_to_multiple_of)
        lengths = np.concatenate([part for own in documents for part in (own, [ids.shape[1] - own.sum()])])
        lengths = lengths[lengths > 0]
        edges = offsets_of(lengths)
        labels.flat[edges[:-1]] = IGNORE  # otherwise one document is asked to predict the next
        positions = np.arange(ids.size) - np.repeat(edges[:-1], lengths)
        numbers = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths).reshape(ids.shape)
        longest = int(lengths.max())
        boundaries = torch.from_numpy(edges.astype(np.int32))
        # Transformers reads documents from the positions only when there is neither an attention mask nor a cache.
        batch = {
            "input_ids": torch.from_numpy(ids),
            "labels": torch.from_numpy(labels),
            "position_ids": torch.from_numpy(positions.reshape(ids.shape)),
            "use_cache": False,
            "cu_seq_lens_q": boundaries,
            "cu_seq_lens_k": boundaries,
            "max_length_q": longest,
            "max_length_k": longest,
            "seq_idx": torch.from_numpy(numbers - numbers[:, :1]),
        }
        return for_handover(batch)
