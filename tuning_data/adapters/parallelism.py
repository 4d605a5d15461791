"""Trainers that split each batch among devices: what they need of it, and which of them break packs."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import ParallelismConfig
from accelerate.state import AcceleratorState, is_initialized

from tuning_data.adapters.models import attention_of, is_whole


def parallelism_of(args: Any) -> Any:
    """A launch config leaves the trainer's arguments unset, and reaches Accelerate through the environment."""
    if config := args.parallelism_config or (is_initialized() and AcceleratorState().parallelism_config):
        return config
    if os.environ.get("ACCELERATE_USE_PARALLELISM_CONFIG", "").lower() == "true":
        return ParallelismConfig()
    return ParallelismConfig(cp_size=1, sp_size=1, tp_size=1)


def why_split_breaks_packs(model: Any, args: Any) -> str | None:
    parallelism = parallelism_of(args)
    if parallelism.cp_enabled:
        return "context parallelism drops the attention mask that keeps them apart"
    if parallelism.sp_enabled and ("flash" not in attention_of(model, args) or args.per_device_train_batch_size > 1):
        return "sequence parallelism (Ulysses) keeps them apart only under flash attention, at a batch size of 1"
    if uses_data_parallel(model, args):
        return (
            "with several GPUs in one process, `DataParallel` splits the list of their boundaries as if it were rows; "
            "`accelerate launch` starts a process for each GPU instead"
        )
    return None


def uses_data_parallel(model: Any, args: Any) -> bool:
    """Trainer leaves a model where it is if it is quantized or spread over devices."""
    is_spread = len(set(getattr(model, "hf_device_map", {}).values())) > 1
    is_quantized = getattr(model, "is_loaded_in_4bit", False) or getattr(model, "is_loaded_in_8bit", False)
    return args.n_gpu > 1 and isinstance(model, torch.nn.Module) and not (is_spread or is_quantized)


def shards_weights(model: Any, args: Any) -> bool:
    is_launched = getattr(args.distributed_state, "distributed_type", None) in ("FSDP", "DEEPSPEED")
    is_asked = args.fsdp or args.deepspeed or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    return bool(is_launched or is_asked or (isinstance(model, torch.nn.Module) and not is_whole(model)))


def width_multiple(model: Any, args: Any) -> int | None:
    """What a batch's width must be a multiple of: the trainer's `pad_to_multiple_of`, and what splitting it needs."""
    asked = getattr(args, "pad_to_multiple_of", None)
    if asked == "auto":  # TRL leaves this for GPUs whose sdpa kernel is compiled again for every width
        asked = 128 if attention_of(model, args) == "sdpa" else None
    parallelism = parallelism_of(args)
    multiples = [asked or 1, 2 * parallelism.cp_size if parallelism.cp_enabled else 1, parallelism.sp_size]
    if parallelism.sp_enabled and not parallelism.sp_handler.sp_seq_length_is_variable:
        multiples.append(parallelism.sp_handler.sp_seq_length)
    multiple = math.lcm(*multiples)
    return multiple if multiple > 1 else None


@dataclass
class UlyssesCollator:
    """DeepSpeed's Ulysses cuts every tensor of a batch along its width, and needs `position_ids` among them."""

    collator: Callable[[Sequence[Any]], dict[str, Any]]

    def __call__(self, rows: Sequence[Any]) -> dict[str, Any]:
        batch = self.collator(rows)
        lines, width = batch["input_ids"].shape
        kept = {name: value for name, value in batch.items() if not name.startswith(("cu_seq_lens_", "max_length_"))}
        return {"position_ids": torch.arange(width).repeat(lines, 1), **kept}
