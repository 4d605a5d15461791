"""Where a run resumes from, and whether anything is left for it to do."""

import json
import logging
import zipfile
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import TrainerCallback, TrainerState

from tuning_data.errors import ConfigError

logger = logging.getLogger(__name__)

_STATE = "trainer_state.json"
# As Trainer, PEFT, FSDP and DeepSpeed name them.
_WEIGHTS = "model*.safetensors*", "adapter_model.*", "pytorch_model*", "global_step*"
_TO_GO_ON = {
    "optimizer": ("*optimizer*", "global_step*"),
    "scheduler": ("scheduler*", "global_step*"),
    "RNG state": ("rng_state*",),
}


def checkpoint_to_resume(args: Any) -> Path | None:
    """`true` takes the last whole checkpoint if there is one, so that a job can be queued again unchanged."""
    setting = args.resume_from_checkpoint
    if setting is not True:
        if setting and (fault := _fault(Path(setting), needs_optimizer=False)):
            raise ConfigError(
                f"training.resume_from_checkpoint: {setting} is not a checkpoint, or not a complete one: {fault}. "
                "Name another, or set it to true to resume from the last complete one."
            )
        return Path(setting) if setting else None
    steps = {folder: folder.name.removeprefix("checkpoint-") for folder in Path(args.output_dir).glob("checkpoint-*")}
    folders = sorted((folder for folder in steps if steps[folder].isdecimal()), key=lambda at: -int(steps[at]))
    for folder, earlier in zip_longest(folders, folders[1:]):
        fault = _fault(folder, needs_optimizer=not args.save_only_model)
        # The earlier one tells a rank that did not finish from a job that had fewer ranks.
        if not fault and earlier and _ranks_saved(folder) < min(_ranks_saved(earlier), args.world_size):
            fault = "a rank's RNG state is missing"
        if not fault:
            return folder
        if args.process_index == 0:
            logger.warning("Skipping the checkpoint %s, which is incomplete: %s.", folder, fault)
    return None


def _ranks_saved(folder: Path) -> int:
    return len(list(folder.glob("rng_state*")))


def _fault(folder: Path, *, needs_optimizer: bool) -> str | None:
    """Trainer writes its state last, but other ranks, or a disk that lost power, may not have finished their files."""
    if not _steps_done(folder):
        return f"{_STATE} is missing or cut short"
    parts = {"weights": _WEIGHTS} | (_TO_GO_ON if needs_optimizer else {})
    for part, patterns in parts.items():
        if not any(any(folder.glob(pattern)) for pattern in patterns):
            return f"it has no {part}"
    return next((f"{file.name} is cut short" for file in sorted(folder.rglob("*")) if _is_cut_short(file)), None)


def _is_cut_short(file: Path) -> bool:
    if file.suffix == ".safetensors":
        try:
            safe_open(file, "pt")
        except SafetensorError:
            return True
    return file.suffix in (".pt", ".pth", ".bin") and not zipfile.is_zipfile(file)


def _steps_done(folder: Path) -> int:
    try:
        return json.loads((folder / _STATE).read_bytes())["global_step"]
    except (OSError, ValueError, LookupError):
        return 0


def has_finished(trainer: Any, folder: Path) -> bool:
    """Whether the state in the folder is at this run's last step. Resuming a Trainer there may train one step more."""
    if not (done := _steps_done(folder)):
        return False
    *_, last_step = trainer.set_initial_training_values(trainer.args, trainer.get_train_dataloader())
    return done >= last_step


def load_without_training(trainer: Any, checkpoint: Path) -> None:
    """For a job that was killed between its last checkpoint and saving the model."""
    state = TrainerState.load_from_json(checkpoint / _STATE)
    best = state.best_model_checkpoint if trainer.args.load_best_model_at_end else None
    trainer.add_callback(_StopOnceLoaded)
    with suppress(_Loaded):  # only `train` knows how to load every kind of checkpoint
        trainer.train(resume_from_checkpoint=best or str(checkpoint))
    trainer.state = state


class _Loaded(Exception):
    pass


class _StopOnceLoaded(TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        raise _Loaded
