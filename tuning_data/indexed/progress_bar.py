"""The bar that shows how much has been tokenized. Whatever turns off the bars of `datasets` turns it off too."""

import os
import sys

from tqdm.auto import tqdm

from tuning_data.ranks import is_main_process


def progress_bar() -> tqdm:
    is_shown = is_main_process() and not _are_bars_disabled()
    return tqdm(desc="Tokenizing", disable=not is_shown, unit="B", unit_scale=True, delay=0.5, leave=False)


def _are_bars_disabled() -> bool:
    """Importing `datasets` only to ask would take longer than preparing a small file."""
    if datasets := sys.modules.get("datasets"):
        return datasets.are_progress_bars_disabled()
    return os.environ.get("HF_DATASETS_DISABLE_PROGRESS_BARS", "").upper() in ("1", "ON", "YES", "TRUE")
