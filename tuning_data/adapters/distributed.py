"""Asking the process group and Accelerate, neither of which need have been started."""

import gc
from typing import Any, NamedTuple

import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState, is_initialized

from tuning_data.ranks import is_alone


class Replica(NamedTuple):
    """One of the `count` copies of a model in data parallelism. All the ranks of a replica need the same batches."""

    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]


def own_replica() -> Replica:
    """By the accelerator's mesh, in the way that Accelerate itself splits a dataloader."""
    if not _has_group():
        return Replica(0, 1)
    state = AcceleratorState() if is_initialized() else None
    mesh = getattr(state, "ds_device_mesh", None) or getattr(state, "device_mesh", None)
    sizes = dict(zip(mesh.mesh_dim_names or (), mesh.shape)) if mesh else {}
    ranks = sizes.get("tp", 1) * sizes.get("cp", 1)  # of one replica
    return Replica(torch.distributed.get_rank() // ranks, torch.distributed.get_world_size() // ranks)


def has_other_ranks() -> bool:
    return torch.distributed.get_world_size() > 1 if _has_group() else not is_alone()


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
