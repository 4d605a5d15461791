"""The text that dpo, kto and prompt serve, as an Arrow file in the cache.

Their trainers tokenize with `Dataset.map`. Given a file and a stable fingerprint, `datasets` keeps each `map`'s result
beside the file, so other ranks and later starts find the tokens there, and the reference model's scores too.
"""

from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from filelock import FileLock

from tuning_data.hashing import file_digest
from tuning_data.store.arrow_rows import ArrowRows, write_rows
from tuning_data.store.cache import note_use
from tuning_data.store.disk import scratch_beside, writing
from tuning_data.store.rows import Rows

TEXT_FOLDER = "text"


class CachedText(ArrowRows):
    """Rows in one file, whose name is the digest of its content."""

    def __init__(self, file: Path, source: Rows) -> None:
        super().__init__([file], source.origins)
        self._source, self.phase_sizes = source, source.phase_sizes

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedText, (self.files[0], self._source)

    @property
    def fingerprint(self) -> str:
        return self.files[0].stem


def cached_text(cache_dir: Path, key: str, rows: Rows, name: str) -> CachedText:
    """`key` stands for the rows' content. They are written only if the cache lacks them, or holds them damaged."""
    folder = cache_dir / TEXT_FOLDER / key
    with writing(folder, "cache_dir"):
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()  # even if the rows are there, the trainer must be able to write beside them
        if not (file := _whole_file(folder)):
            with FileLock(cache_dir / "locks" / f"{key}.lock"):
                file = _whole_file(folder) or _write(folder, rows)
    for each in folder.glob("*.arrow"):  # the results of `map` are in use as long as the rows are
        note_use(each, name)
    return CachedText(file, rows)


def _whole_file(folder: Path) -> Path | None:
    return next((file for file in folder.glob(f"{'[0-9a-f]' * 32}.arrow") if file_digest(file) == file.stem), None)


def _write(folder: Path, rows: Rows) -> Path:
    scratch = scratch_beside(folder / "rows")
    try:
        write_rows(scratch, rows, np.arange(len(rows.lengths)), rows.schema)
        return scratch.replace(folder / f"{file_digest(scratch)}.arrow")
    finally:
        scratch.unlink(missing_ok=True)
