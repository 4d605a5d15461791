"""How a batch gets from a DataLoader worker to the training process."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

_INLINE_BYTES = 512 << 10


def for_handover(batch: dict[str, Any]) -> dict[str, Any]:
    return batch if get_worker_info() is None else _InlineBatch(batch)


class _InlineBatch(dict[str, Any]):
    """Arrives as a plain dict. Its small tensors travel within its pickle.

    Torch would share each through a file and a connection of its own, which takes longer than making the batch.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = {name: value.numpy() for name, value in self.items() if _is_small(value)}
        return _arrive, (self | dict.fromkeys(arrays), arrays)


def _is_small(value: Any) -> bool:
    is_ids = isinstance(value, torch.Tensor) and value.is_cpu and value.dtype in (torch.int32, torch.int64)
    return is_ids and value.nbytes <= _INLINE_BYTES


def _arrive(batch: dict[str, Any], arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    return batch | {name: torch.from_numpy(array) for name, array in arrays.items()}
