"""Our recipe in the making, and the pieces that importers build it from."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuning_data.compat.keys import Keys
from tuning_data.config.dataset import OWN_OR_CHATML

_OWN_OR_CHATML = (
    "For {}, the model's own chat template is used, and ChatML if it has none; "
    "set `data.chat_template: chatml` to use it either way."
)
_OWN_TEMPLATE = "The model's own chat template is used in place of {}; set `data.chat_template` for another."
OWN_TRUNCATION = "A long conversation is cut after its last whole reply, and a prompt is never shortened."
OWN_SPLIT = "Evaluation rows are chosen by content, so copies of a row stay on one side of the split."
OWN_PACKING = "Packs are filled best-fit over the whole dataset, and their documents do not attend to each other."
# Notes on keys that we do not apply.
BY_THE_LAUNCHER = "The config of `accelerate launch` takes the place of {}."
OTHER_DATA = "The rows are made without {}, and so may differ from the original tool's."
OTHER_MODEL = "`tuning-data train` would train without {}, and so produce a different model."


@dataclass
class Draft:
    """The recipe that an importer fills in, and its notes on where that differs from the original."""

    folder: Path
    model: dict[str, Any] = field(default_factory=dict)
    tokenizer: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)
    trainer: str | None = None
    notes: list[str] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)  # to training as their config asks, but not to reading its data

    @property
    def evaluates(self) -> bool:
        return bool(self.data["eval_datasets"]) or any(entry.get("eval_size") for entry in self.data["datasets"])

    def add_tokens(self, tokens: list[Any]) -> None:
        self.tokenizer["add_tokens"] = [*self.tokenizer.get("add_tokens", ()), *tokens]

    def template_named(self, name: str, what: str) -> str | None:
        """Our `chat_template` for one of their built-in templates. `what` is how their config asked for it."""
        is_chatml = name.removeprefix("tokenizer_default_fallback_") == "chatml"
        self.notes.append((_OWN_OR_CHATML if is_chatml else _OWN_TEMPLATE).format(what))
        return OWN_OR_CHATML if is_chatml else None

    def note_keys(self, theirs: Keys, keys: Iterable[str], note: str) -> None:
        """Cross off keys that we do not apply, and name in the note those that ask for something."""
        if given := [f"`{key}`" for key in keys if theirs.take(key, object)]:
            self.notes.append(note.format(", ".join(given)))

    def trains_every_layer(self, despite: str) -> None:
        self.notes.append(f"`{despite}` is not carried over: `tuning-data train` would train every layer.")

    def keys(self) -> dict[str, Any]:
        sections = {"model": self.model, "tokenizer": self.tokenizer, "data": self.data, "training": self.training}
        for name in ("datasets", "eval_datasets"):
            self.data[name] = [_given(entry) for entry in self.data.pop(name, ())] or None
        keys = {name: _given(section) for name, section in sections.items() if name == "data" or _given(section)}
        return keys | _given({"trainer": self.trainer})


def spread(size: float, entries: list[dict[str, Any]]) -> None:
    """An evaluation size that was meant for all datasets merged."""
    for number, entry in enumerate(entries if size else ()):
        entry["eval_size"] = size if size < 1 else (size + len(entries) - 1 - number) // len(entries)


def rendered(to: str, *pieces: str) -> dict[str, Any]:
    """A handler that writes a column from Jinja."""
    return {"name": "template", "to": to, "template": "".join(pieces)}


def column(name: str) -> str:
    """A Jinja expression."""
    return f"row[{json.dumps(name, ensure_ascii=False)}]"


def optional(name: str) -> str:
    return f"row.get({json.dumps(name)})"


def literal(text: str) -> str:
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if "{" in text or "\r" in text else text


def _given(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None and value != {} and value != []}
