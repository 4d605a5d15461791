"""For trainers that make padded batches: hooks that fold one into a tree, and unfold the model's last hidden states.

They are on the model's backbone, which is all of it but the output layer. A call that they cannot fold, such as one
from `generate`, goes through unchanged.
"""

import logging
from functools import cache
from typing import Any

import numpy as np
import torch

from tuning_data.adapters.sharing.hook_set import HookSet
from tuning_data.adapters.sharing.scoring import SCORED_KEY, register_scoring_hooks
from tuning_data.collators._tree import TREE_KEY
from tuning_data.plan.prefix_tree import PrefixTree

logger = logging.getLogger(__name__)

_NODES_KEY = "nodes_of_padded_batch"
_OTHER_OUTPUTS = "output_hidden_states", "output_attentions", "output_router_logits"
_CACHES = "cache", "past_key_values"  # its name, and its older one


def _register(model: Any) -> list[Any]:
    return [
        model.base_model.register_forward_pre_hook(_fold, with_kwargs=True, prepend=True),  # others must see the tree
        model.base_model.register_forward_hook(_unfold, with_kwargs=True),
        *register_scoring_hooks(model),  # they choose from the unfolded states
    ]


FOLDING_HOOKS = HookSet("tuning_data_folding_hooks", _register)


@torch.compiler.disable
def _fold(backbone: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = dict(zip(["input_ids"], args)) | kwargs
    if len(args) > 1 or not _is_padded_batch(given, backbone.config):
        return None
    ids, is_real = given["input_ids"], given["attention_mask"].bool().cpu().numpy()
    lines, columns = is_real.nonzero()
    lengths, firsts = is_real.sum(axis=1), is_real.argmax(axis=1)
    if not len(lines) or (columns >= (firsts + lengths)[lines]).any():  # a window would count the gaps in a line
        return None
    tokens = ids.cpu().numpy()[is_real].astype(np.int64)
    # Tokens keep their columns as positions, so lines share only if they have as much padding on the left.
    tagged_with_padding = tokens | (firsts[lines] << 32)
    tree = PrefixTree(np.split(tagged_with_padding, np.cumsum(lengths)[:-1]))
    nodes = np.zeros(is_real.shape, np.int64)  # no trainer's loss reads the states of padding
    nodes[is_real] = tree.paths.values
    line = {"input_ids": tree.in_line(tokens), "position_ids": tree.in_line(columns)}
    folded = {name: torch.from_numpy(own).to(ids.device)[None] for name, own in line.items()}
    return (), given | folded | {"attention_mask": None, TREE_KEY: tree, _NODES_KEY: nodes}


@torch.compiler.disable
def _unfold(backbone: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    if _NODES_KEY in kwargs:
        states = output.last_hidden_state[0]
        nodes = torch.from_numpy(kwargs[_NODES_KEY]).to(states.device)
        output.last_hidden_state = states.index_select(0, nodes.flatten()).unflatten(0, nodes.shape)


def _is_padded_batch(given: dict[str, Any], config: Any) -> bool:
    """As trainers call a model: ids and their mask, with no cache, for the last hidden states alone."""
    # A tensor with a value for each line, such as a pair's margin, is the trainer's own.
    tensors = {name: own for name, own in given.items() if torch.is_tensor(own) and own.ndim > 1 and name != SCORED_KEY}
    wants_more = any(given.get(name) or getattr(config, name, False) for name in _OTHER_OUTPUTS)
    has_cache = given.get("use_cache") is not False or any(given.get(name) is not None for name in _CACHES)
    if wants_more or has_cache or given.get("return_dict") is False or "position_ids" in tensors:
        return False
    ids, mask = tensors.pop("input_ids", None), tensors.pop("attention_mask", None)
    if ids is None or mask is None or mask.shape != ids.shape:
        return False
    if tensors:
        _warn_once(", ".join(tensors))
    return not tensors


@cache
def _warn_once(names: str) -> None:
    logger.warning("`share_prefixes` has no effect on batches that have %s. They are computed in full.", names)
