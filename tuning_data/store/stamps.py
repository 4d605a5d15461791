"""What a file's status tells of its content, without reading it."""

import os
import time
from pathlib import Path

import msgspec
import psutil

from tuning_data.errors import DataError

# File times advance in ticks. A disk whose times are whole seconds may count in twos.
_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0


class Stamp(msgspec.Struct, frozen=True, array_like=True):
    """Any edit changes it, since no program can set `changed` back. Git's index trusts the same fields."""

    size: int
    modified: int
    changed: int
    inode: int
    access: tuple[int, ...]  # the mode, the owners and the number of links

    @classmethod
    def of(cls, path: str | Path) -> "Stamp":
        """To be taken before the file is read. It waits out a fresh file's tick, in which an edit would not show."""
        stamp = cls.of_status(os.stat(path))  # noqa: PTH116 - `Path` would take longer than the call
        tick = _TICK_SECONDS if stamp.changed % 10**9 else _COARSE_TICK_SECONDS
        if 0 <= (age := time.time() - stamp.changed / 1e9) < tick:
            time.sleep(tick - age)
        return stamp

    @classmethod
    def if_there(cls, path: str) -> "Stamp | None":
        try:
            return cls.of(path)
        except (OSError, ValueError):
            return None

    @classmethod
    def of_status(cls, status: os.stat_result) -> "Stamp":
        access = status.st_mode, status.st_uid, status.st_gid, status.st_nlink
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino, access)

    def check(self, path: str | Path, name: str) -> None:
        """Of a file that is in use."""
        try:
            now = self.of_status(os.stat(path))  # noqa: PTH116
        except FileNotFoundError:
            raise changed_while_read(name, "was removed") from None
        if not self.holds(now, path):
            raise changed_while_read(name)

    def holds(self, now: "Stamp", path: str | Path) -> bool:
        """Like `==`, but `chmod`, `chown` and a new link are no reason to end a run or to open images again."""
        is_explained = now.changed == self.changed or now.access != self.access
        is_alike = (now.size, now.modified) == (self.size, self.modified) and is_explained
        return is_alike and (now.inode == self.inode or _renumbers_files(path))


def _renumbers_files(path: str | Path) -> bool:
    """A mounted bucket or Windows share may give a file another inode whenever the kernel has forgotten it."""
    mounts = (each for each in psutil.disk_partitions(all=True) if each.fstype.startswith(("fuse", "cifs", "smb")))
    return any(Path(path).resolve().is_relative_to(mount.mountpoint) for mount in mounts)


def are_unchanged(stamps: bytes | memoryview) -> bool:
    """Of JSON that has a stamp for each path, or null where nothing could be read."""
    for path, was in msgspec.json.decode(stamps, type=dict[str, Stamp | None]).items():
        now = Stamp.if_there(path)
        if not (was.holds(now, path) if was and now else was == now):
            return False
    return True


def changed_while_read(name: str, what: str = "changed") -> DataError:
    return DataError(
        f"{name} {what} while it was being read, so rows could be lost or served twice. "
        "Start again once nothing writes to it, or read a copy."
    )
