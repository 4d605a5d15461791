"""`tuning-data cache`: what the cache holds, and pruning it."""

import os
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from tuning_data.errors import printable

cache_app = typer.Typer(help="List or prune the cache.", rich_markup_mode=None)

CacheDir = Annotated[Path | None, typer.Option(help="The cache folder. The default is $HF_HOME/tuning_data.")]

_ABANDONED_SECONDS = 3600
_UNFINISHED = ".*.partial", "tmp*"  # ours, and those of `datasets`


@cache_app.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, cache_dir: CacheDir = None) -> None:
    context.obj = cache_dir
    if context.invoked_subcommand is None:
        list_cache(context, cache_dir)


@cache_app.command("list")
def list_cache(context: typer.Context, cache_dir: CacheDir = None) -> None:
    """Show each set of shards or of text files: its size, its last use, and the dataset that first made it."""
    from rich.filesize import decimal

    from tuning_data.store.cache import DATASET_NOTE

    root, total = _root(cache_dir or context.obj), 0
    for folder, pattern, unit in _sets(root):
        if files := [file.stat() for file in folder.glob(pattern)]:
            size, used = sum(file.st_size for file in files), datetime.fromtimestamp(max(map(_last_use, files)))
            name = (folder / DATASET_NOTE).read_text("utf-8", "replace") if (folder / DATASET_NOTE).exists() else ""
            print(
                printable(
                    f"{folder.name[:12]}  {len(files):>6} {unit:6}  {decimal(size):>9}  {used:%Y-%m-%d %H:%M}  {name}"
                )
            )
            total += size
    print(printable(f"{decimal(total)} in {root}"))


@cache_app.command()
def prune(
    context: typer.Context,
    cache_dir: CacheDir = None,
    older_than: Annotated[float, typer.Option(min=0, help="Remove shards unused for this many days.")] = 30,
    everything: Annotated[bool, typer.Option("--all", help="Remove every shard, even those of running jobs.")] = False,
) -> None:
    """Remove shards that have not been used for a while, and what killed runs left behind."""
    from rich.filesize import decimal

    from tuning_data.store.cache import DATASET_NOTE
    from tuning_data.store.file_index import INDEX_FOLDER

    root, now, sizes = _root(cache_dir or context.obj), time.time(), []
    unused = 0 if everything else older_than * 86400
    ages = [(root / "rejected", "*.jsonl", unused), (root / INDEX_FOLDER, "*.index", unused)]
    for folder, pattern, _ in _sets(root):
        ages += [(folder, pattern, unused), *((folder, each, min(unused, _ABANDONED_SECONDS)) for each in _UNFINISHED)]
    for folder, pattern, age in ages:
        for file in folder.glob(pattern):
            with suppress(FileNotFoundError):
                if now - _last_use(status := file.stat()) >= age:
                    file.unlink()
                    sizes.append(status.st_size)
    for folder, _, _ in _sets(root):
        if [file.name for file in folder.iterdir()] == [DATASET_NOTE]:
            (folder / DATASET_NOTE).unlink()
            folder.rmdir()
    print(printable(f"Removed {len(sizes):,} files, {decimal(sum(sizes))}, from {root}"))


def _sets(root: Path) -> list[tuple[Path, str, str]]:
    """Each folder of results, the pattern of its files, and what they are called."""
    from tuning_data.store.cache import SHARDS_FOLDER
    from tuning_data.store.text_cache import TEXT_FOLDER

    kinds = (SHARDS_FOLDER, "*.shard", "shards"), (TEXT_FOLDER, "*.arrow", "files")
    return [(folder, pattern, unit) for name, pattern, unit in kinds for folder in sorted(root.glob(f"{name}/*/"))]


def _root(cache_dir: Path | None) -> Path:
    from tuning_data.store.cache import default_cache_dir

    return cache_dir.expanduser() if cache_dir else default_cache_dir()


def _last_use(status: os.stat_result) -> float:
    return max(status.st_atime, status.st_mtime)
