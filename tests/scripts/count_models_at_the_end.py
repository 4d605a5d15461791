"""Notes how many DDP models are alive when the process group ends. One that outlives it can hang the process."""

import gc
from pathlib import Path

import torch

_destroy = torch.distributed.destroy_process_group


def _count_and_destroy(*arguments):
    alive = sum(type(each) is torch.nn.parallel.DistributedDataParallel for each in gc.get_objects())
    Path(f"models_{torch.distributed.get_rank()}.txt").write_text(str(alive))
    _destroy(*arguments)


torch.distributed.destroy_process_group = _count_and_destroy
