"""Packing for `share_prefixes`: rows that start alike go together, and a pack's size is its distinct tokens.

Sorting the rows by their tokens makes a tree of them all, as `prefix_tree.py` does for one batch. Packing works from
its leaves to its root. At each fork, the packs of the rows below it are packed again, and pay for what lies above it
once. So a conversation's rows come together first, and then the conversations that have one system prompt.

A pack's size here is never less than its tree's, which may find a few more tokens to share.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, groupby, pairwise, starmap
from typing import NamedTuple

import numpy as np

from tuning_data.plan.pack import best_fit
from tuning_data.plan.pieces import Plan
from tuning_data.plan.prefix_tree import common_length
from tuning_data.store.ragged import Ragged, offsets_of
from tuning_data.store.token_store import TokenStore

# Rows are not brought together to share fewer tokens than this, or a pack would hold only questions of one wording.
_WORTH_GROUPING = 8
_SORT_KEY_TOKENS = 1 << 24  # in memory at once
_ROWS_AT_ONCE = 1024
_SAMPLE_RUNS, _SAMPLE_RUN_SEQUENCES = 16, 32


class _Pack(NamedTuple):
    rows: list[int]
    size: int


class _Fork(NamedTuple):
    """Rows whose first `depth` tokens are shared, in the packs that they have formed so far."""

    depth: int
    packs: list[_Pack]


def shared_packs(plan: Plan, store: TokenStore, capacity: int, *, mixes_rows: bool) -> Plan:
    """`plan` has one piece in each row. Without `mixes_rows`, a pack holds only what came from one row of a dataset."""
    # The copies of a repeated row would share the most, and then all be learnt in one step.
    groups = _copy_numbers(plan)
    if not mixes_rows:
        groups += np.unique(store.source_rows(plan.sequences), return_inverse=True)[1] * (groups.max() + 1)
    order = _sorted_by_tokens(plan, store, groups)
    lengths, untrained = plan.piece_lengths, _untrained_lengths(plan, store)[order]
    alike = np.fromiter(starmap(common_length, pairwise(_ids_of(plan, store, order))), np.int64)
    shared = np.minimum(alike, untrained[1:])
    # Groups part at the root: below what all rows share or, to keep them apart, above any token.
    root = _Fork(int(shared.min(initial=untrained[0])) if mixes_rows else -1, [])
    shared[np.diff(groups[order]) != 0] = root.depth
    _pack_forks(root, order, lengths, shared, capacity, _WORTH_GROUPING if mixes_rows else 0)
    packs = _packed(root, capacity) if mixes_rows else root.packs
    packs.sort(key=lambda pack: _leader(pack, lengths))
    grouped = plan.grouped(Ragged.of([sorted(pack.rows) for pack in packs]))
    return replace(grouped, distinct_lengths=np.array([pack.size for pack in packs]))


def share_saved(plan: Plan, store: TokenStore, capacity: int) -> float:
    """What share of the tokens of unpacked rows need not be computed. Of many rows, a sample is judged."""
    runs = plan.sequences[plan.offsets[:-1]] // _SAMPLE_RUN_SEQUENCES  # runs keep most conversations whole
    stride = -(-len(plan) // (_SAMPLE_RUNS * _SAMPLE_RUN_SEQUENCES))
    sample = plan.take(np.flatnonzero(runs % stride == runs[0] % stride)[: 2 * _SAMPLE_RUNS * _SAMPLE_RUN_SEQUENCES])
    tokens = int(sample.piece_lengths.sum())
    if store.sequences_per_example == 1:
        return 1 - int(shared_packs(sample, store, capacity, mixes_rows=True).computed_lengths.sum()) / tokens
    sides = store.slices(sample.sequences, sample.starts, sample.stops)
    return sum(map(common_length, sides[::2], sides[1::2])) / tokens


def _pack_forks(
    root: _Fork, order: np.ndarray, lengths: np.ndarray, shared: np.ndarray, capacity: int, worth_grouping: int
) -> None:
    """Fills the root's list of packs. `shared` is what each row in the order shares with the next."""
    forks = [root]
    for row, length, with_next in zip(order.tolist(), lengths[order].tolist(), [*shared.tolist(), root.depth]):
        packs = [_Pack([row], length)]
        while forks[-1].depth > with_next:  # no later row lies below this fork
            fork = forks.pop()
            fork.packs.extend(packs)
            gain = fork.depth - max(forks[-1].depth, with_next)
            packs = _packed(fork, capacity) if gain >= worth_grouping else fork.packs
        if forks[-1].depth < with_next:
            forks.append(_Fork(with_next, []))
        forks[-1].packs.extend(packs)


def _packed(fork: _Fork, capacity: int) -> list[_Pack]:
    def joined(packs: list[_Pack]) -> _Pack:
        own_tokens = sum(pack.size - fork.depth for pack in packs)
        return _Pack(list(chain.from_iterable(pack.rows for pack in packs)), fork.depth + own_tokens)

    if (whole := joined(fork.packs)).size <= capacity:
        return [whole]
    packs = sorted(fork.packs, key=lambda pack: pack.rows[0])  # so that the order of tokens settles no tie
    sizes = np.array([max(pack.size - fork.depth, 1) for pack in packs])
    groups = best_fit(sizes, capacity - fork.depth)
    return [joined([packs[at] for at in groups[number].tolist()]) for number in range(len(groups))]


def _leader(pack: _Pack, lengths: np.ndarray) -> int:
    """Packs come in the order of their longest rows, which keeps a mix as even as it was."""
    return pack.rows[int(lengths[pack.rows].argmax())]


def _copy_numbers(plan: Plan) -> np.ndarray:
    """For each row, how many earlier rows are the same piece."""
    pieces = plan.sequences.astype(np.int64) << 32 | plan.starts
    order = np.argsort(pieces, kind="stable")
    numbers = np.empty(len(plan), np.int64)
    numbers[order] = np.arange(len(plan)) - np.searchsorted(pieces[order], pieces[order])
    return numbers


def _sorted_by_tokens(plan: Plan, store: TokenStore, groups: np.ndarray) -> np.ndarray:
    """The rows, group by group. Only as many of their tokens are held as it takes to tell them apart."""
    order = np.argsort(groups, kind="stable")
    edges = offsets_of(np.unique(groups, return_counts=True)[1]).tolist()
    ties = [(first, stop, 0) for first, stop in pairwise(edges) if stop - first > 1]
    while ties:
        first, stop, depth = ties.pop()
        rows, width = order[first:stop].copy(), max(_SORT_KEY_TOKENS // (stop - first), 16)
        starts = plan.starts[rows] + depth
        pieces = store.slices(plan.sequences[rows], starts, np.minimum(starts + width, plan.stops[rows]))
        keys = [ids.astype(np.int32).tobytes() for ids in pieces]
        ranking = sorted(range(len(rows)), key=keys.__getitem__)
        order[first:stop] = rows[ranking]
        for key, equal in groupby(keys[at] for at in ranking):
            count = sum(1 for _ in equal)
            if count > 1 and len(key) == 4 * width:
                ties.append((first, first + count, depth + width))
            first += count
    return order


def _ids_of(plan: Plan, store: TokenStore, rows: np.ndarray) -> Iterator[np.ndarray]:
    for part in np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE)):
        yield from store.slices(plan.sequences[part], plan.starts[part], plan.stops[part])


def _untrained_lengths(plan: Plan, store: TokenStore) -> np.ndarray:
    """How many of each row's first tokens have no target. Those can be shared whatever else is in the pack."""
    spans, lengths = plan.trained_spans(store.spans), plan.piece_lengths.astype(np.int64)
    firsts = np.maximum(spans.values[:, 0], 1)  # nothing predicts a row's first token
    is_used = firsts < spans.values[:, 1]
    np.minimum.at(lengths, spans.owners[is_used], firsts[is_used] - 1)
    return lengths
