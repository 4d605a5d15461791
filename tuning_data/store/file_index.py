"""What was learnt by reading files, kept in the cache so that an unchanged file need not be read again."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from tuning_data.hashing import digest, file_digest
from tuning_data.store.cache import CACHE_VERSION, note_use
from tuning_data.store.disk import with_checksum, without_checksum, write_whole
from tuning_data.store.stamps import Stamp

INDEX_FOLDER = "index"

Facts = TypeVar("Facts")


class FileIndex(Generic[Facts]):
    """Facts about some files, each with the stamp of the version that they hold for.

    The files are those at `paths`, and `key` holds all that the facts depend on besides their content.
    Losing an index costs only time, so one that is damaged or cannot be written is no error.
    """

    def __init__(self, cache_dir: Path, paths: Sequence[str | Path], key: object, facts_type: Any) -> None:
        places = [os.fsencode(Path(path).expanduser().absolute()) for path in paths]
        self._file = cache_dir / INDEX_FOLDER / f"{digest(CACHE_VERSION, key, *places)}.index"
        self._stored = b""
        self._entries: dict[bytes, tuple[Stamp, Facts]] = {}
        with suppress(OSError, msgspec.DecodeError):
            self._stored = bytes(without_checksum(memoryview(self._file.read_bytes())) or b"")
            self._entries = msgspec.msgpack.decode(self._stored, type=dict[bytes, tuple[Stamp, facts_type]])

    def get(self, path: str | Path, stamp: Stamp) -> Facts | None:
        entry = self._entries.get(os.fsencode(path))
        return entry[1] if entry and entry[0] == stamp else None

    def put(self, path: str | Path, stamp: Stamp, facts: Facts) -> Facts:
        """They may still grow until `save`."""
        self._entries[os.fsencode(path)] = stamp, facts
        return facts

    def save(self) -> None:
        if self._entries and (content := msgspec.msgpack.encode(self._entries)) != self._stored:
            with suppress(OSError):
                write_whole(self._file, with_checksum(memoryview(content)))
        note_use(self._file)


def file_digests(files: Sequence[Path], cache_dir: Path, paths: Sequence[str | Path]) -> list[str]:
    """Of each file's content. `paths` are the folders or globs that the files come from."""
    index, digests = _digest_index(cache_dir, paths), []
    for file in files:
        stamp = Stamp.of(file)
        if (content := index.get(file.absolute(), stamp)) is None:
            content = index.put(file.absolute(), stamp, file_digest(file))
            stamp.check(file, str(file))
        digests.append(content)
    index.save()
    return digests


def note_digests(written: dict[Path, tuple[Stamp, str]], cache_dir: Path, paths: Sequence[str | Path]) -> None:
    """Of files that were just written, so that `file_digests` need not read them."""
    index = _digest_index(cache_dir, paths)
    for file, (stamp, content) in written.items():
        index.put(file, stamp, content)
    index.save()


def _digest_index(cache_dir: Path, paths: Sequence[str | Path]) -> FileIndex[str]:
    return FileIndex(cache_dir, paths, "digests", str)
