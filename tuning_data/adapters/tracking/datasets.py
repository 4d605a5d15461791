"""Getting each training row to the collator with its origins."""

from typing import Any

import numpy as np
import pyarrow as pa

from tuning_data.adapters.serving import Serving
from tuning_data.adapters.settings import Settings
from tuning_data.store.origin_column import ORIGINS, origin_cells, with_origins
from tuning_data.store.rows import Rows
from tuning_data.store.text_cache import CachedText

_ROWS_AT_ONCE = 1 << 16


def tracked_dataset(serving: Serving, rows: Rows) -> Any:
    if not isinstance(rows, CachedText):
        return serving.for_training(with_origins(rows))
    # The dataset must go on naming its file, or what the trainer maps would not be cached.
    parts = np.split(np.arange(len(rows.lengths)), range(_ROWS_AT_ONCE, len(rows.lengths), _ROWS_AT_ONCE))
    column = pa.concat_arrays([pa.array(origin_cells(rows, part), ORIGINS.type) for part in parts])
    return serving.for_training(rows).add_column(ORIGINS.name, column)


def set_for_tracking(settings: Settings) -> None:
    args = settings.args
    settings.set(args, "remove_unused_columns", False, "`track` needs each row's origins")
    settings.set(args.accelerator_config, "dispatch_batches", False, "`track` follows each rank's own batches")
