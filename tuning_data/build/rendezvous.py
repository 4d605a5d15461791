"""One process on each node builds while the rest wait, on files and never in a collective that could time out.

The builder holds a lock and keeps a note beside it. A free lock with a note that still says "building" means that
the builder died.
"""

import os
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import msgspec
import psutil
from filelock import FileLock

from tuning_data import errors
from tuning_data.hashing import digest
from tuning_data.store.cache import write_whole, writing

POLL_SECONDS = 0.1
# A rank builds by itself when its node's first rank has not begun after this long, as it may never mean to.
ABSENT_BUILDER_SECONDS = 120
SILENT_NODE_SECONDS = 60
_LATE_NODE_SECONDS = 3

_meetings: Counter[str] = Counter()


class _Note(msgspec.Struct):
    state: str  # "building", "done", or the name of an error
    message: str = ""
    time: float = 0


def is_main_process() -> bool:
    return _rank("RANK", "SLURM_PROCID") == 0


def is_first_on_node() -> bool:
    return _rank("LOCAL_RANK", "SLURM_LOCALID") == 0


def _rank(*variables: str) -> int:
    """From the launcher's variables, since asking Accelerate would start its process group too early."""
    return max(int(next((os.environ[name] for name in variables if name in os.environ), 0)), 0)


@contextmanager
def turn_to_build(folder: Path, resource: str, key: str) -> Iterator[None]:
    """Run the body in the builder first. In the others it runs afterwards, and finds the results.

    Jobs that build the same `resource` take turns. `key` is the same on all ranks that make this call together.
    """
    nodes, post = _Nodes(key), _post(key)
    if post and not is_first_on_node() and _wait_for_builder(post, nodes):
        yield
    else:
        with nodes.announced(), _noted(post) if post else nullcontext(), _locked(folder / f"{resource}.lock"):
            yield
    nodes.wait_for_all()


def _post(key: str) -> Path | None:
    """Where the ranks of one node meet, whatever their `cache_dir`s. None in a job of one process."""
    if int(os.environ.get("WORLD_SIZE", os.environ.get("SLURM_NTASKS", 1))) == 1:
        return None
    job = digest(key, socket.gethostname(), os.environ.get("MASTER_PORT"), os.environ.get("SLURM_JOB_ID"))
    return Path(tempfile.gettempdir(), f"tuning-data-{psutil.Process().uids().real}-{job}.note")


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
def _noted(post: Path) -> Iterator[None]:
    def note(content: _Note) -> None:
        with suppress(OSError):  # on a full disk, the others learn of a death instead
            write_whole(post, msgspec.json.encode(content))

    with _locked(post.with_suffix(".lock")):
        note(_now("building"))
        try:
            yield
        except BaseException as error:
            note(_now(type(error).__name__, str(error)))
            raise
        note(_now("done"))


def _now(state: str, message: str = "") -> _Note:
    return _Note(state, message, time.time())


def _wait_for_builder(post: Path, nodes: "_Nodes") -> bool:
    """Whether it finished. Notes from before this process was launched are of an earlier job."""
    lock = FileLock(post.with_suffix(".lock"))
    launched, last_seen = psutil.Process().create_time() - 1, time.monotonic()
    while time.monotonic() - last_seen < ABSENT_BUILDER_SECONDS:
        nodes.raise_failures()
        if _try(lock):
            try:
                note = msgspec.json.decode(post.read_bytes(), type=_Note)
            except (OSError, msgspec.DecodeError):
                note = None
            finally:
                lock.release()
            if note and note.time >= launched:
                _raise_unless_done(note)
                return True
        else:
            last_seen = time.monotonic()
        time.sleep(POLL_SECONDS)
    return False


def _raise_unless_done(note: _Note) -> None:
    if note.state == "building":
        raise errors.DataError("The process that was preparing the data died. Run again: finished shards are kept.")
    if note.state != "done":
        kind = errors.ConfigError if note.state == "ConfigError" else errors.DataError
        raise kind(f"The process that prepares the data failed with {note.state}: {note.message}")


class _Nodes:
    """Nodes with disks of their own finish at different times. They meet in the process group's key-value store."""

    def __init__(self, key: str) -> None:
        distributed = sys.modules.get("torch.distributed")
        world, local = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        is_joined = distributed is not None and distributed.is_available() and distributed.is_initialized()
        self._store: Any = distributed.distributed_c10d._get_default_store() if is_joined and world > local else None  # type: ignore[union-attr]
        _meetings[key] += 1
        self._names = [f"tuning_data/{key}/{_meetings[key]}/{rank}" for rank in range(0, world, local)]
        self._own = self._names[min(_rank("RANK") // local, len(self._names) - 1)]
        self._heard: dict[str, tuple[bytes, float]] = {}

    @contextmanager
    def announced(self) -> Iterator[None]:
        if self._store is None:
            yield
            return
        stop = threading.Event()

        def beat() -> None:
            while not stop.wait(1):
                self._say(_now("building"))

        self._say(_now("building"))
        heart = threading.Thread(target=beat, daemon=True)
        heart.start()
        outcome = _now("done")
        try:
            yield
        except BaseException as error:
            outcome = _now(type(error).__name__, str(error))
            raise
        finally:
            stop.set()
            heart.join()
            self._say(outcome)
            if outcome.state != "done":
                time.sleep(10 * POLL_SECONDS)  # the store may end with this process, and the others must read it first

    def raise_failures(self) -> list[str]:
        """The states of the nodes that have begun."""
        states = []
        for name in self._names if self._store is not None else ():
            try:
                content = self._store.get(name) if self._store.check([name]) else None
            except RuntimeError as error:
                raise errors.DataError(f"The first node died while the data was being prepared ({error}).") from None
            if content is None:
                continue
            if self._heard.get(name, (b"", 0))[0] != content:
                self._heard[name] = content, time.monotonic()
            note = msgspec.json.decode(content, type=_Note)
            if note.state != "building" or time.monotonic() - self._heard[name][1] > SILENT_NODE_SECONDS:
                _raise_unless_done(note)
            states.append(note.state)
        return states

    def wait_for_all(self) -> None:
        """A node that has not begun is not waited for long: it may be held at a barrier until this one is done."""
        deadline = time.monotonic() + _LATE_NODE_SECONDS
        while self._store is not None:
            states = self.raise_failures()
            if "building" not in states and (len(states) == len(self._names) or time.monotonic() > deadline):
                return
            time.sleep(POLL_SECONDS)

    def _say(self, note: _Note) -> None:
        with suppress(RuntimeError):  # whoever reads next reports a lost store
            self._store.set(self._own, msgspec.json.encode(note))
