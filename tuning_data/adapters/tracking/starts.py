"""Each call of `train` opens a *start* in the output folder. Its checkpoints name it for the next."""

import time
from pathlib import Path
from typing import Any

import msgspec
from transformers import TrainerCallback

from tuning_data.adapters.distributed import from_all_ranks, own_replica
from tuning_data.adapters.tracking.decoding import decoder_of
from tuning_data.indexed.saved_folder import folder_of
from tuning_data.pipeline import Pipeline
from tuning_data.store import track_folder
from tuning_data.store.folder_use import MANIFEST_NAME
from tuning_data.store.track_folder import TRACK_VERSION, Checkpoint, Held, Start, StepWriter

_STATE_KEY = "tuning_data_track"


class Recorder:
    """Writes down one rank's steps."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._tokenizer = pipeline.tokenizer
        self._spellings = track_folder.spellings_of([path for entry in pipeline.training for path in entry.paths])
        manifest = folder_of(pipeline) / MANIFEST_NAME
        self._read_at = (
            manifest.stat().st_mtime if pipeline.config.tokenized_path and manifest.exists() else time.time()
        )

    def begin(self, args: Any, state: Any) -> None:
        """Every rank must call this."""
        folder, replica = Path(args.output_dir).absolute(), own_replica()
        if args.local_process_index == 0 and not state.global_step:
            track_folder.forget(folder)
        self._number = max(from_all_ranks(track_folder.next_start(folder)))  # and so every node has cleared up
        if args.local_process_index == 0:
            details = replica.count, str(Path.cwd()), self._read_at, self._spellings
            track_folder.note_start(folder, self._number, _start(state, *details), decoder_of(self._tokenizer))
        leads_its_replica = args.process_index % max(args.world_size // replica.count, 1) == 0
        self._writer = StepWriter(folder, self._number, replica.index) if leads_its_replica else None

    def record(self, state: Any, held: list[Held], *, is_exact: bool) -> None:
        if self._writer and held:
            self._writer.write(state.global_step, held, is_exact=is_exact)
        state.stateful_callbacks[_STATE_KEY] = msgspec.to_builtins(Checkpoint(self._number, state.global_step))


class UntrackedCallback(TrainerCallback):
    """For a run without `track` in the folder of one with it, whose record must not pass for this run's."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder = Path(args.output_dir)
        if args.local_process_index == 0 and state.global_step:
            track_folder.note_start(folder, track_folder.next_start(folder), _start(state))
        elif args.local_process_index == 0:
            track_folder.forget(folder)


def _start(state: Any, *details: Any) -> Start:
    resumed = msgspec.convert(
        state.stateful_callbacks.get(_STATE_KEY) if state.global_step else None, Checkpoint | None
    )
    return Start(TRACK_VERSION, state.global_step, resumed, *details)
