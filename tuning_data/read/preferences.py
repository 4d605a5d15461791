"""Telling a preference pair's prompt from its two replies, however the row divides them."""

import math
import os
from typing import Any

import regex

from tuning_data.errors import BadRow, show
from tuning_data.read.columns import find_column
from tuning_data.read.notes import Notes
from tuning_data.read.shards import Record

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}]"  # scripts without spaces
# Where a prompt may end if it has no space, with the likeliest first. Each finds the last such place.
_WIDE_COLON = regex.compile("(?r)：")
_PROMPT_ENDS = [regex.compile(f"(?r){end}") for end in (r"：|(?<=[\p{L}\p{M}]):(?!/)", "[？?。]", _UNSPACED + "{2}")]


def separated(prompt: Any, chosen: Any, rejected: Any, row: Record, *, needs_prompt: bool = True) -> Record:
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
        elif _lacks_prompt(prompt, row, needs_prompt):
            raise BadRow(
                f"the row has no `prompt`; its columns are {show(list(row))}. "
                "Map it, as in `columns: {prompt: question}`."
            )
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def _lacks_prompt(shared: str, row: Record, needs_prompt: bool) -> bool:
    """Even where none is needed, a blank cell for it is a fault, and so is a question that would go unread."""
    filled_columns = [name for name, value in row.items() if value is not None]
    has_question = any(find_column(filled_columns, name) for name in ("question", "query", "input"))
    return has_question or (not shared.strip() and (needs_prompt or find_column(row, "prompt") is not None))


def with_own_reply_chosen(exchange: Record, rejected: Any) -> Record:
    """For a row with no `chosen`. `rejected` stands for all after the last question, or is a whole conversation."""
    if "prompt" in exchange:
        return {"prompt": exchange["prompt"], "chosen": exchange["completion"], "rejected": rejected}
    messages = exchange["messages"]
    if isinstance(rejected, list) and rejected and rejected[0]["role"] != "assistant":
        return separated(None, messages, rejected, {})
    start = max((at + 1 for at, message in enumerate(messages) if message["role"] == "user"), default=0)
    return {"prompt": messages[:start], "chosen": messages[start:], "rejected": rejected}


def with_prompt_once(pair: Record, notes: Notes) -> Record:
    """Many sets give each side as the whole text, and the prompt as well."""
    prompt, sides = pair["prompt"], [pair["chosen"], pair["rejected"]]
    if isinstance(prompt, list):  # a reply may well quote its question
        note_repeated_prompt(prompt[-1].get("content") if prompt else None, sides, notes)
    elif _all_repeat(prompt, sides):
        notes.found.append("with the prompt repeated at the start of both sides, where it is left out")
        if not all(side.startswith(prompt) for side in sides):  # they differ in the white space around it
            prompt, sides = prompt.strip(), [side.lstrip() for side in sides]
        return {"prompt": prompt, "chosen": sides[0][len(prompt) :], "rejected": sides[1][len(prompt) :]}
    else:
        for side in sides:
            note_repeated_prompt(prompt, [side], notes)
    return pair


def note_repeated_prompt(prompt: Any, replies: list[Any], notes: Notes) -> None:
    """For where the reply may be meant to begin so, as when a text is corrected."""
    if _all_repeat(prompt, replies):
        notes.found.append("with a reply that begins with its prompt; if that is a mere copy, remove it with a handler")


def _all_repeat(prompt: Any, replies: list[Any]) -> bool:
    if not (isinstance(prompt, str) and (text := prompt.strip())):
        return False
    for reply in replies:
        if not (isinstance(reply, str) and reply.lstrip().startswith(text)):
            return False
    # "A" is not repeated by "Apples", nor "Hello" by "Hello! How can I help?".
    following = [reply.lstrip()[len(text) : len(text) + 1] for reply in replies]
    runs_on = regex.fullmatch(rf"(?:(?!{_UNSPACED})\w)+", text) and any(map(str.isalnum, following))
    greets = text.isalnum() and all(mark and mark in "!,.！，。" for mark in following)
    return not (runs_on or greets)


def _shared_start(chosen: Any, rejected: Any) -> int:
    """The length of an implicit prompt. It leaves each side a reply, and splits no word."""
    if isinstance(chosen, str):
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 - these are not paths
        at_space = max(shared.rfind(" "), shared.rfind("\n") + 1)
        if shared[:at_space].strip():
            colon = None if shared[:at_space].endswith((":", "\n")) else _WIDE_COLON.search(shared, pos=at_space)
            return colon.end() if colon else at_space
        shared = shared[: min(len(chosen), len(rejected)) - 1]
        return next((found.end() for end in _PROMPT_ENDS if (found := end.search(shared))), at_space)
    limit = max(min(len(chosen), len(rejected)) - 1, 0)
    return next((index for index in range(limit) if chosen[index] != rejected[index]), limit)


def as_margin(value: Any) -> float:
    try:
        if math.isfinite(float(value)):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRow(f"`margin` must be a number such as 0.5, not {show(value)}.")
