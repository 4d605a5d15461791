"""Which process this is. The launcher's variables tell, since asking Accelerate would start its group too early."""

import os


def rank() -> int:
    return _number("RANK", "SLURM_PROCID")


def is_main_process() -> bool:
    return rank() == 0


def is_alone() -> bool:
    return _number("WORLD_SIZE", "SLURM_NTASKS") <= 1


def is_first_on_node() -> bool:
    return _number("LOCAL_RANK", "SLURM_LOCALID") == 0


def _number(*variables: str) -> int:
    return max(int(next((os.environ[name] for name in variables if name in os.environ), 0)), 0)
