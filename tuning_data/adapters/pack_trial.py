"""Tries a packed batch on a model: each document must come out as it does alone, and owe nothing to another."""

from collections.abc import Callable
from typing import Any

from tuning_data.adapters.trial import has_exact_arithmetic, influence_on, last_states, ordinary_ids, set_for_trial

# Past the spans of 128 tokens that some layers compress into one, and no multiple of the usual block sizes.
_LINE_TOKENS = 303
# How far a packed document's output may lie from its own, as a share of its size.
_ROUNDING_IN_FLOAT32, _ROUNDING_OTHERWISE = 1e-3, 0.2


def fault_in_trial(model: Any, collator: Callable[..., dict[str, Any]], lines: int, pack_length: int) -> str | None:
    """What went wrong, if anything. Whatever the model raises is passed on."""
    config = model.config.get_text_config()
    length = min(_LINE_TOKENS, max(getattr(config, "max_position_embeddings", None) or 0, 0) or _LINE_TOKENS)
    ids = ordinary_ids(model, lines, length)
    first = length // 2 - 2  # each line holds two documents, and this is the length of its first
    batch = collator([{"input_ids": line, "seq_lengths": [first, length - first]} for line in ids])
    del batch["labels"]

    with set_for_trial(model, pack_length):
        packed, inputs = last_states(model, batch)
        second = packed.reshape(lines, length, -1)[:, first:].float()
        influence = influence_on(second, inputs).reshape(lines, length)
        alone = last_states(model, {"input_ids": ids[:, first:], "use_cache": False})[0]
    return fault_in_outputs(model, second, alone, influence, first)


def fault_in_outputs(model: Any, packed: Any, alone: Any, influence: Any, first: int) -> str | None:
    """Of a document that follows `first` tokens of its pack. `influence` is that of each token on its output."""
    packed, alone = packed.detach().float(), alone.detach().float()
    if influence[:, :first].max() > 1e-6 * influence.max():
        return "one document of a pack changed the next one's output"
    # The median passes over the few tokens that rounding sends to another expert.
    error = ((packed - alone).norm(dim=-1) / alone.norm(dim=-1)).median()
    if error > (_ROUNDING_IN_FLOAT32 if has_exact_arithmetic(model) else _ROUNDING_OTHERWISE):
        return "a document's output depended on its place in the pack"
    return None
