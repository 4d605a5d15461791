"""Asking the process group and Accelerate, neither of which need have been started."""

import gc
from typing import Any

import torch
from accelerate import PartialState


def rank_and_ranks() -> tuple[int, int]:
    return (torch.distributed.get_rank(), torch.distributed.get_world_size()) if _has_group() else (0, 1)


def from_all_ranks(value: Any) -> list[Any]:
    if not _has_group():
        return [value]
    gathered = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(gathered, value)
    return gathered


def end_process_group() -> None:
    """Call it once nothing refers to the trainer.

    A DDP model that outlives a gloo group waits for the group's threads with the GIL held, and they may need the GIL.
    So the process would now and then hang for ever, after its work was done.
    """
    if _has_group():
        gc.collect()
        torch.distributed.destroy_process_group()


def current_device() -> torch.device:
    """Making a `PartialState` would start it, and no public name says whether it has been."""
    return PartialState().device if PartialState._shared_state else torch.device("cpu")


def _has_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
