"""How a batch's contents travel with it from the collator, and part from it just before the trainer gets it."""

import uuid
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from accelerate.data_loader import DataLoaderShard
from accelerate.utils import send_to_device

from tuning_data.adapters.tracking.contents import Contents, Layout, contents_of
from tuning_data.collators._rows import Row
from tuning_data.store.origin_column import ORIGINS

_INBOXES: WeakValueDictionary[str, deque[Contents]] = WeakValueDictionary()  # a parcel from a worker has only a name


def follow_batches(loader: Any, layout: Layout, most: int) -> deque[Contents] | None:
    """The contents of the `most` batches that the loader gave out last. None unless it would open our parcels."""
    if not isinstance(loader, DataLoaderShard) or loader.device is None:
        return None
    name, inner = uuid.uuid4().hex, loader.base_dataloader
    inbox = _INBOXES[name] = deque(maxlen=most)
    collator = inner.collate_fn.collator if isinstance(inner.collate_fn, _Packer) else inner.collate_fn
    inner.collate_fn = _Packer(collator, layout, name)
    return inbox


@dataclass
class _Packer:
    collator: Callable[[Sequence[Row]], Any]
    layout: Layout
    inbox: str

    def __call__(self, rows: Sequence[Row]) -> "_Parcel":
        batch = self.collator([{name: cell for name, cell in row.items() if name != ORIGINS.name} for row in rows])
        return _Parcel(batch=batch, contents=contents_of(rows, batch, self.layout), inbox=self.inbox)


class _Parcel(dict[str, Any]):
    """A dict, so that torch pins the batch within. Accelerate moves whatever has a method `to` by calling that."""

    def to(self, device: Any, non_blocking: bool = False) -> Any:
        if (inbox := _INBOXES.get(self["inbox"])) is not None:
            inbox.append(self["contents"])
        return send_to_device(self["batch"], device, non_blocking=non_blocking)
