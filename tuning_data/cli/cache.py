"""`tuning-data cache`: what the shard cache holds, and pruning it."""

import os
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from tuning_data.errors import printable

cache_app = typer.Typer(help="List or prune the shard cache.", rich_markup_mode=None)

CacheDir = Annotated[Path | None, typer.Option(help="By default, the one under the Hugging Face cache.")]

_ABANDONED_SECONDS = 3600


@cache_app.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, cache_dir: CacheDir = None) -> None:
    context.obj = cache_dir
    if context.invoked_subcommand is None:
        list_cache(context, cache_dir)


@cache_app.command("list")
def list_cache(context: typer.Context, cache_dir: CacheDir = None) -> None:
    """Show each set of shards: its size, its last use, and the dataset that first made it."""
    from rich.filesize import decimal

    from tuning_data.store.cache import DATASET_NOTE

    root, total = _root(cache_dir or context.obj), 0
    for folder in sorted(root.glob("shards/*/")):
        if shards := [file.stat() for file in folder.glob("*.shard")]:
            size, used = sum(shard.st_size for shard in shards), datetime.fromtimestamp(max(map(_last_use, shards)))
            name = (folder / DATASET_NOTE).read_text("utf-8", "replace") if (folder / DATASET_NOTE).exists() else ""
            print(
                printable(
                    f"{folder.name[:12]}  {len(shards):>6} shards  {decimal(size):>9}  {used:%Y-%m-%d %H:%M}  {name}"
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

    root, now, sizes = _root(cache_dir or context.obj), time.time(), []
    unused = 0 if everything else older_than * 86400
    ages = {
        "shards/*/*.shard": unused,
        "rejected/*.jsonl": unused,
        "shards/*/.*.partial": min(unused, _ABANDONED_SECONDS),
    }
    for pattern, age in ages.items():
        for file in root.glob(pattern):
            with suppress(FileNotFoundError):
                if now - _last_use(status := file.stat()) >= age:
                    file.unlink()
                    sizes.append(status.st_size)
    for folder in root.glob("shards/*/"):
        if [file.name for file in folder.iterdir()] == [DATASET_NOTE]:
            (folder / DATASET_NOTE).unlink()
            folder.rmdir()
    print(printable(f"Removed {len(sizes):,} files, {decimal(sum(sizes))}, from {root}"))


def _root(cache_dir: Path | None) -> Path:
    from tuning_data.store.cache import default_cache_dir

    return cache_dir.expanduser() if cache_dir else default_cache_dir()


def _last_use(status: os.stat_result) -> float:
    return max(status.st_atime, status.st_mtime)
