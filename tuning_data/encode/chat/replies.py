"""Where the replies lie in a skeleton's text, stated so that it carries over to every row of that shape.

A position is a distance from the n-th marker, where markers are the template's own tags. If a row's text has the
same markers in the same order, its replies lie at the same distances from them.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple, TypeVar

from tuning_data.encode.chat.quirks import AWKWARD_TEXT, TemplateQuirks, say
from tuning_data.encode.chat.renderer import Chat, Renderer
from tuning_data.encode.chat.skeleton import PLACEHOLDER, Skeleton, Slot
from tuning_data.encode.chat.stencil import Span, Stencil
from tuning_data.encode.chat.template_watcher import TemplateWatcher
from tuning_data.encode.chat.turns import Turns, any_of
from tuning_data.errors import BadRow

_PROBE = "Zq0000qZ"

_Span = TypeVar("_Span")


class _Position(NamedTuple):
    """A place in a skeleton's text. `gap` is the range of the template's own text, between placeholders, around it."""

    at: int
    gap: tuple[int, int]


@dataclass
class _Reply:
    """Text that the model writes in one go. It has several messages where the template runs them together."""

    messages: list[int]
    start: _Position
    end: _Position
    is_closed: bool


@dataclass
class ReplyMap:
    """Where the replies lie in every row of one shape, and what the template leaves out of such a row."""

    markers: frozenset[str]
    pattern: re.Pattern[str]
    sequence: list[str]  # the markers, in the order of the text
    spans: dict[int, list[Span]]  # by message
    typed: list[int]  # the edges at which typed control tokens start
    lost: list[Slot]  # the placeholders that the template left out
    is_plain: bool  # only messages of text without tags, and no tools
    own_length: int  # of the text, less its placeholders
    unclosed: set[int]  # the replies that no token ends
    joined: list[set[int]]  # replies that the template runs together, and that share a span
    stencil: Stencil | None

    def edges(self, text: str) -> list[int] | None:
        """0, the start and end of each marker, and the text's length; or None if the markers are not these."""
        pieces = self.pattern.split(text)
        return list(accumulate(map(len, pieces), initial=0)) if pieces[1::2] == self.sequence else None


def cannot_locate(what: str) -> BadRow:
    return BadRow(f"cannot tell where {what} in the chat template's text. Fix the row, or set another `chat_template`.")


class ReplyFinder:
    """Renders a skeleton, and works out its `ReplyMap`."""

    def __init__(self, renderer: Renderer, quirks: TemplateQuirks, turns: Turns) -> None:
        self._renderer = renderer
        self._quirks = quirks
        self._turns = turns
        self._watcher = TemplateWatcher(renderer)
        # Long conversations rarely share a shape, but their turns do.
        self._header_lengths: dict[tuple[object, ...], int] = {}
        self._closer_lengths: dict[tuple[object, ...], tuple[int, bool]] = {}

    def find(self, skeleton: Skeleton, prompt: bool = False) -> ReplyMap:
        chat = skeleton.chat.with_messages(self._quirks.adapt(skeleton.chat.messages))
        text = self._renderer.reference(chat, prompt)
        found = [match for match in PLACEHOLDER.finditer(text) if match[0] in skeleton.slots]
        replies = list(self._replies(skeleton, chat, text, found))
        anchors = {position: self._anchor(text, *position) for each in replies for position in (each.start, each.end)}
        markers = self._turns.control | {marker for marker, _ in anchors.values() if marker}
        pattern = re.compile(f"({any_of(markers)})")
        pieces = pattern.split(text)
        edges = list(accumulate(map(len, pieces), initial=0))

        def relative(position: _Position) -> tuple[int, int]:
            anchor = anchors[position][1]
            edge = bisect_left(edges, anchor) if anchor < len(text) else len(edges) - 1
            if edges[edge] != anchor:
                raise cannot_locate("a reply starts or ends")
            return edge, position.at - anchor

        spans = _by_message((each, Span(*relative(each.start), *relative(each.end))) for each in replies)
        unclosed = {each.messages[-1] for each in replies if not each.is_closed}
        joined = [set(each.messages) for each in replies if len(each.messages) > 1]
        shown = {match[0] for match in found}
        typed = [bisect_right(edges, match.end()) - 1 for match in found if skeleton.slots[match[0]].before_control]
        lost = [slot for name, slot in skeleton.slots.items() if name not in shown and slot.kind != "description"]
        own_length = len(text) - sum(len(match[0]) for match in found)
        return ReplyMap(
            markers=markers,
            pattern=pattern,
            sequence=pieces[1::2],
            spans=spans,
            typed=typed,
            lost=lost,
            is_plain=skeleton.is_plain,
            own_length=own_length,
            unclosed=unclosed,
            joined=joined,
            stencil=self._stencil(skeleton, chat, prompt, text, found, replies) if skeleton.is_plain else None,
        )

    def _stencil(
        self,
        skeleton: Skeleton,
        chat: Chat,
        prompt: bool,
        text: str,
        found: list[re.Match[str]],
        replies: list[_Reply],
    ) -> Stencil | None:
        """If the template copies each message once, in order, apart from the next and whatever it holds."""
        placeholders, holes = tuple(skeleton.slots), [match.span() for match in found]
        # Messages that touch could spell a control token between them.
        if tuple(match[0] for match in found) != placeholders or any(a[1] == b[0] for a, b in pairwise(holes)):
            return None
        conditions = self._watcher.conditions(chat, prompt, text)
        if conditions is None:
            return None
        conditions.words -= self._turns.tags  # a plain message holds none
        spans = _by_message((each, (each.start.at, each.end.at)) for each in replies)
        stencil = Stencil(text, holes, spans, conditions)
        # Watching shows where a template branches, and this whether it changes all text alike, as by escaping.
        awkward = tuple(f"{name}{AWKWARD_TEXT}{name}" for name in placeholders)
        messages = [say(message["role"], content) for message, content in zip(skeleton.chat.messages, awkward)]
        expected = self._renderer.attempt(chat.with_messages(self._quirks.adapt(messages)), prompt)
        return stencil if stencil.fill(placeholders) == text and stencil.fill(awkward) == expected else None

    def _replies(self, skeleton: Skeleton, chat: Chat, text: str, found: list[re.Match[str]]) -> Iterator[_Reply]:
        """In the order of the text. A template may put a call's result within a reply, which then has two."""
        firsts = sorted({match[0]: at for at, match in reversed(list(enumerate(found)))}.values())
        runs = [
            (index, list(run))
            for index, run in groupby(firsts, lambda at: skeleton.slots[found[at][0]].message)
            if index >= 0
        ]
        owners = [index for index, _ in runs]
        edges = [0, *(edge for match in found for edge in match.span()), len(text)]
        previous_end = 0
        unfinished: tuple[list[int], _Position] | None = None
        for number, (index, run) in enumerate(runs):
            is_reply = chat.messages[index]["role"] == "assistant"
            if not (is_reply or skeleton.chat.messages[index].get("train")):
                continue
            # The template's own text before the run's first placeholder, and after its last.
            before, after = (edges[2 * run[0]], edges[2 * run[0] + 1]), (edges[2 * run[-1] + 2], edges[2 * run[-1] + 3])
            start = before[1]
            if is_reply and index not in owners[:number] and not unfinished:
                start = before[0] + self._header_length(
                    chat, index, found[run[0] - 1][0] if run[0] else "", text[slice(*before)]
                )
            messages, opening = unfinished or ([], _Position(max(start, previous_end), before))
            next_role = chat.messages[owners[number + 1]]["role"] if number + 1 < len(runs) else None
            if after[0] == after[1] and next_role == "assistant" and is_reply:
                unfinished = [*messages, index], opening
                continue
            alone = _with_calls_alone(chat, index) if index in owners[number + 1 :] else chat
            length, is_closed = self._closer_length(alone, index, found[run[-1]][0], text[slice(*after)], next_role)
            previous_end, unfinished = after[0] + length, None
            yield _Reply([*messages, index], opening, _Position(previous_end, after), is_closed)

    def _anchor(self, text: str, position: int, gap: tuple[int, int]) -> tuple[str, int]:
        """A marker in the same gap of the template's own text as the position, and where the marker starts."""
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
            return (text.partition(previous)[2] if previous else text) if text and previous in text else None

        prompted, unprompted = self._renderer.attempt(history, prompt=True), self._renderer.attempt(history)
        prompt = following(prompted)
        # A template that ignores `add_generation_prompt` may have written the header already, or not at all.
        if prompt is not None and gap.startswith(prompt) and (prompted != unprompted or not gap[len(prompt) :].strip()):
            return len(prompt)
        # No generation prompt leads here, so the header is all that the template writes before any plain reply.
        reply, question = self._quirks.adapt([say("assistant", _PROBE), say("user", "Zu1")])
        texts = [
            self._renderer.attempt(history.with_messages([*history.messages, *more]))
            for more in ([reply], [reply, question])
        ]
        headers = [following(text.partition(_PROBE)[0]) for text in texts if _PROBE in text]
        lengths = [self._turns.shared_length(gap, header) for header in headers if header is not None]
        if not lengths:
            raise cannot_locate("a reply starts")
        return max(lengths)

    def _closer_length(self, chat: Chat, index: int, last: str, gap: str, next_role: str | None) -> tuple[int, bool]:
        """How much of the text after a message's last words belongs to it, and whether that ends the turn."""
        message = chat.messages[index]
        key = gap, message["role"], "tool_calls" in message, next_role
        if key not in self._closer_lengths:
            alone = (
                self._renderer.attempt(chat.with_messages(chat.messages[: index + 1]))
                if index + 1 < len(chat.messages)
                else last + gap
            )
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
        if next_role == "assistant" or not (earlier_closer and at_end):  # the turn goes on, or nothing ends it
            return len(gap[: self._turns.shared_length(gap, at_end)].rstrip()), next_role == "assistant"
        raise cannot_locate("a reply ends")


def _by_message(spans: Iterable[tuple[_Reply, _Span]]) -> dict[int, list[_Span]]:
    gathered: dict[int, list[_Span]] = {}
    for reply, span in spans:
        for index in reply.messages:
            gathered.setdefault(index, []).append(span)
    return gathered


def _with_calls_alone(chat: Chat, index: int) -> Chat:
    return chat.with_messages(
        [each | {"content": ""} if at == index else each for at, each in enumerate(chat.messages)]
    )
