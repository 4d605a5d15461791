"""Keeps a forked process from waiting for threads that only its parent has."""

import os
import sys


def use_one_thread() -> None:
    """A fork inherits its parent's thread pools without their threads, and hangs when it hands them work."""
    os.environ.update(TOKENIZERS_PARALLELISM="false", FASTOKENS_BPE_THREADS="1")
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def use_one_thread_in_dataloader_worker() -> None:
    if (data := sys.modules.get("torch.utils.data")) and data.get_worker_info():
        use_one_thread()
