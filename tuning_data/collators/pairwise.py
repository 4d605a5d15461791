from collections.abc import Sequence
from dataclasses import dataclass

import torch

from tuning_data.collators._rows import Row, padded_inputs


@dataclass
class PairwiseCollator:
    """All chosen sequences, then all rejected ones, as `RewardTrainer` reads them.

    >>> pairs = [{"chosen_ids": [1, 2], "rejected_ids": [1]}, {"chosen_ids": [3, 4], "rejected_ids": [3, 5]}]
    >>> PairwiseCollator(pad_token_id=0)(pairs)["input_ids"].tolist()
    [[1, 2], [3, 4], [1, 0], [3, 5]]
    """

    pad_token_id: int
    pad_to_multiple_of: int | None = None

    def __call__(self, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
        sequences = [row[side] for side in ("chosen_ids", "rejected_ids") for row in rows]
        batch = padded_inputs(sequences, self.pad_token_id, self.pad_to_multiple_of)
        if any(row.get("margin") is not None for row in rows):
            batch["margin"] = torch.tensor([float(row.get("margin") or 0) for row in rows])
        return batch
