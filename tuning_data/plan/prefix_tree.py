"""Sequences laid out in one line, in which a prefix that several of them have comes once.

A worked example, with a letter for each token:

    sequences   a b c d    a b e    x y
    the line    a b c d e x y
    depths      0 1 2 3 2 0 1
    paths       0 1 2 3    0 1 4    5 6

Each place in the line is a *node*. A sequence's *path* is its nodes, and its *branch* is the end of that path which no
earlier sequence has: here `a b c d`, `e` and `x y`. Sequences are taken in sorted order, so the line is depth first,
and all that descends from a node follows it without a gap.

A node is trained to predict one token at most, and that once. So two sequences part at the first node where both have
a target, even if their tokens go on alike.
"""

from collections.abc import Sequence

import numpy as np

from tuning_data.store.ragged import Ragged, offsets_of


class PrefixTree:
    """`paths` are in the order that the sequences were given, and the other arrays have an entry for each node.

    A node's `owner` is the sequence whose branch it is on, and its `end` is where its descendants end.
    """

    def __init__(self, sequences: Sequence[np.ndarray], has_target: Sequence[np.ndarray] | None = None) -> None:
        """The sequences have one dtype. `has_target` marks the tokens from which the next is to be predicted."""
        targets = has_target or [np.zeros(len(ids), bool) for ids in sequences]
        order = sorted(range(len(sequences)), key=lambda at: sequences[at].tobytes())
        offsets = offsets_of([len(ids) for ids in sequences])
        paths = Ragged(np.empty(offsets[-1], np.int64), offsets)
        depths, owners, ends = np.empty((3, offsets[-1]), np.int64)
        is_taken = np.zeros(offsets[-1], bool)  # whether a node has its target
        previous_ids, previous, size = sequences[0][:0], paths.values[:0], 0
        for at in order:
            path, alike = paths[at], common_length(sequences[at], previous_ids)
            shared = _first(targets[at][:alike] & is_taken[previous[:alike]])
            branch = np.arange(size, size + len(path) - shared)
            size += len(branch)
            path[:shared], path[shared:] = previous[:shared], branch
            depths[branch], owners[branch], ends[path] = np.arange(shared, len(path)), at, size
            is_taken[path[targets[at]]] = True
            previous_ids, previous = sequences[at], path
        self.paths, self.depths, self.owners, self.ends = paths, depths[:size], owners[:size], ends[:size]

    def __len__(self) -> int:
        return len(self.depths)

    def in_line(self, values: np.ndarray) -> np.ndarray:
        """From a value for each token of the sequences end to end, the value of each node."""
        return values[self.paths.offsets[self.owners] + self.depths]

    def ancestors(self, node: int) -> np.ndarray:
        return self.paths[self.owners[node]][: self.depths[node]]

    @property
    def branch_edges(self) -> np.ndarray:
        """Where each branch starts, and the last ends. One that only goes on from the branch before counts with it."""
        return np.flatnonzero(np.diff(self.depths, prepend=0, append=0) != 1)


def common_length(ids: np.ndarray, others: np.ndarray) -> int:
    """Of the prefix that both have."""
    most = min(len(ids), len(others))
    return _first(ids[:most] != others[:most])


def _first(mask: np.ndarray) -> int:
    """Where it is first true, or else its length."""
    return int(mask.argmax()) if mask.any() else len(mask)
