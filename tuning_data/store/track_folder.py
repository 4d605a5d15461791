"""What `track` writes into a run's output folder, and `trace` reads.

    _track/start-<time>/    one *start*: a call of `train`, here from the checkpoint of step 500
        start.json
        tokenizer.json.gz
        rows-3-501          the origins of replica 3's rows, from step 501 on: see `step_log.py`
        text-3-501          their tokens

Each replica writes its own files, so no step waits for another rank. The run is the latest start, and before that
the start that saved the checkpoint which it resumed from, and so on. Other starts were side tracks.
"""

import gzip
import re
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from tuning_data.errors import DataError
from tuning_data.store.disk import write_whole, writing
from tuning_data.store.origin_column import Origin
from tuning_data.store.step_log import StepLog, TornFrame, numbers_after

TRACK_VERSION = 1
FOLDER = "_track"  # `push_to_hub` leaves out what starts with an underscore, and this holds the training data
TEXT_FILES = 16  # that each replica keeps of each start. Origins are all kept
_START, _HEADER, _TOKENIZER = "start-", "start.json", "tokenizer.json.gz"
_TRAINED = np.uint32(1 << 31)


@dataclass
class Held:
    """One thing that a step held: a piece of a row or, in ul2, several that were corrupted as one.

    `sides` are its sequences, such as a pair's two, as `marked` gives them.
    """

    origins: list[Origin]
    sides: dict[str, np.ndarray] = field(default_factory=dict)


def marked(ids: np.ndarray, is_trained: np.ndarray | bool) -> np.ndarray:
    return np.asarray(ids).astype("<u4") | is_trained * _TRAINED


def unmarked(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and which are trained."""
    return tokens & ~_TRAINED, tokens >= _TRAINED


class Checkpoint(msgspec.Struct):
    """What a trainer's state holds of ours: the last step that a start recorded."""

    start: int
    step: int


class Start(msgspec.Struct):
    """The content of `start.json`. It goes on `after` a step. A start without `track` has no `replicas`."""

    version: int
    after: int
    resumed: Checkpoint | None
    replicas: Annotated[int, msgspec.Meta(ge=0)] = 0
    directory: str = ""  # which relative paths are relative to
    read_at: float = 0  # the time at which the rows were read, or a later one
    spellings: dict[str, str] = {}  # the recipe's, of files and folders that origins have in their shortest form


class _Versioned(msgspec.Struct):
    version: int


class _Rows(msgspec.Struct, array_like=True):
    origins: list[list[Origin]]
    is_exact: bool


class _Text(msgspec.Struct, array_like=True):
    lengths: list[dict[str, int]]
    planes: bytes  # the first byte of every token, then the second, and so on, which compresses better


def forget(output_dir: Path) -> None:
    shutil.rmtree(output_dir / FOLDER, ignore_errors=True)  # another node may be at it too


def next_start(output_dir: Path) -> int:
    """A number above those of the folder's starts, and unlike those of any other folder's."""
    return max([time.time_ns(), *(number + 1 for number in numbers_after(output_dir / FOLDER, _START))])


def note_start(output_dir: Path, number: int, start: Start, tokenizer: str = "") -> None:
    folder = _folder_of(output_dir, number)
    with writing(folder, "output_dir"):
        if tokenizer:
            write_whole(folder / _TOKENIZER, gzip.compress(tokenizer.encode(), compresslevel=3))
        write_whole(folder / _HEADER, msgspec.json.encode(start))


def spellings_of(paths: Sequence[str]) -> dict[str, str]:
    """Of a glob, the folder that it begins with."""
    fixed = [re.sub(r"/[^/]*[*?[].*", "", path).rstrip("/") for path in paths if "://" not in path]
    return {str(Path(path)): path for path in fixed if path and str(Path(path)) not in fixed}


class StepWriter:
    """One replica's part of a start."""

    def __init__(self, output_dir: Path, start: int, replica: int) -> None:
        self._folder = _folder_of(output_dir, start)
        self._rows, self._text = _logs_of(self._folder, replica)

    def write(self, step: int, held: Sequence[Held], *, is_exact: bool) -> None:
        tokens = np.concatenate([np.zeros(0, "<u4"), *(side for each in held for side in each.sides.values())])
        lengths = [{name: len(side) for name, side in each.sides.items()} for each in held]
        with writing(self._folder, "output_dir"):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._text.append(step, _encode(_Text(lengths, tokens.view(np.uint8).reshape(-1, 4).T.tobytes())))
            self._rows.append(step, _encode(_Rows([each.origins for each in held], is_exact)))


class RecordedStep:
    """What one step held, replica by replica. Unless it `is_exact`, the step held only some of that."""

    def __init__(self, output_dir: Path, step: int) -> None:
        self._output_dir, self._step = output_dir, step
        self._run = list(_run_in(output_dir))
        if not (own := next((each for each in self._run if each.start.after < step <= each.last_step), None)):
            raise self._out_of_range()
        self._folder, self.start = own.folder, own.start
        self._logs = [_logs_of(self._folder, replica) for replica in range(self.start.replicas)]
        parts = [self._read(rows) for rows, _ in self._logs]
        if not any(parts):
            raise self._out_of_range()
        if None in parts:
            raise DataError(
                f"{self._folder} lacks the rows that data-parallel rank {parts.index(None)} had at step {step}. Either "
                "the run ended as they were written, or they are on another node: copy its files into this folder."
            )
        decoded = [msgspec.msgpack.decode(part, type=_Rows) for part in parts if part]
        self.held = [Held(origins) for part in decoded for origins in part.origins]
        self.is_exact = all(part.is_exact for part in decoded)

    def add_text(self) -> None:
        """Fills in the `sides` of what was `held`."""
        held = iter(self.held)
        for _, log in self._logs:
            if (content := self._read(log)) is None:
                raise DataError(
                    f"The text of step {self._step} is gone, as only that of the latest steps is kept. "
                    "Leave out --text to see where its rows are."
                )
            text = msgspec.msgpack.decode(content, type=_Text)
            tokens = np.frombuffer(text.planes, np.uint8).reshape(4, -1).T.copy().view("<u4").ravel()
            for lengths, each in zip(text.lengths, held):
                for name, length in lengths.items():
                    each.sides[name], tokens = tokens[:length], tokens[length:]

    def tokenizer(self) -> str:
        """As `tokenizers` reads it."""
        try:
            return gzip.decompress((self._folder / _TOKENIZER).read_bytes()).decode()
        except Exception as error:  # gzip has three kinds of its own
            raise _damaged(self._folder / _TOKENIZER, error) from None

    def _read(self, log: StepLog) -> bytes | None:
        try:
            return log.read(self._step)
        except TornFrame:
            raise DataError(
                f"The record of step {self._step} in {self._folder} is cut short or damaged, as when a run is killed "
                "while it writes one. Earlier steps can still be traced."
            ) from None
        except OSError as error:
            raise _damaged(self._folder, error) from None

    def _out_of_range(self) -> DataError:
        spans: list[list[int]] = []
        for folder, start, last_step in reversed(self._run):
            last = min(_logs_of(folder, 0)[0].last_step() or 0, last_step)
            if last > start.after and spans and spans[-1][1] == start.after:
                spans[-1][1] = last
            elif last > start.after:
                spans.append([start.after + 1, last])
        known = ", ".join(f"{first} to {last}" for first, last in spans) or "none so far"
        return DataError(
            f"{self._output_dir} has no record of step {self._step}. The steps that were trained there with `track`, "
            f"as the trainer's log counts them, are: {known}."
        )


class _Stretch(NamedTuple):
    """A start, and the last of its steps that is still part of the run."""

    folder: Path
    start: Start
    last_step: int


def _run_in(output_dir: Path) -> Iterator[_Stretch]:
    """From the latest back."""
    numbers = _starts_in(output_dir)
    wanted: Checkpoint | None = Checkpoint(numbers[-1], sys.maxsize)
    for number in reversed(numbers):
        if wanted and wanted.start == number:
            start = _read_start(folder := _folder_of(output_dir, number))
            yield _Stretch(folder, start, wanted.step)
            wanted = start.resumed


def _starts_in(output_dir: Path) -> list[int]:
    if not output_dir.is_dir():
        raise DataError(f"{output_dir} is no folder. Give the run's `output_dir`.")
    if starts := numbers_after(output_dir / FOLDER, _START):
        return starts
    if (run := output_dir.resolve().parent).joinpath(FOLDER).is_dir():
        raise DataError(f"{output_dir} has no record of steps. Give the run's `output_dir`, which is {run}.")
    raise DataError(
        f"{output_dir} has no record of steps. Train with `track: true` under `data` to have one, and from Python "
        "keep the `callbacks` that `trainer_kwargs` gives."
    )


def _read_start(folder: Path) -> Start:
    try:
        content = (folder / _HEADER).read_bytes()
        version = msgspec.json.decode(content, type=_Versioned).version
        if 1 <= version <= TRACK_VERSION:
            return msgspec.json.decode(content, type=Start)
    except (OSError, ValueError) as error:
        raise _damaged(folder / _HEADER, error) from None
    raise DataError(
        f"{folder} has format version {version}, and this release reads up to {TRACK_VERSION}. Upgrade tuning-data."
    )


def _damaged(path: Path, error: Exception) -> DataError:
    return DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}. Copy the folder again.")


def _folder_of(output_dir: Path, start: int) -> Path:
    return output_dir / FOLDER / f"{_START}{start}"


def _logs_of(folder: Path, replica: int) -> tuple[StepLog, StepLog]:
    return StepLog(folder, f"rows-{replica}"), StepLog(folder, f"text-{replica}", TEXT_FILES)


_encode = msgspec.msgpack.encode
