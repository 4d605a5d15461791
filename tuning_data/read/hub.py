"""Hub datasets. `datasets` finds a split's files; our readers read them, because its JSON loader changes values."""

from typing import Any

from tuning_data.config import DatasetConfig
from tuning_data.errors import ConfigError, DataError, TuningDataError, suggest
from tuning_data.read.files import FILE_TYPES, File

_PLAIN_BUILDERS = ("json", "csv", "text", "parquet", "arrow")


def open_hub_dataset(repository: str, config: DatasetConfig, *, download: bool) -> list[Any]:
    """The files of the split, or the dataset itself where it is not made of plain files."""
    try:
        return _open(repository, config, download)
    except TuningDataError:
        raise
    except Exception as error:  # the Hub's client and `datasets` raise many kinds
        raise DataError(
            f"Dataset {config.name!r}: {repository} is no local path, and cannot be opened on the Hub: "
            f"{str(error).rstrip('. ')}. Check `path`, `subset`, `revision` and `token`."
        ) from error


def _open(repository: str, config: DatasetConfig, download: bool) -> list[Any]:
    import datasets
    from huggingface_hub import HfFileSystem, hf_hub_download

    split = config.split or "train"
    choice = {
        "name": config.subset,
        "revision": config.revision,
        "data_dir": config.data_dir,
        "data_files": {split: config.data_files} if config.data_files else None,
        "token": config.token,
    }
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
    options: dict[str, Any] = {"repo_type": "dataset", "token": config.token}
    copies = [hf_hub_download(at.repo_id, at.path_in_repo, revision=at.revision, **options) for at in places]
    return [File(copy, shown_as=file.name) for copy, file in zip(copies, files)]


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
