"""Batching by tokens: groups of rows that each fill one batch of `batch_tokens`."""

import numpy as np

from tuning_data.plan.pack import best_fit
from tuning_data.store.ragged import Ragged


def token_batches(lengths: np.ndarray, budget: int, *, flatten: bool, multiple: int = 1) -> Ragged:
    """With `flatten`, a batch is one line. Otherwise it has a line for each row, padded to the longest.

    Either way it is within the budget once its width is padded to the `multiple`, unless one row alone is not.
    """
    if flatten:
        return best_fit(lengths, max(budget // multiple * multiple, int(lengths.max())))
    widths = -(-lengths // multiple) * multiple
    order = np.argsort(-widths, kind="stable")
    offsets = [0]
    while offsets[-1] < len(order):
        offsets.append(min(offsets[-1] + max(budget // int(widths[order[offsets[-1]]]), 1), len(order)))
    return Ragged(order, np.array(offsets))
