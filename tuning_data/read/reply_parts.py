"""Replies that a source stores as several messages: reasoning, then text, then each call."""

from typing import Any


class ReplyPart(dict[str, Any]):
    """Calls or reasoning that stand as a message of their own, though they are part of a reply."""


def joined(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A part joins the reply before it, and a reply joins the reasoning before it."""
    whole: list[dict[str, Any]] = []
    for message in messages:
        last = whole[-1] if whole else {}
        belongs = isinstance(message, ReplyPart) or _is_reasoning(last)
        if belongs and last.get("role") == message["role"] == "assistant" and _are_trained_alike(last, message):
            whole[-1] = _as_one(last, message)
        else:
            whole.append(message)
    # Reasoning may come without its text, and then nothing is left of it.
    kept = (each for each in whole if not _is_reasoning(each) or "reasoning_content" in each)
    return [each | {"content": ""} if _is_reasoning(each) else dict(each) for each in kept]


def _is_reasoning(message: dict[str, Any]) -> bool:
    return isinstance(message, ReplyPart) and "tool_calls" not in message


def _are_trained_alike(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """A piece with no flag goes by the piece before it, and reasoning by its answer."""
    is_trained = first.get("train", second.get("train", True) if _is_reasoning(first) else True)
    follows = isinstance(first, ReplyPart) and isinstance(second, ReplyPart)
    return second.get("train", is_trained if follows else True) == is_trained


def _as_one(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    reply = first | second
    if "reasoning_content" in first and "reasoning_content" in second:
        reply["reasoning_content"] = f"{first['reasoning_content']}\n\n{second['reasoning_content']}"
    if "tool_calls" in first and "tool_calls" in second:
        reply["tool_calls"] = first["tool_calls"] + second["tool_calls"]
    return reply if "content" in reply else ReplyPart(reply)
