"""Reading and padding the rows that a collator is given."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tuning_data.errors import DataError

Row = Mapping[str, Any]


def document_lengths(row: Row) -> np.ndarray:
    """The lengths within a row, which must account for all its tokens."""
    length = len(row["input_ids"])
    lengths = np.asarray([length] if row.get("seq_lengths") is None else row["seq_lengths"])
    if lengths.sum() != length or len(labels_of(row)) != length:
        raise DataError(
            f"A row has {length} `input_ids` and {len(labels_of(row))} `labels`, and its `seq_lengths` add up to "
            f"{lengths.sum()}: something cut it after it was prepared. SFTTrainer cuts rows at its own `max_length`; "
            "build it from `trainer_kwargs` with an `SFTConfig`, or set `max_length=None` in one."
        )
    return lengths


def labels_of(row: Row) -> Any:
    return row["input_ids"] if row.get("labels") is None else row["labels"]


def padded(sequences: Sequence[Any], fill: int, multiple: int | None = None) -> np.ndarray:
    width = -(-max(map(len, sequences)) // (multiple or 1)) * (multiple or 1)
    batch = np.full((len(sequences), width), fill, np.int64)
    for line, sequence in zip(batch, sequences):
        line[: len(sequence)] = np.asarray(sequence)
    return batch


def padded_inputs(sequences: Sequence[Any], pad_token_id: int, multiple: int | None) -> dict[str, torch.Tensor]:
    """The mask goes by position, since the pad token is often the end token too."""
    ids = padded(sequences, pad_token_id, multiple)
    mask = np.arange(ids.shape[1]) < np.array([len(sequence) for sequence in sequences])[:, None]
    return {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask.astype(np.int64))}
