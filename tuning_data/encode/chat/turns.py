"""How a template opens and closes turns, learnt from what it writes around placeholders."""

import re
from collections.abc import Iterable

from tuning_data.encode.chat.quirks import THINK_CLOSE, THINK_OPEN, TemplateQuirks, say, tool_call
from tuning_data.encode.chat.renderer import Renderer
from tuning_data.errors import ConfigError

_TAG = r"<[^<>\n{}'\"]{1,40}>|\[/?[A-Z_]+\]"


def any_of(words: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(words, key=lambda word: (-len(word), word)))) or "(?!)"


class TurnTags:
    """The tags with which one template opens and closes turns.

    `closers` are what ends an earlier reply, and the last. `turn_tags` open or close turns.
    `control` holds the turn tags that are tokens, and the EOS.
    `tags` holds every tag that the template spells, and so might treat specially within a message.
    """

    def __init__(
        self, renderer: Renderer, quirks: TemplateQuirks, added_tokens: Iterable[str], eos: str | None
    ) -> None:
        user, reply, user_2, reply_2 = (
            say("user", "Zu1"),
            say("assistant", "Za1"),
            say("user", "Zu2"),
            say("assistant", "Za2"),
        )
        call = say("assistant", "", tool_calls=[tool_call("Zf1", {"key": "Zv1"})])
        plain, with_system, with_tool, with_reasoning = (
            renderer.attempt(quirks.chat(*messages))
            for messages in (
                (user, reply, user_2, reply_2),
                (say("system", "Zs1"), user, reply),
                (user, call, say("tool", "Zt1"), reply_2),
                (user, reply | {"reasoning_content": "Zr1"}),
            )
        )
        if "Za2" not in plain:  # some templates take one exchange only
            plain = renderer.attempt(quirks.chat(user_2, reply_2))
        if "Za2" not in plain:
            renderer.reference(quirks.chat(user, reply))
            raise ConfigError("The chat template leaves out the assistant's replies. Set another `chat_template`.")

        everything = renderer.source + plain + with_system + with_tool + with_reasoning
        self._tokens = {token for token in added_tokens if token.strip() and (token in everything or token == eos)}
        self._tag = re.compile(f"{any_of(self._tokens)}|{_TAG}")
        self._piece = re.compile(rf"{self._tag.pattern}|\w+|.", re.DOTALL)
        self._eos = eos
        between = _between(plain, "Za1", "Zu2")
        after_last = plain.partition("Za2")[2].partition("Za2")[0]
        self.closers = self._closers(between, after_last)

        after_call = _between(with_tool, "Zv1", "Zt1")
        call_end = renderer.attempt(quirks.chat(user, call)).partition("Zv1")[2]
        before_result = after_call[self.shared_length(after_call, call_end) :]
        tool_opening = self._tag.findall(after_call.partition(self.closers[0])[2]) if self.closers[0] else []
        structure = [
            *self._tag.findall(between + _between(plain, "Zu2", "Za2") + _between(with_system, "Zs1", "Zu1")),
            *self._tag.findall("".join(self.closers) + after_last),
            *self._tag.findall(plain.partition("Zu1")[0])[:2],  # a default system prompt may mention other tags
            *self._tag.findall(_between(with_system, "", "Zs1")),
            *tool_opening[:1],
            *(tag for tag in self._tag.findall(before_result) if not self.closers[0] and tag in self._tokens),
        ]
        around_reasoning = self._tag.findall(_between(with_reasoning, "Zr1", "Za1"))
        reasoning_tags = {THINK_OPEN, THINK_CLOSE, *around_reasoning[:1]} - set(self._tag.findall(between))
        within_calls = {"<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"}
        self.turn_tags = sorted(set(structure) - reasoning_tags - within_calls)
        self.control = frozenset(self._tokens & {*self.turn_tags, eos})
        self.tags = frozenset({*self._tag.findall(everything), *self.control, THINK_OPEN, THINK_CLOSE})

    def shared_length(self, first: str, second: str) -> int:
        """Of the start that two texts share, in whole tags and words."""
        length = 0
        for one, other in zip(self._piece.findall(first), self._piece.findall(second)):
            if one != other:
                break
            length += len(one)
        return length

    def landmarks(self, text: str) -> list[re.Match[str]]:
        """What can be found again in a row's text: tags, or failing that words, or failing that the whole."""
        for pattern in (self._tag, r"\w+", r"(?s).+"):
            if found := list(re.finditer(pattern, text)):
                return found
        return []

    def opening_token_length(self, text: str) -> int:
        """Through the token that `text` starts with, if it starts with one."""
        first = self._tag.match(text, len(text) - len(text.lstrip()))
        return first.end() if first and first[0] in self._tokens else 0

    def _closers(self, between: str, at_end: str) -> tuple[str, str]:
        """From the text between a reply and the next question, and the text after a last reply."""
        at_end = self._through_eos(at_end).rstrip()
        if between.startswith(at_end):
            return at_end.lstrip(), at_end.lstrip()
        shared = at_end[: self.shared_length(between, at_end)]
        if shared.strip():  # the conversation's end adds something, such as EOS or the next header
            closer = self._through_first_tag(shared)
            return closer, closer
        earlier = self._through_first_tag(between) if self._tag.match(between.lstrip()) else ""
        return earlier, self._through_first_tag(at_end)

    def _through_eos(self, text: str) -> str:
        return text[: text.index(self._eos) + len(self._eos)] if self._eos and self._eos in text else text

    def _through_first_tag(self, text: str) -> str:
        tag = self._tag.search(text)
        return (text[: tag.end()] if tag else text).strip()


def _between(text: str, first: str, second: str) -> str:
    found = re.search(f"{first}(.*?){second}", text, re.DOTALL)
    return found[1] if found else ""
