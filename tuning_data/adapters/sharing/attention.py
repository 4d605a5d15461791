"""Attention within each path of a tree. The model's own attention function does the arithmetic, a block at a time."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from tuning_data.adapters.sharing.blocks import branch_blocks, dense_blocks
from tuning_data.plan.prefix_tree import PrefixTree
from tuning_data.store.ragged import offsets_of

# A smaller block wastes less on masked pairs, and costs another call. A GPU's kernels need more work to be kept busy.
_SMALLEST_BLOCK_ON_CPU, _SMALLEST_BLOCK = 128, 1024
# Where flash attention would keep more copies than this of each key for the backward pass, they are made again instead.
_MOST_KEY_COPIES = 8

# All layers of a model that have the same window use the same indices and masks, for as long as the batch lives.
_plans: WeakKeyDictionary[PrefixTree, dict[tuple[Any, ...], Any]] = WeakKeyDictionary()


def attend_in_tree(
    tree: PrefixTree, attention: str, module: Any, states: tuple[torch.Tensor, ...], options: dict[str, Any]
) -> torch.Tensor:
    """`states` are the query, key and value, each `[1, heads, nodes, size]`. It gives `[1, nodes, heads, size]`."""
    kind = _FlashAttention if "flash" in attention else _DenseAttention
    query, window = states[0], options.get("sliding_window")
    plans, key = _plans.setdefault(tree, {}), (attention, window, query.device, query.dtype)
    if key not in plans:
        plans[key] = kind(tree, attention, window, query)
    return plans[key](module, *states, options)


class _DenseAttention:
    """One call for each block. Flex attention would be compiled for every shape, so sdpa stands in for it."""

    def __init__(self, tree: PrefixTree, attention: str, window: int | None, query: torch.Tensor) -> None:
        self._is_eager = attention == "eager"
        self._blocks = dense_blocks(tree, window, _SMALLEST_BLOCK_ON_CPU if query.is_cpu else _SMALLEST_BLOCK)
        self._keys = torch.from_numpy(np.concatenate([block.keys for block in self._blocks])).to(query.device)
        self._masks = [
            None if block.is_causal and not self._is_eager else _additive(block.visible(tree, window), query)
            for block in self._blocks
        ]

    def __call__(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: dict[str, Any]
    ) -> torch.Tensor:
        attend = _eager_attention_of(module) if self._is_eager else AttentionInterface()["sdpa"]
        # One split has one backward step, where each slice would have its own, as large as the whole.
        queries = _by_node(query).split([len(block) for block in self._blocks], dim=1)
        sizes = [len(block.keys) for block in self._blocks]
        keys, values = (_gathered(each, self._keys).split(sizes, dim=1) for each in (key, value))
        outputs = []
        for own, own_keys, own_values, mask in zip(queries, keys, values, self._masks):
            # Without a mask, sdpa takes the first query to be the first key's. So blank ones stand for the ancestors.
            blanks = own_keys.shape[1] - own.shape[1] if mask is None else 0
            own = torch.nn.functional.pad(own, (0, 0, 0, 0, blanks, 0)) if blanks else own
            output, _ = attend(module, *map(_by_node, (own, own_keys, own_values)), mask, **options)
            outputs.append(output[:, blanks:] if blanks else output)
        return torch.cat(outputs, dim=1)


class _FlashAttention:
    """One call of variable lengths. Its causal mask takes a branch's last query to be the last key's, as it is."""

    def __init__(self, tree: PrefixTree, attention: str, window: int | None, query: torch.Tensor) -> None:
        self._attend, blocks = AttentionInterface()[attention], branch_blocks(tree, window)
        self._keys = torch.from_numpy(np.concatenate([block.keys for block in blocks])).to(query.device)
        self._lengths: dict[str, Any] = {}
        for side, lengths in (("q", [len(block) for block in blocks]), ("k", [len(block.keys) for block in blocks])):
            self._lengths[f"cu_seq_lens_{side}"] = torch.from_numpy(offsets_of(lengths)).to(query.device, torch.int32)
            self._lengths[f"max_length_{side}"] = max(lengths)

    def __call__(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: dict[str, Any]
    ) -> torch.Tensor:
        attend = partial(self._gather_and_attend, module, options | self._lengths)
        if len(self._keys) > _MOST_KEY_COPIES * key.shape[2]:
            return checkpoint(attend, query, key, value, use_reentrant=False)
        return attend(query, key, value)

    def _gather_and_attend(
        self, module: Any, options: dict[str, Any], query: torch.Tensor, *states: torch.Tensor
    ) -> torch.Tensor:
        key, value = (_by_node(_gathered(each, self._keys)) for each in states)
        return self._attend(module, query, key, value, None, **options)[0]


def _by_node(states: torch.Tensor) -> torch.Tensor:
    """Exchanges the axes of heads and nodes. In memory, a node's heads lie together."""
    return states.transpose(1, 2)


def _gathered(states: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Every node is a key of its own block, so if there are no more keys than nodes, there is nothing to copy."""
    return _by_node(states) if len(keys) == states.shape[2] else _by_node(states).index_select(1, keys)


def _additive(visible: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    """Eager attention takes no other kind of mask, and sdpa would make one of these for each layer."""
    is_hidden = torch.from_numpy(~visible).to(like.device)
    return like.new_zeros(1, 1, *visible.shape).masked_fill_(is_hidden, -torch.inf)


def _eager_attention_of(module: Any) -> Callable[..., Any]:
    """Each model's source file has its own, with whatever is special to it, such as sinks or a cap on scores."""
    return vars(inspect.getmodule(type(module)))["eager_attention_forward"]
