"""Rows that hold token ids already."""

from itertools import pairwise
from typing import Any

import numpy as np

from tuning_data.encode.tokenizer.texts import Tokens
from tuning_data.errors import BadRow, show
from tuning_data.read.shards import Record
from tuning_data.store.block import IGNORE
from tuning_data.store.ragged import offsets_of


def token_ids(values: Any, name: str, vocabulary_size: int) -> np.ndarray:
    ids = _integers(values, name)
    if len(outside := ids[(ids < 0) | (ids >= vocabulary_size)]):
        raise BadRow(
            f"`{name}` holds {outside[0]}, but the tokenizer's ids end at {vocabulary_size - 1}. "
            "Use the tokenizer that made this data."
        )
    return ids


def documents(record: Record, vocabulary_size: int) -> list[Tokens]:
    """A row's documents without its padding: one, or several if it was packed."""
    ids = token_ids(record["input_ids"], "input_ids", vocabulary_size)
    columns = {name: _integers(values, name) for name, values in record.items() if name != "input_ids"}
    lengths = columns.pop("seq_lengths", np.array([len(ids)]))
    for name, column in columns.items():
        if len(column) != len(ids):
            raise BadRow(f"`{name}` has {len(column)} values and `input_ids` has {len(ids)}. They must match.")
    if lengths.sum() != len(ids) or (lengths < 0).any():
        raise BadRow(
            f"`seq_lengths` must add up to the {len(ids)} values of `input_ids`, but is {show(lengths.tolist())}."
        )

    masks = [columns[name] != 0 for name in ("completion_mask", "assistant_masks") if name in columns]
    trained = columns["labels"] != IGNORE if "labels" in columns else np.all([np.ones(len(ids), bool), *masks], axis=0)
    attended = columns.get("attention_mask", np.ones(len(ids), np.int64))  # above 1, it numbers a pack's documents
    if "labels" in columns and len(odd := np.flatnonzero(trained & (attended != 0) & (columns["labels"] != ids))):
        raise BadRow(
            f"`labels` differs from `input_ids` at position {odd[0]}. "
            f"Labels must be unshifted: each is its token's id, or {IGNORE}."
        )
    edges = np.union1d(offsets_of(lengths), np.flatnonzero(np.diff(attended)) + 1)
    if "position_ids" in columns:
        edges = np.union1d(edges, np.flatnonzero(columns["position_ids"] == 0))
    found = []
    for start, stop in pairwise(edges.tolist()):
        own = trained[start:stop]
        if attended[start] and (len(own) == len(ids) or own.any()):  # a pack's padding may be attended
            spans = np.flatnonzero(np.diff(own, prepend=False, append=False))
            found.append(Tokens(ids[start:stop].tolist(), spans.tolist()))
    return found


def _integers(values: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except (ValueError, OverflowError):
        array = np.array(None)
    if array.ndim != 1 or (len(array) and array.dtype.kind not in "iub"):
        raise BadRow(f"`{name}` must be a list of whole numbers, not {show(values)}.")
    return array.astype(np.int64)
