"""Hooks that keep padding and prompts out of the output layer, for TRL's trainers that make padded batches.

Those ask a model for the score of each label, with `fused_lm_head=True`. Without a Triton kernel, TRL then scores every
position of the batch, and throws away those that have no label. Here it is given only the others, as one line.
"""

from typing import Any

import torch

from tuning_data.store.block import IGNORE

SCORED_KEY = "is_scored"
_ALSO_BY_POSITION = "shift_labels", "support_ids", "score_ids"


def register_scoring_hooks(model: Any) -> list[Any]:
    return [
        model.register_forward_pre_hook(_choose_labels, with_kwargs=True),
        model.base_model.register_forward_hook(_choose_states, with_kwargs=True),
        model.register_forward_hook(_spread_scores, with_kwargs=True),
    ]


@torch.compiler.disable
def _choose_labels(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not kwargs.get("fused_lm_head") or any(kwargs.get(name) is not None for name in _ALSO_BY_POSITION):
        return None
    targets = kwargs["labels"][:, 1:]
    is_scored = targets != IGNORE
    chosen = {"shift_labels": targets[is_scored][None], SCORED_KEY: is_scored}
    return (args, kwargs | chosen) if is_scored.any() else None


@torch.compiler.disable
def _choose_states(backbone: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    if SCORED_KEY in kwargs:
        states = output.last_hidden_state[:, :-1]
        output.last_hidden_state = states[kwargs[SCORED_KEY].to(states.device)][None]


@torch.compiler.disable
def _spread_scores(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    """Each result by position goes back to its place, with 0 elsewhere, as TRL has it."""
    for name, line in list(output.items()) if SCORED_KEY in kwargs else ():
        if line.ndim == 2:
            is_scored = kwargs[SCORED_KEY].to(line.device)
            output[name] = line.new_zeros(is_scored.shape).masked_scatter(is_scored, line)
