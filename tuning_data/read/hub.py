"""Hub datasets. `datasets` finds a split's files; our readers read them, because its JSON loader changes values."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from tuning_data.config import DatasetConfig
from tuning_data.errors import ConfigError, DataError, TuningDataError, suggest
from tuning_data.hashing import digest
from tuning_data.read.files import FILE_TYPES, File
from tuning_data.read.retries import retried
from tuning_data.store.cache import default_cache_dir
from tuning_data.store.disk import write_whole

_PLAIN_BUILDERS = ("json", "csv", "text", "parquet", "arrow")
_CHUNK_BYTES = 256 << 10


class _HubFile(msgspec.Struct):
    url: str
    repository: str
    path: str
    commit: str


def open_hub_dataset(repository: str, config: DatasetConfig, *, download: bool) -> list[Any]:
    """The files of the split, or the dataset itself where it is not made of plain files."""
    try:
        return _open(repository, config, download)
    except TuningDataError:
        raise
    except Exception as error:  # the Hub's client and `datasets` raise many kinds
        if _is_offline():
            raise DataError(
                f"Dataset {config.name!r}: {repository} is no local path, and HF_HUB_OFFLINE is set, but this split "
                "has not been downloaded. Run `tuning-data prepare` once on a machine that can reach the Hub, with "
                "the same HF_HOME and without `streaming`."
            ) from error
        raise DataError(
            f"Dataset {config.name!r}: {repository} is no local path, and cannot be opened on the Hub: "
            f"{str(error).rstrip('. ')}. Check `path`, `subset`, `revision`, `token` and the connection."
        ) from error


def _open(repository: str, config: DatasetConfig, download: bool) -> list[Any]:
    import datasets
    from huggingface_hub import HfFileSystem

    split = config.split or "train"
    choice = {
        "name": config.subset,
        "revision": config.revision,
        "data_dir": config.data_dir,
        "data_files": {split: config.data_files} if config.data_files else None,
        "token": config.token,
    }
    listing = _listing_file(repository, split, choice)
    if _is_offline() and listing.is_file():
        return _copies(msgspec.json.decode(listing.read_bytes(), type=list[_HubFile]), config)
    builder = datasets.load_dataset_builder(repository, **choice)
    splits = builder.config.data_files or {}
    is_plain = builder.name in _PLAIN_BUILDERS and not getattr(builder.config, "field", None)
    if is_plain and splits and split.isidentifier() and split not in splits:
        raise DataError(f"{repository} has no split {split!r}. Set `split`. {suggest(split, map(str, splits))}")
    files = [File(url, {"token": config.token}) for url in splits.get(split, [])]
    if not (is_plain and files and all(file.suffix in FILE_TYPES for file in files)):
        return [datasets.load_dataset(repository, split=split, streaming=not download, **choice)]
    if not download:
        return files
    hub = HfFileSystem(token=config.token)
    places: list[Any] = [hub.resolve_path(file.url) for file in files]
    listed = [_HubFile(file.name, at.repo_id, at.path_in_repo, at.revision) for file, at in zip(files, places)]
    copies = _copies(listed, config)
    with suppress(OSError):  # only a later start without the Hub misses it, and says so
        write_whole(listing, msgspec.json.encode(listed))
    return copies


def _copies(files: list[_HubFile], config: DatasetConfig) -> list[File]:
    """In the Hub's own cache."""
    from huggingface_hub import constants, hf_hub_download

    download = partial(hf_hub_download, repo_type="dataset", token=config.token)
    # Its download keeps whole chunks only, and would never get further if connections dropped within 10 MB.
    usual, constants.DOWNLOAD_CHUNK_SIZE = constants.DOWNLOAD_CHUNK_SIZE, _CHUNK_BYTES
    try:
        requests = (partial(download, file.repository, file.path, revision=file.commit) for file in files)
        return [File(retried(request, file.url), shown_as=file.url) for request, file in zip(requests, files)]
    finally:
        constants.DOWNLOAD_CHUNK_SIZE = usual


def _listing_file(repository: str, split: str, choice: dict[str, Any]) -> Path:
    """Says which files a split had when it was last downloaded. The Hub's cache cannot tell if it has them all."""
    key = digest(repository, split, {name: value for name, value in choice.items() if name != "token"})
    return default_cache_dir() / "hub" / f"{key}.json"


def _is_offline() -> bool:
    import datasets
    from huggingface_hub import is_offline_mode

    return is_offline_mode() or datasets.config.HF_HUB_OFFLINE


def download_from_modelscope(repository: str, config: DatasetConfig) -> str:
    """The folder that holds the dataset's files."""
    try:
        from modelscope.hub.snapshot_download import dataset_snapshot_download
    except ImportError:
        raise ConfigError(
            "`hub: modelscope` needs ModelScope. Install this package with the extra `modelscope`."
        ) from None
    try:
        return dataset_snapshot_download(dataset_id=repository, revision=config.revision, token=config.token)
    except Exception as error:  # its client raises many kinds
        raise DataError(
            f"Cannot fetch {repository} from ModelScope: {error}. Check `path`, `revision` and `token`."
        ) from error
