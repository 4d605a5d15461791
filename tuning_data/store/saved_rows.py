"""Serving a split of a `tokenized_path`, also after another job has rebuilt the folder."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from tuning_data.errors import DataError
from tuning_data.store import datasets_folder
from tuning_data.store.arrow_rows import ArrowRows
from tuning_data.store.folder_use import FolderUse, copies_beside
from tuning_data.store.saved_origins import SavedOrigins, origins_file
from tuning_data.store.tokenized_path import Manifest, damaged, read_manifest


class SavedRows(ArrowRows):
    """The rows that `manifest` describes, and never any others. A pickle finds them again, wherever they now lie."""

    def __init__(self, folder: Path, manifest: Manifest, split: str) -> None:
        self._folder, self._manifest, self._split = folder.resolve(), manifest, split
        self.phase_sizes = [phase.train_rows or 0 for phase in manifest.report.phases if split == "train"]
        for is_current in (True, False):  # in this order, since a rebuild moves it from the one to the others
            for place in [self._folder] if is_current else copies_beside(self._folder, "replaced"):
                if self._open(place):
                    return
        raise DataError(f"The tokenized_path {folder} was removed or replaced while it was in use. Start again.")

    def __reduce__(self) -> tuple[Any, ...]:
        return SavedRows, (self._folder, self._manifest, self._split)

    def _open(self, place: Path) -> bool:
        if not self._lies_at(place):
            return False
        files = self._manifest.source_files.get(self._split)
        try:
            self._use = FolderUse(self._folder, place)
            origins = SavedOrigins(origins_file(place, self._split) if files else None, files or [])
            super().__init__(datasets_folder.arrow_files(place / self._split), origins)
        except (OSError, ValueError, LookupError, TypeError) as error:
            if self._lies_at(place):
                raise damaged(place, f"{self._split} cannot be opened ({error})") from error
            return False
        return self._lies_at(place)  # it may have moved meanwhile

    def _lies_at(self, place: Path) -> bool:
        with suppress(DataError):
            return getattr(read_manifest(place), "contents", None) == self._manifest.contents
        return False
