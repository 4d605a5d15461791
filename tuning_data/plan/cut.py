"""Cutting makes sequences fit: conversations are cut, and documents are split into windows."""

from dataclasses import replace

import numpy as np

from tuning_data.plan.pieces import BOS, Plan
from tuning_data.store.ragged import Ragged, offsets_of, ranges, sums


def cut_lengths(lengths: np.ndarray, spans: Ragged, max_length: int) -> np.ndarray:
    """How much of each sequence to keep: through the last whole reply that fits, else all that fits."""
    kept = np.minimum(lengths, max_length)
    too_long = np.flatnonzero(lengths > max_length)
    own = spans.take(too_long)
    # A span that ends at the first token teaches nothing, as no token precedes it.
    whole = (own.values[:, 1] <= max_length) & (own.values[:, 1] > np.maximum(own.values[:, 0], 1))
    last_whole = np.zeros(len(too_long), kept.dtype)
    np.maximum.at(last_whole, own.owners[whole], own.values[whole, 1])
    kept[too_long] = np.where(last_whole > 0, last_whole, max_length)
    return kept


def trains_within(spans: Ragged, stops: np.ndarray, first: int) -> np.ndarray:
    """Whether each sequence has a trained token from position `first` up to its stop."""
    starts = np.maximum(spans.values[:, 0], first)
    return sums(starts < np.minimum(spans.values[:, 1], stops[spans.owners]), spans.offsets) > 0


def split_each(
    sequences: np.ndarray, lengths: np.ndarray, size: int, overlap: int = 0, has_bos: np.ndarray | None = None
) -> Plan:
    """Windows of at most `size` tokens over each sequence.

    With `has_bos`, a window that does not start with its document's own BOS is led by one.
    """
    room = size - (has_bos is not None)
    first_room = room + (0 if has_bos is None else has_bos)
    if has_bos is None and (lengths <= size).all():
        return Plan.of_prefixes(sequences, lengths)
    counts = 1 + -(-np.maximum(lengths - first_room, 0) // (room - overlap))
    owners = np.repeat(np.arange(len(lengths)), counts)
    numbers = ranges(np.zeros(len(counts), np.int64), counts)
    ends = np.broadcast_to(first_room, lengths.shape)[owners] + numbers * (room - overlap)
    starts = np.where(numbers > 0, ends - room, 0)
    train_from = np.where(numbers > 0, starts + overlap, 0)
    columns = sequences[owners], starts, np.minimum(ends, lengths[owners]), train_from
    return _plan(columns, np.arange(len(owners) + 1), None if has_bos is None else (starts > 0) | ~has_bos[owners])


def join(
    sequences: np.ndarray,
    lengths: np.ndarray,
    sizes: int | np.ndarray,
    overlap: int = 0,
    has_bos: np.ndarray | None = None,
) -> Plan:
    """Windows over all the sequences end to end. `sizes` is one size, or enough sizes for the windows in turn."""
    edges = offsets_of(lengths)
    total = int(edges[-1])
    if has_bos is not None:
        starts, stops, leads = _windows_with_bos(total, int(sizes), overlap, set(edges[:-1][has_bos].tolist()))
    elif isinstance(sizes, np.ndarray):
        starts = offsets_of(sizes)
        starts, stops, leads = starts[starts < total], starts[1:][starts[:-1] < total], None
    else:
        starts = np.arange(0, max(total - overlap, min(total, 1)), sizes - overlap)
        stops, leads = starts + sizes, None
    stops = np.minimum(stops, total)
    firsts = np.searchsorted(edges, starts, "right") - 1
    counts = np.searchsorted(edges, stops, "left") - firsts
    documents = ranges(firsts, counts)
    fresh = np.where(starts > 0, starts + overlap, 0)
    within = (np.clip(np.repeat(at, counts) - edges[documents], 0, lengths[documents]) for at in (starts, stops, fresh))
    return _plan((sequences[documents], *within), offsets_of(counts), leads)


def without_lone_ends(windows: Plan) -> Plan:
    """For windows in their documents' order. One that holds only the EOS takes a token from the window before it."""
    is_lone = (windows.piece_lengths[1:] == 1) & (windows.starts[1:] > 0)
    starts, stops = windows.starts.copy(), windows.stops.copy()
    starts[1:] -= is_lone
    stops[:-1] -= is_lone
    return replace(windows, starts=starts, stops=stops, train_from=starts)


def _windows_with_bos(
    total: int, size: int, overlap: int, own_bos: set[int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    starts, stops = [], []
    start = stop = 0
    while stop < total:
        stop = start + size - (start not in own_bos)
        starts.append(start)
        stops.append(stop)
        start = stop - overlap
    return np.array(starts, np.int64), np.array(stops, np.int64), np.subtract(stops, starts) < size


def _plan(columns: tuple[np.ndarray, ...], offsets: np.ndarray, leads: np.ndarray | None) -> Plan:
    if leads is not None:
        at = offsets[:-1][leads]
        columns = tuple(np.insert(column, at, value) for column, value in zip(columns, (BOS, 0, 1, 1)))
        offsets = offsets + offsets_of(leads)
    sequences, starts, stops, train_from = (column.astype(np.int32) for column in columns)
    return Plan(sequences, starts, stops, train_from, offsets)
