"""Telling a preference pair's prompt from its two replies, however the row divides them."""

import math
import os
from typing import Any

from tuning_data.errors import BadRow, show
from tuning_data.read.columns import find_column
from tuning_data.read.shards import Record


def separated(prompt: Any, chosen: Any, rejected: Any, row: Record) -> Record:
    """Each is text or messages. The sides may repeat the prompt, and then it may be None."""
    if type(chosen) is not type(rejected):
        raise BadRow("`chosen` and `rejected` must both be text or both be messages.")
    opening = chosen[0] if isinstance(chosen, list) and chosen else {"role": "assistant"}
    earlier = []
    if isinstance(prompt, list) and opening in prompt and opening["role"] != "assistant":
        earlier, prompt = prompt[: prompt.index(opening)], None
    elif opening["role"] == "system" or (opening["role"] == "user" and isinstance(prompt, str)):
        prompt = None
    if prompt is None:
        shared = _shared_start(chosen, rejected)
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        if isinstance(prompt, list):
            prompt = earlier + prompt
        elif not prompt.strip() or any(find_column(row, name) for name in ("question", "query", "input")):
            raise BadRow(
                f"the row has no `prompt`; its columns are {show(list(row))}. "
                "Map it, as in `columns: {prompt: question}`."
            )
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def with_own_reply_chosen(exchange: Record, rejected: Any) -> Record:
    """For a row with no `chosen`. `rejected` stands for all after the last question, or is a whole conversation."""
    if "prompt" in exchange:
        return {"prompt": exchange["prompt"], "chosen": exchange["completion"], "rejected": rejected}
    messages = exchange["messages"]
    if isinstance(rejected, list) and rejected and rejected[0]["role"] != "assistant":
        return separated(None, messages, rejected, {})
    start = max((at + 1 for at, message in enumerate(messages) if message["role"] == "user"), default=0)
    return {"prompt": messages[:start], "chosen": messages[start:], "rejected": rejected}


def _shared_start(chosen: Any, rejected: Any) -> int:
    """The length of an implicit prompt. It leaves each side a reply, and ends text before a word's space."""
    if isinstance(chosen, str):
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 - these are not paths
        return max(shared.rfind(" "), shared.rfind("\n") + 1)
    limit = max(min(len(chosen), len(rejected)) - 1, 0)
    return next((index for index in range(limit) if chosen[index] != rejected[index]), limit)


def as_margin(value: Any) -> float:
    try:
        if math.isfinite(float(value)):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRow(f"`margin` must be a number such as 0.5, not {show(value)}.")
