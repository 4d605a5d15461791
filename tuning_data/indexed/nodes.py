"""What builders tell those who wait, and how nodes with disks of their own wait for each other."""

import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from tuning_data.errors import ConfigError, DataError
from tuning_data.ranks import rank

POLL_SECONDS = 0.1
SILENT_NODE_SECONDS = 60
_LATE_NODE_SECONDS = 3
_meetings: Counter[str] = Counter()


class Note(msgspec.Struct):
    """How far a builder is."""

    state: str  # "building", "done", or the name of an error
    message: str = ""
    time: float = 0

    @classmethod
    def now(cls, state: str, message: str = "") -> "Note":
        return cls(state, message, time.time())

    def raise_unless_done(self) -> None:
        if self.state == "building":
            raise DataError("The process that was preparing the data died. Run again: finished shards are kept.")
        if self.state != "done":
            kind = ConfigError if self.state == "ConfigError" else DataError
            raise kind(f"The process that prepares the data failed with {self.state}: {self.message}")


class Nodes:
    """Nodes finish at different times. They meet in the process group's key-value store."""

    def __init__(self, key: str) -> None:
        distributed = sys.modules.get("torch.distributed")
        world, local = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        is_joined = distributed is not None and distributed.is_available() and distributed.is_initialized()
        self._store: Any = distributed.group.WORLD.get_group_store() if is_joined and world > local else None  # type: ignore[union-attr]
        _meetings[key] += 1
        self._names = [f"tuning_data/{key}/{_meetings[key]}/{rank}" for rank in range(0, world, local)]
        self._own = self._names[min(rank() // local, len(self._names) - 1)]
        self._heard: dict[str, tuple[bytes, float]] = {}

    @contextmanager
    def announced(self) -> Iterator[None]:
        if self._store is None:
            yield
            return
        stop = threading.Event()

        def beat() -> None:
            while not stop.wait(1):
                self._say(Note.now("building"))

        self._say(Note.now("building"))
        heart = threading.Thread(target=beat, daemon=True)
        heart.start()
        outcome = Note.now("done")
        try:
            yield
        except BaseException as error:
            outcome = Note.now(type(error).__name__, str(error))
            raise
        finally:
            stop.set()
            heart.join()
            self._say(outcome)
            if outcome.state != "done":
                time.sleep(10 * POLL_SECONDS)  # the store may end with this process, and the others must read it first

    def raise_failures(self) -> list[str]:
        """The states of the nodes that have begun."""
        if self._store is None:
            return []
        states = []
        for name in self._names:
            try:
                content = self._store.get(name) if self._store.check([name]) else None
            except RuntimeError as error:
                raise DataError(f"The first node died while the data was being prepared ({error}).") from None
            if content is None:
                continue
            if self._heard.get(name, (b"", 0))[0] != content:
                self._heard[name] = content, time.monotonic()
            note = msgspec.json.decode(content, type=Note)
            if note.state != "building" or time.monotonic() - self._heard[name][1] > SILENT_NODE_SECONDS:
                note.raise_unless_done()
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

    def _say(self, note: Note) -> None:
        with suppress(RuntimeError):  # whoever reads next reports a lost store
            self._store.set(self._own, msgspec.json.encode(note))
