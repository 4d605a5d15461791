"""Rendering a conversation: by `apply_chat_template`, or by MiniJinja for as long as the two agree."""

import json
import re
from collections.abc import Iterable
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import minijinja
import msgspec

from tuning_data.encode.chat.spot_checks import SpotChecks
from tuning_data.errors import BadRow, ConfigError, FastPathLost, show
from tuning_data.read.messages import Message

# Arguments of `apply_chat_template` itself, which a row must not set.
_RESERVED = frozenset(
    "conversation messages tools chat_template add_generation_prompt continue_final_message tokenize padding "  # noqa: SIM905
    "truncation max_length return_tensors return_dict return_assistant_tokens_mask tokenizer_kwargs "
    "sanitize_control_tokens conversations self".split()
)
_usual_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
# Python and Rust give these different results on rare characters, which no probe could cover.
_UNICODE_METHODS = re.compile(r"\.(is[a-z]+|title|casefold|swapcase|splitlines|r?find|r?index)\(")

# Why the reference renders a row, as the report says it.
_INEXACT = "the fast renderer does not give this template's text exactly"
_FAILS = "the fast renderer fails on them, or they hold a control character"


class Chat(msgspec.Struct, gc=False):
    """All that a template is given for one conversation."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    kwargs: dict[str, Any]

    def with_messages(self, messages: list[Message]) -> "Chat":
        return Chat(messages, self.tools, self.kwargs)


def without_generation_tags(source: str) -> str:
    source = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1with\2", source)
    return re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endwith\2", source)


class Renderer:
    """Renders conversations with one template, and checks a sample of what the fast paths make of them."""

    def __init__(self, tokenizer: Any, template: str | dict[str, str], kwargs: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        named = template if isinstance(template, dict) else {"default": template}
        if "default" not in named:
            raise ConfigError(
                f"The tokenizer has the templates {show(list(named))} and no default. Set `chat_template`."
            )
        self.sources = {"plain": named["default"], "tools": named.get("tool_use", named["default"])}
        self.source = "".join(dict.fromkeys(self.sources.values()))
        self.kwargs = kwargs
        self.constants = {"documents": None, **tokenizer.special_tokens_map}
        self._why_slow = dict.fromkeys(("plain", "tools"), _INEXACT)  # empty where MiniJinja is in use
        self.checks = SpotChecks()
        self.has_disagreed = False

    def reference(self, chat: Chat, prompt: bool = False) -> str:
        """`prompt` adds the generation prompt."""
        if reserved := _RESERVED.intersection(chat.kwargs):
            raise BadRow(f"`chat_template_kwargs` cannot set {show(min(reserved))}. Remove it.")
        try:
            return self._tokenizer.apply_chat_template(
                chat.messages,
                tools=chat.tools,
                chat_template=self.sources["tools" if chat.tools else "plain"],
                add_generation_prompt=prompt,
                tokenize=False,
                **chat.kwargs,
            )
        except Exception as error:  # a template can raise anything
            raise BadRow(
                f"the chat template refuses this conversation: {str(error).rstrip('.')[:300]}. "
                "Fix the row, or set another `chat_template`."
            ) from None

    def attempt(self, chat: Chat, prompt: bool = False) -> str:
        """The text, or nothing if the template refuses."""
        try:
            return self.reference(chat, prompt)
        except BadRow:
            return ""

    def allow_fast(self, plain: list[Chat], with_tools: list[Chat]) -> None:
        """Turn MiniJinja on for the kinds of conversation whose awkward samples it renders rightly."""
        method = _UNICODE_METHODS.search(self.source)
        cause = f"the template calls `{method[1]}`, which the fast renderer may do otherwise" if method else ""
        for kind, chats in (("plain", plain), ("tools", with_tools)):
            if not cause and any(self._fast(chat, False) != self.attempt(chat) for chat in chats):
                cause = _INEXACT
            self._why_slow[kind] = cause

    def render(self, chat: Chat, prompt: bool = False, *, is_plain: bool = False) -> tuple[str, str]:
        """The text, and why the reference had to render it, if so. `is_plain` promises text alone, with no tools."""
        if cause := self._why_slow["plain" if is_plain else "tools"]:
            return self.reference(chat, prompt), cause
        text = self._fast(chat, prompt)
        # Python strips these four separators as white space, and Rust does not.
        if not text or "\x1c" in text or "\x1d" in text or "\x1e" in text or "\x1f" in text:
            return self.reference(chat, prompt), _FAILS
        if self.checks.is_due():
            self.check(text, chat, prompt)
        return text, ""

    def check(self, text: str, chat: Chat, prompt: bool) -> None:
        """A row that only the reference refuses is a disagreement too."""
        if text != self.attempt(chat, prompt):
            self._why_slow = dict.fromkeys(self._why_slow, _INEXACT)
            self.has_disagreed = True
            raise FastPathLost

    def _fast(self, chat: Chat, prompt: bool) -> str:
        try:
            return self._environment.render_template(
                "tools" if chat.tools else "plain",
                messages=chat.messages,
                tools=chat.tools,
                add_generation_prompt=prompt,
                **chat.kwargs,
            )
        except Exception:  # the reference then renders it, or says why not
            return ""

    @cached_property
    def _environment(self) -> minijinja.Environment:
        names = {"raise_exception": _raise, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
        return minijinja.Environment(
            templates={name: without_generation_tags(source) for name, source in self.sources.items()},
            filters={"tojson": _tojson},
            tests={"iterable": lambda value: isinstance(value, Iterable)},  # its own says so of None
            globals=names | self.constants,
            trim_blocks=True,
            lstrip_blocks=True,
            debug=False,
        )


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    if not (ensure_ascii or sort_keys) and indent is None and separators is None:
        return _usual_json(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
