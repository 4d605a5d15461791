"""Noise masks for a batch at once. A row's mask is a function of its key alone, whatever rows are beside it."""

from functools import partial

import numpy as np

from tuning_data.plan.denoisers import Objective
from tuning_data.plan.seeds import scramble
from tuning_data.store.ragged import offsets_of, ranges

_STEP = np.uint64(0x9E3779B97F4A7C15)


def subkeys(keys: np.ndarray, purpose: int) -> np.ndarray:
    return scramble(keys + np.uint64(purpose + 1))


def random_bits(keys: np.ndarray, count: int) -> np.ndarray:
    """`count` draws for each key: SplitMix64, whose n-th draw needs none before it."""
    return scramble(keys[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _STEP)


def uniform(keys: np.ndarray, count: int = 1) -> np.ndarray:
    return (random_bits(keys, count) >> np.uint64(11)) / 2**53


def masked_share(objective: Objective, keys: np.ndarray) -> np.ndarray:
    low, high = objective.rate_range
    if objective.denoiser.pivot == "normal":  # cut at two deviations
        first, second = uniform(keys, 2).T
        deviations = np.sqrt(-2 * np.log1p(-first)) * np.cos(2 * np.pi * second)
        return np.clip(objective.denoiser.rate + deviations * (high - low) / 4, low, high)
    return low + (high - low) * uniform(keys)[:, 0]


def span_runs(
    objective: Objective, keys: np.ndarray, lengths: np.ndarray, masked: np.ndarray, spans: np.ndarray
) -> np.ndarray:
    """Each row's run lengths, end to end: kept, masked, kept ... masked, kept. The first and last may be empty."""
    if objective.denoiser.kind == "s":
        return np.stack([lengths - masked, masked, np.zeros_like(masked)], axis=1).ravel()
    draw = _partition if objective.denoiser.spans == "partition" else partial(_drawn_lengths, objective)
    gaps = _partition(subkeys(keys, 0), lengths - masked + 2, spans + 1)
    firsts = offsets_of(spans + 1)
    gaps[firsts[:-1]] -= 1
    gaps[firsts[1:] - 1] -= 1
    runs = np.empty(len(gaps) + spans.sum(), np.int64)
    is_masked = ranges(np.zeros_like(spans), 2 * spans + 1) % 2 == 1
    runs[is_masked], runs[~is_masked] = draw(subkeys(keys, 1), masked, spans), gaps
    return runs


def _partition(keys: np.ndarray, totals: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Cut each total into non-empty parts, all ways being equally likely."""
    columns = np.arange(totals.max())
    tickets = random_bits(keys, len(columns)) | np.uint64(1)
    tickets[columns >= totals[:, None]] = np.iinfo(np.uint64).max
    tickets[np.arange(len(totals)), totals - 1] = 0  # the last part ends at the total
    is_end = tickets <= np.sort(tickets, axis=1)[np.arange(len(totals)), parts - 1, None]
    return np.diff(np.flatnonzero(is_end[columns < totals[:, None]]), prepend=-1)


def _drawn_lengths(objective: Objective, keys: np.ndarray, totals: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Lengths from the objective's distribution, then nudged within their bounds until they add up to each total."""
    is_used = np.arange(parts.max()) < parts[:, None]
    chosen = np.searchsorted(objective.cumulative_chances[:-1], uniform(keys, is_used.shape[1]), "right")
    lengths = objective.span_lengths[chosen] * is_used
    missing = (totals - lengths.sum(axis=1))[:, None]
    shortest = np.minimum(objective.min_span, totals // parts)[:, None]
    longest = np.maximum(np.minimum(objective.max_span, totals), -(-totals // parts))[:, None]
    room = np.cumsum(np.where(missing > 0, longest - lengths, lengths - shortest) * is_used, axis=1)
    nudges = np.diff(room * np.abs(missing) // np.maximum(room[:, -1:], 1), axis=1, prepend=0)
    return (lengths + np.sign(missing) * nudges)[is_used]
