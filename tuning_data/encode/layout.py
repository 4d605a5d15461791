"""Where the replies lie in a skeleton's text, stated so that it carries over to every row of that shape.

A position is a distance from the n-th marker, where markers are the template's own tags. If a row's text has the
same markers in the same order, its replies lie at the same distances from them.
"""

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import accumulate

from tuning_data.encode.dialect import Dialect, say
from tuning_data.encode.skeleton import PLACEHOLDER, Skeleton, Slot
from tuning_data.encode.template import Chat, Renderer
from tuning_data.encode.turns import Turns, any_of
from tuning_data.errors import BadRow

_PROBE = "Zq0000qZ"


@dataclass
class Layout:
    markers: frozenset[str]
    pattern: re.Pattern[str]
    sequence: list[str]
    spans: dict[int, tuple[int, int, int, int]]  # message: the edge and distance of its start, and of its end
    typed: list[int]  # the edges at which typed control tokens start
    lost: list[Slot]
    unclosed: set[int]

    def edges(self, text: str) -> list[int] | None:
        """0, the start and end of each marker, and the text's length; or None if the markers are not these."""
        pieces = self.pattern.split(text)
        return list(accumulate(map(len, pieces), initial=0)) if pieces[1::2] == self.sequence else None


def cannot_locate(what: str) -> BadRow:
    return BadRow(
        f"cannot tell where {what} in the chat template's text. Mend the row, or set another `chat_template`."
    )


class LayoutFinder:
    def __init__(self, renderer: Renderer, dialect: Dialect, turns: Turns) -> None:
        self._renderer = renderer
        self._dialect = dialect
        self._turns = turns
        # Long conversations rarely share a shape, but their turns do.
        self._header_lengths: dict[tuple[object, ...], int] = {}
        self._closer_lengths: dict[tuple[object, ...], tuple[int, bool]] = {}

    def find(self, skeleton: Skeleton, prompt: bool = False) -> Layout:
        chat = skeleton.chat.with_messages(self._dialect.adapt(skeleton.chat.messages))
        text = self._renderer.reference(chat, prompt)
        found = [match for match in PLACEHOLDER.finditer(text) if match[0] in skeleton.slots]
        firsts = {match[0]: at for at, match in reversed(list(enumerate(found)))}
        owned: dict[int, list[int]] = {}
        for name, at in firsts.items():
            owned.setdefault(skeleton.slots[name].message, []).append(at)

        def gap(after: int) -> tuple[int, int]:
            """The template's own text that follows a placeholder."""
            return found[after].end() if after >= 0 else 0, found[after + 1].start() if after + 1 < len(found) else len(
                text
            )

        positions: dict[int, list[tuple[int, tuple[int, int]]]] = {}
        unclosed = set()
        previous_end = 0
        for index, message in enumerate(skeleton.chat.messages):
            is_reply = message["role"] == "assistant"
            if index not in owned or not (is_reply or message.get("train")):
                continue
            first, last = min(owned[index]), max(owned[index])
            before, after = gap(first - 1), gap(last)
            start = before[1]
            if is_reply:
                start = before[0] + self._header_length(
                    chat, index, found[first - 1][0] if first else "", text[slice(*before)]
                )
            length, is_closed = self._closer_length(chat, index, found[last][0], text[slice(*after)])
            positions[index] = [(max(start, previous_end), before), (after[0] + length, after)]
            previous_end = after[0] + length
            unclosed |= set() if is_closed else {index}

        anchors = {index: [self._anchor(text, *position) for position in pair] for index, pair in positions.items()}
        markers = self._turns.control | {marker for pair in anchors.values() for marker, _ in pair if marker}
        pattern = re.compile(f"({any_of(markers)})")
        pieces = pattern.split(text)
        edges = list(accumulate(map(len, pieces), initial=0))

        def relative(position: int, anchor: int) -> tuple[int, int]:
            edge = bisect_left(edges, anchor) if anchor < len(text) else len(edges) - 1
            if edges[edge] != anchor:
                raise cannot_locate("a reply starts or ends")
            return edge, position - anchor

        spans = {
            index: (*relative(start, anchors[index][0][1]), *relative(end, anchors[index][1][1]))
            for index, ((start, _), (end, _)) in positions.items()
        }
        typed = [bisect_right(edges, match.end()) - 1 for match in found if skeleton.slots[match[0]].before_control]
        lost = [slot for name, slot in skeleton.slots.items() if name not in firsts and slot.kind != "description"]
        return Layout(markers, pattern, pieces[1::2], spans, typed, lost, unclosed)

    def _anchor(self, text: str, position: int, gap: tuple[int, int]) -> tuple[str, int]:
        """A marker in the same stretch of the template's own text as the position, and where the marker starts."""
        start, stop = gap
        if stop == len(text) and not self._turns.landmarks(text[start:position]):
            return "", len(text)
        if before := self._turns.landmarks(text[start:position]):
            return before[-1][0], start + before[-1].start()
        if after := self._turns.landmarks(text[position:stop]):
            return after[0][0], position + after[0].start()
        if start == 0:
            return "", 0
        raise cannot_locate("one message ends and the next starts")

    def _header_length(self, chat: Chat, index: int, previous: str, gap: str) -> int:
        """How much of the text before a reply's first words is given to the model, and not written by it."""
        key = gap, index and chat.messages[index - 1]["role"], bool(chat.tools), repr(chat.kwargs)
        if key not in self._header_lengths:
            self._header_lengths[key] = self._measure_header(chat.with_messages(chat.messages[:index]), previous, gap)
        return self._header_lengths[key]

    def _measure_header(self, history: Chat, previous: str, gap: str) -> int:
        def following(text: str) -> str | None:
            return (text.rpartition(previous)[2] if previous else text) if text and previous in text else None

        prompted, unprompted = self._renderer.attempt(history, prompt=True), self._renderer.attempt(history)
        prompt = following(prompted)
        # A template that ignores `add_generation_prompt` may have written the header already, or not at all.
        if prompt is not None and gap.startswith(prompt) and (prompted != unprompted or not gap[len(prompt) :].strip()):
            return len(prompt)
        # No generation prompt leads here, so the header is all that the template writes before any plain reply.
        reply, question = self._dialect.adapt([say("assistant", _PROBE), say("user", "Zu1")])
        texts = [
            self._renderer.attempt(history.with_messages([*history.messages, *more]))
            for more in ([reply], [reply, question])
        ]
        headers = [following(text.partition(_PROBE)[0]) for text in texts if _PROBE in text]
        lengths = [self._turns.shared_length(gap, header) for header in headers if header is not None]
        if not lengths:
            raise cannot_locate("a reply starts")
        return max(lengths)

    def _closer_length(self, chat: Chat, index: int, last: str, gap: str) -> tuple[int, bool]:
        """How much of the text after a message's last words belongs to it, and whether that ends the turn."""
        message = chat.messages[index]
        next_role = chat.messages[index + 1]["role"] if index + 1 < len(chat.messages) else None
        key = gap, message["role"], "tool_calls" in message, next_role
        if key not in self._closer_lengths:
            alone = self._renderer.attempt(chat.with_messages(chat.messages[: index + 1])) if next_role else last + gap
            self._closer_lengths[key] = self._measure_closer(alone.partition(last)[2], gap, next_role)
        return self._closer_lengths[key]

    def _measure_closer(self, at_end: str, gap: str, next_role: str | None) -> tuple[int, bool]:
        """`at_end` is what follows the message when it is the last."""
        earlier_closer, last_closer = self._turns.closers
        at_end = PLACEHOLDER.split(at_end)[0]
        if last_closer and last_closer in at_end:
            at_end = at_end[: at_end.rindex(last_closer) + len(last_closer)]
        at_end = at_end.rstrip()
        if not last_closer:  # the token that opens the next turn is what ends this one
            length = len(at_end) if gap.startswith(at_end) else self._turns.shared_length(gap, at_end)
            opener = self._turns.opening_token_length(gap[length:])
            return length + opener, bool(opener)
        if at_end and gap.startswith(at_end):
            return len(at_end), True
        if ends := [
            gap.index(closer) + len(closer) for closer in (earlier_closer, last_closer) if closer and closer in gap
        ]:
            return min(ends), True
        if next_role == "assistant" or not earlier_closer or not at_end:
            return len(gap[: self._turns.shared_length(gap, at_end)].rstrip()), next_role == "assistant"
        raise cannot_locate("a reply ends")
