"""Some models save their weights under other names than they hold them by, as most with media and experts do.

Trainer reads such a checkpoint without renaming them. It warns of missing keys, and goes on with the weights that the
model had before.
"""

import logging
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import TrainerCallback

from tuning_data.adapters.models import unwrapped
from tuning_data.adapters.trainer_frames import trainer_frames

logger = logging.getLogger(__name__)


class RenamedWeightsCallback(TrainerCallback):
    """Loads such a checkpoint again where the trainer has just tried: to resume, and for `load_best_model_at_end`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        checkpoints = (frame.get("resume_from_checkpoint") for frame in trainer_frames())
        _load_if_renamed(model, next(filter(None, checkpoints), None), args)

    def on_train_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        _load_if_renamed(model, args.load_best_model_at_end and state.best_model_checkpoint, args)


def _load_if_renamed(model: Any, checkpoint: Any, args: Any) -> None:
    """Adapters have no such files, and FSDP and DeepSpeed read files of their own."""
    files = sorted(Path(checkpoint).glob("model*.safetensors")) if checkpoint else []
    is_sharded = any(frame["self"].is_fsdp_enabled or frame["self"].is_deepspeed_enabled for frame in trainer_frames())
    if not files or is_sharded or (inner := unwrapped(model)) is None:
        return
    if {name for file in files for name in safe_open(file, "pt").keys()} <= inner.state_dict().keys():  # noqa: SIM118
        return
    with torch.random.fork_rng(devices=[]):
        inner.load_state_dict(type(inner).from_pretrained(checkpoint, dtype=inner.dtype).state_dict())
    if args.process_index == 0:
        logger.warning(
            "The trainer missed weights that %s saves under other names than the model uses. They are loaded now.",
            checkpoint,
        )
