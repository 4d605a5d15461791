"""A message's content as a list of parts: OpenAI's, Anthropic's, Gemini's, Bedrock's and LLaMA-Factory's.

Besides text and media, parts hold reasoning, tool calls and their results, which our messages keep apart.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tuning_data.errors import BadRow, show
from tuning_data.media import MEDIA
from tuning_data.read.columns import as_structure, as_text, filled, take, to_json
from tuning_data.read.notes import PART, Notes
from tuning_data.read.tools import read_calls

TRAIN_KEYS = ("train", "weight", "loss_weight", "loss", "loss_scale", "training")

_MEDIA_KINDS = tuple(medium.kind for medium in MEDIA)

# A part says what it is by its `type`. Gemini's and Bedrock's have none, and say it by their key.
_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("thinking", "reasoning", "reasoningContent"), "reasoning"),
    **dict.fromkeys(("tool_use", "tool_call", "function_call", "functionCall", "toolUse"), "call"),
    **dict.fromkeys(("tool_result", "function_call_output", "toolResult"), "result"),
    **dict.fromkeys(("function_response", "functionResponse"), "result"),
    **{spelling: kind for kind in _MEDIA_KINDS for spelling in (kind, f"{kind}_url", f"input_{kind}")},
    **dict.fromkeys(("inlineData", "inline_data", "fileData", "file_data"), "file"),
    "redacted_thinking": "sealed",
}


@dataclass
class Content:
    """The parts of one message, sorted by kind. Each result is a whole message of the role `tool`."""

    shown: list[dict[str, Any]] = field(default_factory=list)  # text and media
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)

    @property
    def text_or_parts(self) -> Any:
        is_one_text = len(self.shown) <= 1 and all("text" in part for part in self.shown)
        return "".join(part["text"] for part in self.shown) if is_one_text else self.shown


def kind_of(part: Any) -> str | None:
    if not isinstance(part, dict | Mapping):
        return None
    if part.get("type") is not None:
        return _KINDS.get(str(part["type"]))
    keys = (key for key, value in part.items() if isinstance(value, Mapping) or (key == "text" and value is not None))
    return next((_KINDS[key] for key in keys if key in _KINDS), None)


def read_parts(parts: list[Any], what: str, notes: Notes) -> Content:
    content = Content()
    for raw in parts:
        part = filled(raw) if isinstance(raw, dict | Mapping) else {"text": raw}
        if flag := next(filter(part.__contains__, TRAIN_KEYS), None):
            raise BadRow(
                f"a part of {what} has `{flag}`. Set it on a whole message instead, or use `format: segments` to "
                "train part of one."
            )
        if part and part.keys() <= {"thoughtSignature", "thought_signature"}:
            continue
        kind, spelling = kind_of(part), part.pop("type", None)
        if kind in ("call", "result", "file") or "reasoningContent" in part:
            _unwrap(part, what)
        if kind == "reasoning" or (kind == "text" and part.pop("thought", False)):
            content.thoughts.append(_thought(part, what))
        elif kind == "text":
            text = as_text(take(part, "text", "value", "refusal"), f"a text part of {what}")
            content.shown.append({"type": "text", "text": text})
        elif kind == "call":
            content.calls += read_calls(part, what, notes)
            continue  # it has noted what is left
        elif kind == "result":
            content.results.append(_result(part, what, notes))
        elif (medium := str(_media_type(part)).split("/")[0] if kind == "file" else kind) in _MEDIA_KINDS:
            content.shown.append(_media_part(part, str(medium)))
        elif kind == "sealed":  # reasoning that its provider has encrypted
            content.thoughts.append("")
            part = {spelling: part}
        else:
            name = spelling or _media_type(part) or list(part)
            raise BadRow(f"{what} has a part of type {show(name)}. Only text and media can be trained on.")
        notes.unread(PART, part)
    return content


def result_content(value: Any, what: str, notes: Notes) -> Any:
    """A tool's output may be any JSON, so a list counts as parts only if all of its items surely are."""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and value and all(map(_is_surely_part, value)):
        return read_parts(value, what, notes).text_or_parts
    return to_json(value)


def _is_surely_part(item: Any) -> bool:
    if not isinstance(item, Mapping) or "type" not in item:
        return False
    if kind_of(item) == "text":
        return "text" in item or filled(item).keys() == {"type", "value"}
    kind = kind_of(item)
    is_of_transformers = filled(item).keys() <= {"type", kind, "path", "base64"}  # a `url` may be a search's result
    return kind in _MEDIA_KINDS and (
        is_of_transformers or isinstance(item.get("source"), Mapping) or f"{kind}_url" in item
    )


def _unwrap(part: dict[str, Any], what: str) -> None:
    """Lift the keys that lie one level down, as in `{"functionCall": {"name": ...}}` or `{"value": "{...}"}`."""
    if key := next((key for key in part if key in _KINDS or key == "value"), None):
        part |= filled(as_structure(part.pop(key), dict, f"`{key}` of {what}"))


def _thought(part: dict[str, Any], what: str) -> str:
    thought = take(part, "thinking", "reasoning", "reasoningText", "text", "value")
    if thought is None:  # a Responses item has the reasoning, or a summary of it, or neither
        whole, summary = part.pop("content", None), part.pop("summary", [])
        thought = whole or summary
    pieces = thought if isinstance(thought, list) else [thought]
    texts = (piece.get("text") if isinstance(piece, Mapping) else piece for piece in pieces)
    return "\n\n".join(as_text(text, f"the reasoning of {what}") for text in texts)


def _result(part: dict[str, Any], what: str, notes: Notes) -> dict[str, Any]:
    is_bedrock = "toolUseId" in part
    identity = take(part, "tool_use_id", "call_id", "toolUseId", "tool_call_id", "id")
    output = take(part, "content", "output", "response")
    if is_bedrock and isinstance(output, list) and all(isinstance(each, Mapping) for each in output):
        output = [{"type": "text", "text": _block_text(filled(each))} for each in output]
    if part.get("status") == "error":  # any other status is bookkeeping
        part["is_error"] = True
    if not part.get("is_error", True):
        del part["is_error"]
    content = "" if output in (None, []) else result_content(output, what, notes)
    return filled({"role": "tool", "tool_call_id": identity, "name": part.pop("name", None), "content": content})


def _block_text(block: dict[str, Any]) -> Any:
    return block["text"] if "text" in block else to_json(block.get("json", block))


def _media_part(part: dict[str, Any], kind: str) -> dict[str, Any]:
    """Without a source, it stands for the next in the row's column for that medium."""
    part.pop("detail", None)  # how closely an API should look
    for wrapper in ("source", f"input_{kind}"):
        if isinstance(part.get(wrapper), Mapping):
            part |= filled(part.pop(wrapper))
            part.pop("type", None)
    media_type = take(part, "media_type", "mimeType", "mime_type", "format")
    source = take(part, kind, f"{kind}_url", "url", "path", "base64", "value", "fileUri", "file_uri")
    if source is None and "data" in part:
        source = f"data:{media_type};base64,{part.pop('data')}"
    return {"type": kind} | ({} if source is None else {kind: source})


def _media_type(part: dict[str, Any]) -> Any:
    return part.get("mimeType") or part.get("mime_type")
