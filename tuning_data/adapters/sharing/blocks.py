"""A tree's line cut into blocks: runs of nodes whose attention is computed together, over the keys that they need."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tuning_data.plan.prefix_tree import PrefixTree

# A block's ancestors are copied for it. Having a query for every four of them bounds the memory that this takes.
_ANCESTORS_PER_QUERY = 4


@dataclass(frozen=True)
class Block:
    """The nodes from `start` to `stop`. `keys` are those ancestors of the first that are in reach, and then these.

    In a block that `is_causal`, each node sees every key up to itself, so that no mask is needed.
    """

    start: int
    stop: int
    keys: np.ndarray
    is_causal: bool

    def __len__(self) -> int:
        return self.stop - self.start

    def visible(self, tree: PrefixTree, window: int | None) -> np.ndarray:
        """For each node and key, whether the key is on the node's path, and within the sliding window."""
        nodes = np.arange(self.start, self.stop)[:, None]
        on_path = (self.keys <= nodes) & (nodes < tree.ends[self.keys])
        return on_path & (tree.depths[nodes] - window < tree.depths[self.keys]) if window else on_path


def branch_blocks(tree: PrefixTree, window: int | None) -> list[Block]:
    """A block for each branch, for a kernel that applies the window itself and takes no mask."""
    return [_block(tree, start, stop, window, is_causal=True) for start, stop in pairwise(tree.branch_edges.tolist())]


def dense_blocks(tree: PrefixTree, window: int | None, smallest: int) -> list[Block]:
    """For sdpa and eager attention. A long branch is a causal block, and what lies between those is masked."""
    blocks: list[Block] = []
    done = 0
    for start, stop in pairwise(tree.branch_edges.tolist()):
        depth, length = int(tree.depths[start]), stop - start
        # Under a causal mask its ancestors cost as if they were queries too, which pays only if they are few.
        if length >= max(depth, smallest) and not (window and depth + length > window):
            blocks += _masked_blocks(tree, done, start, window, smallest)
            blocks.append(_block(tree, start, stop, window, is_causal=True))
            done = stop
    return [*blocks, *_masked_blocks(tree, done, len(tree), window, smallest)]


def _masked_blocks(tree: PrefixTree, start: int, stop: int, window: int | None, smallest: int) -> Iterator[Block]:
    while start < stop:
        reach = min(int(tree.depths[start]), window or len(tree))
        size = min(max(reach // _ANCESTORS_PER_QUERY, smallest), stop - start)
        yield _block(tree, start, start + size, window, is_causal=False)
        start += size


def _block(tree: PrefixTree, start: int, stop: int, window: int | None, *, is_causal: bool) -> Block:
    # Each later node's ancestors are in the block, or among those of the first.
    ancestors = tree.ancestors(start)
    if window:
        ancestors = ancestors[max(tree.depths[start:stop].min() - window + 1, 0) :]
    return Block(start, stop, np.concatenate([ancestors, np.arange(start, stop)]), is_causal)
