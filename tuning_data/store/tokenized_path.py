"""`tokenized_path`: a `DatasetDict`, its rows' origins and a manifest. The folder appears whole, by renaming."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from tuning_data.errors import DataError
from tuning_data.hashing import file_digest
from tuning_data.report import Report
from tuning_data.store import datasets_folder
from tuning_data.store.disk import scratch_beside, writing
from tuning_data.store.file_index import file_digests, note_digests
from tuning_data.store.folder_use import MANIFEST_NAME, FolderUse, name_when_replaced, remove_unused
from tuning_data.store.origins import SourceFile
from tuning_data.store.rows import Rows
from tuning_data.store.saved_origins import origins_file, write_origins
from tuning_data.store.stamps import Stamp

# Version 2 added the rows' origins. A field that has a default can be added without a new version.
MANIFEST_VERSION = 2
_README = "README.md"


class SavedDataset(msgspec.Struct):
    """What a dataset was made from. `files` pairs each local file's name with the digest of its content."""

    name: str
    options: dict[str, Any]
    template: str
    handlers: list[str]
    files: list[tuple[str, str]]
    remote: list[str]


class Provenance(msgspec.Struct):
    """What a folder was made from. `tokenizer` is a digest."""

    tokenizer: str
    options: dict[str, Any]
    datasets: list[SavedDataset]
    eval_datasets: list[SavedDataset]
    decontaminate: list[SavedDataset] = []


class Manifest(msgspec.Struct):
    """The content of `tuning_data.json`."""

    version: int
    provenance: Provenance
    chat_template: str | None  # the recipe's own, which the trained model must be saved with
    splits: dict[str, str]  # the evaluation sets' names, and their folders
    report: Report
    contents: dict[str, tuple[int, str]] = {}  # each file's size and digest
    source_files: dict[str, list[SourceFile]] = {}  # by split: what the `file` numbers of its origins stand for
    readme: str | None = None  # its digest. It is not among the `contents`, since users may edit it


class _Versioned(msgspec.Struct):
    version: int


def read_manifest(folder: Path) -> Manifest | None:
    if not (folder / MANIFEST_NAME).is_file():
        return None
    try:
        content = (folder / MANIFEST_NAME).read_bytes()
        version = msgspec.json.decode(content, type=_Versioned).version
        if not 1 <= version <= MANIFEST_VERSION:
            raise DataError(
                f"{folder} has format version {version}, and this release reads up to {MANIFEST_VERSION}. "
                "Upgrade tuning-data."
            )
        return msgspec.json.decode(content, type=Manifest)
    except DataError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(folder, f"{MANIFEST_NAME} cannot be read: {error}") from None


def damaged(folder: Path, fault: str) -> "Outdated":
    return Outdated(f"The tokenized_path {folder} is damaged: {fault}. Copy it again, or set `rebuild: true`.")


class Outdated(DataError):
    """A folder of ours that `rebuild: true` may replace."""


def is_vacant(folder: Path) -> bool:
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


def split_folders(names: list[str]) -> dict[str, str]:
    if len(names) == 1:
        return {names[0]: "validation"}
    folders: dict[str, str] = {}
    for name in names:
        folder = "validation_" + re.sub(r"[^\w.-]", "_", name)
        folders[name] = folder + "_" * sum(
            taken.rstrip("_").lower() == folder.rstrip("_").lower() for taken in folders.values()
        )
    return folders


def save(folder: Path, splits: dict[str, Rows], manifest: Manifest, readme: str, cache_dir: Path) -> None:
    """The caller has made sure that what is there, if anything, is ours."""
    folder = folder.resolve()
    scratch = scratch_beside(folder)
    remove_unused(folder, "partial")  # of a save that was killed
    try:
        with writing(folder, "tokenized_path"):
            scratch.mkdir(parents=True)
            (scratch / MANIFEST_NAME).touch()
            _use = FolderUse(folder, scratch)  # a job with another `cache_dir` may be saving here too
            datasets_folder.write_splits(scratch, splits)
            for split, rows in splits.items():
                manifest.source_files[split] = write_origins(origins_file(scratch, split), rows)
            files = sorted(file for file in scratch.rglob("*") if file.is_file() and file.name != MANIFEST_NAME)
            with ThreadPoolExecutor(datasets_folder.WRITERS) as pool:
                manifest.contents = {
                    file.relative_to(scratch).as_posix(): (file.stat().st_size, content)
                    for file, content in zip(files, pool.map(file_digest, files))
                }
            if not _has_users_readme(folder):
                (scratch / _README).write_text(readme, "utf-8")
                manifest.readme = file_digest(scratch / _README)
            (scratch / MANIFEST_NAME).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
            written = {folder / name: (Stamp.of(scratch / name), own) for name, (_, own) in manifest.contents.items()}
            if is_vacant(folder):
                scratch.rename(folder)
            else:
                _replace(folder, scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        remove_unused(folder, "replaced")
    note_digests(written, cache_dir, [folder])


def _has_users_readme(folder: Path) -> bool:
    """One that they wrote or edited, and that a rebuild leaves alone."""
    if not (folder / _README).is_file():
        return False
    with suppress(Outdated):
        if manifest := read_manifest(folder):
            return manifest.readme != file_digest(folder / _README)
    return True


def _replace(folder: Path, new: Path) -> None:
    for other in folder.iterdir():  # what a user put beside our files stays
        is_split = re.fullmatch(r"validation(_.*)?", other.name) and datasets_folder.is_split(other)
        if not (is_split or (new / other.name).exists()):
            (shutil.copytree if other.is_dir() else shutil.copy2)(other, new / other.name)
    old = folder.rename(name_when_replaced(folder))
    try:
        new.rename(folder)
    except OSError:
        old.rename(folder)
        raise


def check_contents(folder: Path, manifest: Manifest, cache_dir: Path, *, thoroughly: bool) -> None:
    try:
        _check_contents(folder, manifest, cache_dir, thoroughly)
    except (DataError, OSError):
        if getattr(read_manifest(folder), "contents", None) == manifest.contents:
            raise
        raise DataError(f"Another job rebuilt the tokenized_path {folder} as it was opened. Start again.") from None


def _check_contents(folder: Path, manifest: Manifest, cache_dir: Path, thoroughly: bool) -> None:
    for name, (size, _) in manifest.contents.items():
        file = folder / name
        if ".." in Path(name).parts or Path(name).is_absolute() or "\0" in name or not file.is_file():
            raise damaged(folder, f"{name} is missing")
        if file.stat().st_size != size:
            raise damaged(folder, f"{name} has changed since it was written")
    files = [folder.resolve() / name for name in manifest.contents if thoroughly]
    digests = file_digests(files, cache_dir, [folder.resolve()])
    for (name, (_, written)), content in zip(manifest.contents.items(), digests):
        if content != written:
            raise damaged(folder, f"{name} has changed since it was written")
