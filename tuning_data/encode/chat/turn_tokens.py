"""The tokens with which a chat template opens turns and ends replies, found by rendering sample conversations."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tuning_data.config import DatasetConfig
from tuning_data.encode.chat.encoder import ChatEncoder
from tuning_data.encode.chat.quirks import say, tool_call
from tuning_data.encode.chat.turns import any_of
from tuning_data.encode.tokenizer.reference import ReferenceTokenizer
from tuning_data.errors import BadRow, ConfigError
from tuning_data.store.block import RowFlag

_QUESTION, _REPLY = say("user", "Question"), say("assistant", "Reply")
_CALLS = [{"role": "assistant", "tool_calls": [tool_call("function", {"key": "value"})] * count} for count in (1, 2)]
# In each, the second message is the reply that is looked at.
_SAMPLES = [
    [_QUESTION, _REPLY],
    [_QUESTION, _REPLY, _QUESTION, _REPLY],
    [_QUESTION, _REPLY | {"reasoning_content": "Thought"}],
    [_QUESTION, _CALLS[0], say("tool", "Result"), _REPLY],
    *([_QUESTION, calls] for calls in _CALLS),
]


@dataclass
class TurnTokens:
    """A template's own tokens, as text."""

    reply_ends: list[str] = field(default_factory=list)  # the usual end of a turn comes first
    control: list[str] = field(default_factory=list)  # all that open or close turns
    missing: list[str] = field(default_factory=list)  # tags that open or close turns, and are not tokens


def turn_tokens(reference: ReferenceTokenizer, template: Any, template_kwargs: dict[str, Any]) -> TurnTokens:
    """Empty for a template that cannot render a conversation, which is no fault while the data holds none."""
    try:
        chats = ChatEncoder(reference, template, DatasetConfig(path=[], chat_template_kwargs=template_kwargs))
    except (BadRow, ConfigError):
        return TurnTokens()
    token = re.compile(any_of(text for text in reference.added_tokens if text.strip()))
    ends, within = [], set()
    for messages in _SAMPLES:
        with suppress(BadRow):  # not every template takes reasoning or tools
            row = chats.render_whole(messages, {}, [1])
            text = row.text[row.spans[-2] : row.spans[-1]].rstrip()
            for found in token.finditer(text):
                if found.end() < len(text):
                    within.add(found[0])
                elif not row.flags & RowFlag.NO_END_TOKEN:
                    ends.append(found[0])
    # A token that also parts a reply's reasoning from its answer would stop the model halfway.
    return TurnTokens(
        [end for end in dict.fromkeys(ends) if end not in within],
        sorted(chats.turns.control),
        [tag for tag in chats.turns.turn_tags if len(reference.ids([tag])[0]) > 1],
    )
