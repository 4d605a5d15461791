"""Tries shared prefixes on a model: each sequence must come out as it does unshared, and owe nothing to another."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from tuning_data.adapters.sharing.folding import FOLDING_HOOKS
from tuning_data.adapters.sharing.hooks import TREE_HOOKS, CannotReadTree
from tuning_data.adapters.trial import has_exact_arithmetic, influence_on, last_states, ordinary_ids, set_for_trial
from tuning_data.collators._tree import TREE_KEY, collate_tree
from tuning_data.store.block import IGNORE

# Two groups of three sequences. Each sequence has so many tokens of its group's, and then so many of its own.
# These sizes make both causal and masked blocks.
_GROUPS = ((100, 37), (100, 21), (20, 133)), ((30, 11), (30, 17), (9, 25))
_LEFT_PADDING = 5
# How far a token's shared output may lie from its own, as a share of its size.
_ROUNDING_IN_FLOAT32, _ROUNDING_OTHERWISE = 2e-4, 0.2


def fault_in_trial(model: Any, *, longest: int, folds: bool, pads_left: bool) -> str | None:
    """What went wrong, if anything. Whatever else the model raises is passed on."""
    sequences = _sequences(model)
    with ExitStack() as stack:
        stack.enter_context(set_for_trial(model, longest))
        for hooks in (TREE_HOOKS, FOLDING_HOOKS) if folds else (TREE_HOOKS,):
            stack.enter_context(hooks.added_to(model))
        padded = _padded(sequences, pads_left)
        is_real = padded["attention_mask"].bool().to(model.device)
        with torch.no_grad():  # asking for more outputs keeps it from being folded
            plain = last_states(model, padded | {"output_hidden_states": True}, backbone_alone=folds)[0][is_real]
        batch = collate_tree([{"input_ids": ids, "labels": np.full(len(ids), IGNORE)} for ids in sequences])
        paths = batch[TREE_KEY].paths
        del batch["labels"]
        try:
            line, nudge = last_states(model, batch, backbone_alone=folds)
        except CannotReadTree as error:
            return str(error)
        shared = line[0, paths.values].detach()
        if folds:
            with torch.no_grad():
                unfolded, embedded = last_states(model, padded, backbone_alone=True)
            if len(embedded) > 1:
                return (
                    "a padded batch could not be turned into a shared one, as happens when its config asks for "
                    "hidden states or router logits"
                )
            shared = unfolded[is_real]
        last_path = next(paths[at] for at in range(len(paths)) if paths[at][-1] == line.shape[1] - 1)
        influence = influence_on(line[0, last_path], nudge)[0]
    if np.delete(influence, last_path).max() > 1e-6 * influence.max():
        return "one sequence changed the output of another"
    # The quantile passes over the few tokens that rounding sends to another expert.
    errors = (shared.float() - plain.float()).norm(dim=-1) / plain.float().norm(dim=-1)
    if errors.quantile(0.9) > (_ROUNDING_IN_FLOAT32 if has_exact_arithmetic(model) else _ROUNDING_OTHERWISE):
        return "a sequence's output was not the same as without sharing"
    return None


def _sequences(model: Any) -> list[np.ndarray]:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    limit = positions - _LEFT_PADDING if positions > 0 else None
    trunks, *branches = ordinary_ids(model, 1 + len(_GROUPS[0]), len(_GROUPS), 256).numpy()
    return [
        np.concatenate([trunks[group, :fork], branches[at][group, :length]])[:limit]
        for group, forks in enumerate(_GROUPS)
        for at, (fork, length) in enumerate(forks)
    ]


def _padded(sequences: list[np.ndarray], pads_left: bool) -> dict[str, Any]:
    ids = np.full((len(sequences), max(map(len, sequences)) + _LEFT_PADDING), sequences[0][0])
    mask = np.zeros_like(ids)
    for line, own in enumerate(sequences):
        first = _LEFT_PADDING if pads_left and line % 3 else 0
        ids[line, first : first + len(own)], mask[line, first : first + len(own)] = own, 1
    return {"input_ids": torch.from_numpy(ids), "attention_mask": torch.from_numpy(mask), "use_cache": False}
