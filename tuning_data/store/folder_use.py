"""A `tokenized_path` that is rebuilt stays on disk, under another name, for as long as a job is using it.

A job shows its use by a shared lock on the folder's manifest. Mapping the files is not enough: a spawned worker
opens them anew, and on a network disk a file that another machine removes is gone at once.
"""

import glob
import shutil
import sys
import uuid
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

_HAS_SHARED_LOCKS = sys.platform != "win32"  # where files that are in use cannot be moved or removed anyway
if _HAS_SHARED_LOCKS:
    import fcntl

MANIFEST_NAME = "tuning_data.json"


class FolderUse:
    """While it lives, no job removes what was at `place` when it was made: `folder` itself, or a copy beside it."""

    def __init__(self, folder: Path, place: Path) -> None:
        if not _HAS_SHARED_LOCKS:
            return
        manifest = (place / MANIFEST_NAME).open("rb")
        weakref.finalize(self, _end_use, manifest, folder)
        with suppress(OSError):  # a disk without locks still serves
            fcntl.flock(manifest, fcntl.LOCK_SH)


def _end_use(manifest: IO[bytes], folder: Path) -> None:
    manifest.close()
    remove_unused(folder, "replaced")


def name_when_replaced(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.replaced")


def copies_beside(folder: Path, ending: str) -> Iterator[Path]:
    """Those that are being written end in "partial", and earlier ones in "replaced"."""
    return folder.parent.glob(f".{glob.escape(folder.name)}.{'[0-9a-f]' * 8}.{ending}")


def remove_unused(folder: Path, ending: str) -> None:
    for copy in copies_beside(folder, ending):
        if not (_HAS_SHARED_LOCKS and _is_used(copy)):
            shutil.rmtree(copy, ignore_errors=True)


def _is_used(place: Path) -> bool:
    try:
        with (place / MANIFEST_NAME).open("r+b") as manifest:  # a network disk locks only what is open for writing
            fcntl.flock(manifest, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return False
