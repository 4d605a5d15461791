"""`tokenized_path`: a `DatasetDict` and a manifest. The folder appears whole, by renaming."""

import glob
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from tuning_data.errors import DataError
from tuning_data.hashing import file_digest
from tuning_data.report import Report
from tuning_data.store.files import scratch_beside, writing

MANIFEST_NAME = "tuning_data.json"
MANIFEST_VERSION = 1

_FILE_BYTES = 128 << 20
_WRITERS = 4


class Origin(msgspec.Struct):
    """What a dataset was made from. `files` pairs each local file's name with the digest of its content."""

    name: str
    options: dict[str, Any]
    template: str
    handlers: list[str]
    files: list[tuple[str, str]]
    remote: list[str]


class Provenance(msgspec.Struct):
    tokenizer: str
    options: dict[str, Any]
    datasets: list[Origin]
    eval_datasets: list[Origin]


class Manifest(msgspec.Struct):
    version: int
    provenance: Provenance
    chat_template: str | None  # the recipe's own, which the trained model must be saved with
    splits: dict[str, str]  # the evaluation sets' names, and their folders
    report: Report
    contents: dict[str, tuple[int, str]] = {}  # each file's size and digest


class _Versioned(msgspec.Struct):
    version: int


def read_manifest(folder: Path) -> Manifest | None:
    if not (folder / MANIFEST_NAME).is_file():
        return None
    try:
        content = (folder / MANIFEST_NAME).read_bytes()
        version = msgspec.json.decode(content, type=_Versioned).version
        if version != MANIFEST_VERSION:
            raise DataError(
                f"{folder} has format version {version}, and this release reads {MANIFEST_VERSION}. "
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


def save(folder: Path, splits: dict[str, Any], manifest: Manifest) -> None:
    """The caller has made sure that what is there, if anything, is ours."""
    folder = folder.resolve()
    scratch, replaced = scratch_beside(folder), scratch_beside(folder)
    try:
        with writing(folder, "tokenized_path"):
            scratch.mkdir(parents=True)
            (scratch / "dataset_dict.json").write_bytes(msgspec.json.encode({"splits": list(splits)}))
            for name, dataset in splits.items():
                _save_split(dataset, scratch / name)
            files = sorted(file for file in scratch.rglob("*") if file.is_file())
            with ThreadPoolExecutor(_WRITERS) as pool:
                manifest.contents = {
                    file.relative_to(scratch).as_posix(): (file.stat().st_size, content)
                    for file, content in zip(files, pool.map(file_digest, files))
                }
            (scratch / MANIFEST_NAME).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
            if is_vacant(folder):
                scratch.rename(folder)
            else:
                _replace(folder, scratch, replaced)
    finally:
        for leftover in (scratch, replaced):
            shutil.rmtree(leftover, ignore_errors=True)


def _replace(folder: Path, new: Path, old: Path) -> None:
    for other in folder.iterdir():  # what a user put beside our files stays
        is_split = re.fullmatch(r"validation(_.*)?", other.name) and (other / "state.json").exists()
        if not (is_split or (new / other.name).exists()):
            (shutil.copytree if other.is_dir() else shutil.copy2)(other, new / other.name)
    folder.rename(old)
    try:
        new.rename(folder)
    except OSError:
        old.rename(folder)
        raise


def _save_split(dataset: Any, folder: Path) -> None:
    """As `save_to_disk` lays it out. That writes one file at a time, and copies each batch twice on the way."""
    folder.mkdir()
    count = min(max(-(-dataset.data.nbytes // _FILE_BYTES), 1), len(dataset))
    names = [f"data-{number:05}-of-{count:05}.arrow" for number in range(count)]

    def write(number: int) -> None:
        first, stop = (len(dataset) * at // count for at in (number, number + 1))
        with pa.ipc.new_stream(str(folder / names[number]), dataset.data.schema) as writer:
            for batch in dataset.data.slice(first, stop - first).to_reader():
                writer.write_batch(batch)

    with ThreadPoolExecutor(_WRITERS) as pool:
        list(pool.map(write, range(count)))
    formats: dict[str, Any] = {
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
    }
    state = {
        "_data_files": [{"filename": name} for name in names],
        "_fingerprint": dataset._fingerprint,
        "_split": None,
    }
    (folder / "state.json").write_bytes(msgspec.json.encode(state | formats))
    dataset.info.write_to_directory(str(folder))


def remove_leftovers(folder: Path) -> None:
    """Of a save that was killed. Only the holder of the folder's lock may call this."""
    folder = folder.resolve()
    for leftover in folder.parent.glob(f".{glob.escape(folder.name)}.{'[0-9a-f]' * 8}.partial"):
        shutil.rmtree(leftover, ignore_errors=True)


def check_contents(folder: Path, manifest: Manifest, *, thoroughly: bool) -> None:
    for name, (size, digest) in manifest.contents.items():
        file = folder / name
        if ".." in Path(name).parts or Path(name).is_absolute() or "\0" in name or not file.is_file():
            raise damaged(folder, f"{name} is missing")
        if file.stat().st_size != size or (thoroughly and file_digest(file) != digest):
            raise damaged(folder, f"{name} has changed since it was written")


def load(folder: Path, split: str) -> Any:
    from datasets import Dataset

    try:
        return Dataset.load_from_disk(str(folder / split), keep_in_memory=False)
    except Exception as error:  # `datasets` and Arrow raise many kinds
        raise damaged(folder, f"{split} cannot be opened ({error})") from error
