"""One process on each node builds while the rest wait, on files and never in a collective that could time out.

The builder holds a lock and keeps a note beside it. A free lock with a note that still says "building" means that
the builder died.
"""

import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import msgspec
import psutil
from filelock import FileLock

from tuning_data.hashing import digest
from tuning_data.indexed.nodes import POLL_SECONDS, Nodes, Note
from tuning_data.pipeline import Pipeline
from tuning_data.ranks import is_alone, is_first_on_node
from tuning_data.store.disk import CannotWrite, write_whole, writing
from tuning_data.store.tokenized_path import is_vacant

# A rank builds by itself when its node's first rank has not begun after this long, as it may never mean to.
ABSENT_BUILDER_SECONDS = 120


@contextmanager
def turn_to_build(pipeline: Pipeline) -> Iterator[None]:
    """Run the body in the builder first. In the others it runs afterwards, and finds the results.

    Unrelated jobs take turns too, if they build a folder of the same name or read files of the same names.
    """
    saved, key = pipeline.config.tokenized_path, pipeline.recipe_digest()
    names = Path(saved).name if saved else [Path(path).name for entry in pipeline.leading for path in entry.paths]
    lock = pipeline.cache_dir / "locks" / f"{digest(names)}.lock"
    nodes, note_file = Nodes(key), _note_file(key)
    if note_file and not is_first_on_node() and _wait_for_builder(note_file, nodes):
        # The note may be of this job's earlier use of the same recipe, with no folder or another.
        with _turn(lock) if saved and is_vacant(Path(saved).expanduser()) else nullcontext():
            yield
    else:
        with nodes.announced(), _noted(note_file) if note_file else nullcontext(), _turn(lock):
            yield
    nodes.wait_for_all()


def _note_file(key: str) -> Path | None:
    """Where the ranks of one node meet, whatever their `cache_dir`s. None in a job of one process."""
    if is_alone():
        return None
    owner = psutil.Process().username(), socket.gethostname()
    job = digest(key, *owner, os.environ.get("MASTER_PORT"), os.environ.get("SLURM_JOB_ID"))
    return Path(tempfile.gettempdir(), f"tuning-data-{job}.note")


@contextmanager
def _turn(lock: Path) -> Iterator[None]:
    """Turns only save work. A cache that can only be read needs none, and says so if a shard is missing."""
    with ExitStack() as stack:
        with suppress(CannotWrite):
            stack.enter_context(_locked(lock))
        yield


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = FileLock(path)
    while not _try(lock):
        time.sleep(POLL_SECONDS)
    try:
        yield
    finally:
        lock.release()


def _try(lock: FileLock) -> bool:
    with writing(Path(lock.lock_file).parent, "cache_dir"), suppress(TimeoutError):
        Path(lock.lock_file).parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    return lock.is_locked


@contextmanager
def _noted(note_file: Path) -> Iterator[None]:
    def note(content: Note) -> None:
        with suppress(OSError):  # on a full disk, the others learn of a death instead
            write_whole(note_file, msgspec.json.encode(content))

    with _locked(note_file.with_suffix(".lock")):
        note(Note.now("building"))
        try:
            yield
        except BaseException as error:
            note(Note.now(type(error).__name__, str(error)))
            raise
        note(Note.now("done"))


def _wait_for_builder(note_file: Path, nodes: Nodes) -> bool:
    """Whether it finished. Notes from before this process was launched are of an earlier job."""
    lock = FileLock(note_file.with_suffix(".lock"))
    launched, last_seen = psutil.Process().create_time() - 1, time.monotonic()
    while time.monotonic() - last_seen < ABSENT_BUILDER_SECONDS:
        nodes.raise_failures()
        if _try(lock):
            try:
                note = msgspec.json.decode(note_file.read_bytes(), type=Note)
            except (OSError, msgspec.DecodeError):
                note = None
            finally:
                lock.release()
            if note and note.time >= launched:
                note.raise_unless_done()
                return True
        else:
            last_seen = time.monotonic()
        time.sleep(POLL_SECONDS)
    return False
