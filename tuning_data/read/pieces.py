"""Replies that a source stores as several messages: reasoning, then text, then each call."""

from typing import Any

from tuning_data.errors import BadRow


class Piece(dict[str, Any]):
    """Calls or reasoning that stand as a message of their own, though they are part of a reply."""


def joined(messages: list[dict[str, Any]], what: str) -> list[dict[str, Any]]:
    """A piece joins the reply before it, and a reply joins the reasoning before it."""
    whole: list[dict[str, Any]] = []
    for message in messages:
        last = whole[-1] if whole else {}
        belongs = isinstance(message, Piece) or _is_reasoning(last)
        if belongs and last.get("role") == message["role"] == "assistant":
            whole[-1] = _as_one(last, message, what)
        else:
            whole.append(message)
    # Reasoning may come without its text, and then nothing is left of it.
    kept = (each for each in whole if not _is_reasoning(each) or "reasoning_content" in each)
    return [each | {"content": ""} if _is_reasoning(each) else dict(each) for each in kept]


def _is_reasoning(message: dict[str, Any]) -> bool:
    return isinstance(message, Piece) and "tool_calls" not in message


def _as_one(first: dict[str, Any], second: dict[str, Any], what: str) -> dict[str, Any]:
    # Among pieces, one flag speaks for all, and reasoning goes by its answer. Otherwise no flag means trained.
    follows = isinstance(first, Piece) and isinstance(second, Piece)
    heeded = (each for each in (first, second) if "train" in each or not (follows or _is_reasoning(each)))
    if len({each.get("train", True) for each in heeded}) > 1:
        raise BadRow(f"{what} has a reply in several messages, and only some of them are trained. Flag all alike.")
    reply = first | second
    if "reasoning_content" in first and "reasoning_content" in second:
        reply["reasoning_content"] = f"{first['reasoning_content']}\n\n{second['reasoning_content']}"
    if "tool_calls" in first and "tool_calls" in second:
        reply["tool_calls"] = first["tool_calls"] + second["tool_calls"]
    return reply if "content" in reply else Piece(reply)
