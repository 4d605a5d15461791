"""Where the replies lie in a skeleton's text, stated so that it carries over to every row of that shape.

A position is a distance from the n-th marker, where markers are the template's own tags. If a row's text has the
same markers in the same order, its replies lie at the same distances from them.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from typing import NamedTuple, TypeVar

from tuning_data.encode.chat.quirks import AWKWARD_TEXT, REASONING_FIELDS, TemplateQuirks, past_reasoning, say
from tuning_data.encode.chat.renderer import Chat, Renderer
from tuning_data.encode.chat.skeleton import PLACEHOLDER, Placeholder, Skeleton
from tuning_data.encode.chat.stencil import Span, Stencil
from tuning_data.encode.chat.template_watcher import TemplateWatcher
from tuning_data.encode.chat.turns import TurnTags, any_of
from tuning_data.errors import BadRow
from tuning_data.read.messages import Message

_PROBE = "Zq0000qZ"

_Span = TypeVar("_Span")


@dataclass
class _Reply:
    """Text that the model writes in one go. It has several messages where the template runs them together."""

    messages: list[int]
    start: int
    end: int
    is_closed: bool
    opener: str  # the next turn's, where that is what ends this one
    placeholder: str  # one that it holds


class _Closing(NamedTuple):
    """The text after a message's last words that belongs to it."""

    length: int
    ends_turn: bool
    opener: str = ""


class _SkeletonText:
    """A rendered skeleton. Gap `n` is the template's own text before the n-th placeholder that is `found` in it."""

    def __init__(self, text: str, placeholders: dict[str, Placeholder]) -> None:
        self.text = text
        self.found = [match for match in PLACEHOLDER.finditer(text) if match[0] in placeholders]
        edges = [0, *(edge for match in self.found for edge in match.span()), len(text)]
        self.gaps = list(zip(edges[::2], edges[1::2]))

    def gap_around(self, position: int) -> tuple[int, int]:
        return self.gaps[bisect_right(self.gaps, position, key=itemgetter(0)) - 1]

    def gap_text(self, number: int) -> str:
        return self.text[slice(*self.gaps[number])]


@dataclass
class ReplyMap:
    """Where the replies lie in every row of one shape, and what the template leaves out of such a row."""

    markers: frozenset[str]
    pattern: re.Pattern[str]
    sequence: list[str]  # the markers, in the order of the text
    spans: dict[int, list[Span]]  # by message
    typed: list[int]  # the edges at which typed control tokens start
    lost: list[Placeholder]  # the placeholders that the template left out
    is_plain: bool  # only messages of text without tags, and no tools
    is_as_wanted: bool  # the template takes the messages as they are
    own_length: int  # of the text, less its placeholders
    unclosed: set[int]  # the replies that no token ends
    openers: dict[int, str]  # by reply, the opener of the next turn, where that is what ends it
    joined: list[set[int]]  # replies that the template runs together, and that share a span
    stencil: Stencil | None

    def edges(self, text: str) -> list[int] | None:
        """0, the start and end of each marker, and the text's length; or None if the markers are not these."""
        pieces = self.pattern.split(text)
        return list(accumulate(map(len, pieces), initial=0)) if pieces[1::2] == self.sequence else None


def cannot_locate(what: str) -> BadRow:
    return BadRow(
        f"cannot tell where {what} in the chat template's text, so the loss mask cannot be built. "
        "Fix the row, or set another `chat_template`."
    )


class ReplyFinder:
    """Renders a skeleton, and works out its `ReplyMap`."""

    def __init__(self, renderer: Renderer, quirks: TemplateQuirks, turns: TurnTags, *, answers_only: bool) -> None:
        """With `answers_only`, a reply starts after its reasoning."""
        self._renderer = renderer
        self._quirks = quirks
        self._turns = turns
        self._answers_only = answers_only
        self._watcher = TemplateWatcher(renderer)
        # Long conversations rarely share a shape, but their turns do.
        self._header_lengths: dict[tuple[object, ...], int] = {}
        self._answer_openings: dict[tuple[object, ...], str] = {}
        self._closings: dict[tuple[object, ...], _Closing] = {}
        self._anchor_in_gap = lru_cache(maxsize=1024)(self._find_anchor)

    def find(self, skeleton: Skeleton, prompt: bool, *, by_reference: bool) -> ReplyMap:
        """Without `by_reference`, the fast renderer may render the skeleton."""
        chat, rendered = self._rendered(skeleton.chat, skeleton, prompt, by_reference)
        if skeleton.filled:
            filled_chat, filled = self._rendered(skeleton.filled, skeleton, prompt, by_reference)
            replies = [_carried_over(each, filled, rendered) for each in self._replies(skeleton, filled_chat, filled)]
        else:
            replies = list(self._replies(skeleton, chat, rendered))
        text, found = rendered.text, rendered.found
        anchors = {
            position: self._anchor(rendered, position) for each in replies for position in (each.start, each.end)
        }
        markers = self._turns.control | {marker for marker, _ in anchors.values() if marker}
        pattern = _splitting_at(markers)
        pieces = pattern.split(text)
        edges = list(accumulate(map(len, pieces), initial=0))

        def relative(position: int) -> tuple[int, int]:
            anchor = anchors[position][1]
            edge = bisect_left(edges, anchor) if anchor < len(text) else len(edges) - 1
            if edges[edge] != anchor:
                raise cannot_locate("a reply starts or ends")
            return edge, position - anchor

        shown = {match[0] for match in found}
        return ReplyMap(
            markers=markers,
            pattern=pattern,
            sequence=pieces[1::2],
            spans=_by_message((each, Span(*relative(each.start), *relative(each.end))) for each in replies),
            typed=[
                bisect_right(edges, match.end()) - 1
                for match in found
                if skeleton.placeholders[match[0]].before_control
            ],
            lost=[
                placeholder
                for name, placeholder in skeleton.placeholders.items()
                if name not in shown and placeholder.is_needed
            ],
            is_plain=skeleton.is_plain,
            is_as_wanted=chat.messages == skeleton.chat.messages,
            own_length=len(text) - sum(len(match[0]) for match in found),
            unclosed={each.messages[-1] for each in replies if not each.is_closed},
            openers={each.messages[-1]: each.opener for each in replies if each.opener},
            joined=[set(each.messages) for each in replies if len(each.messages) > 1],
            stencil=self._stencil(skeleton, chat, prompt, text, found, replies) if skeleton.is_plain else None,
        )

    def _rendered(self, chat: Chat, skeleton: Skeleton, prompt: bool, by_reference: bool) -> tuple[Chat, _SkeletonText]:
        chat = chat.with_messages(self._quirks.adapt(chat.messages))
        text = self._renderer.reference(chat, prompt) if by_reference else self._renderer.render(chat, prompt)[0]
        return chat, _SkeletonText(text, skeleton.placeholders)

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
        placeholders, holes = tuple(skeleton.placeholders), [match.span() for match in found]
        # Messages that touch could spell a control token between them.
        if tuple(match[0] for match in found) != placeholders or any(a[1] == b[0] for a, b in pairwise(holes)):
            return None
        conditions = self._watcher.conditions(chat, prompt, text)
        if conditions is None:
            return None
        conditions.words -= self._turns.tags  # a plain message holds none
        spans = _by_message((each, (each.start, each.end)) for each in replies)
        stencil = Stencil(text, holes, spans, conditions)
        # Watching shows where a template branches, and this whether it changes all text alike, as by escaping.
        awkward = tuple(f"{name}{AWKWARD_TEXT}{name}" for name in placeholders)
        messages = [say(message["role"], content) for message, content in zip(skeleton.chat.messages, awkward)]
        expected = self._renderer.attempt(chat.with_messages(self._quirks.adapt(messages)), prompt)
        return stencil if stencil.fill(placeholders) == text and stencil.fill(awkward) == expected else None

    def _replies(self, skeleton: Skeleton, chat: Chat, rendered: _SkeletonText) -> Iterator[_Reply]:
        """In the order of the text. A template may put a call's result within a reply, which then has two."""
        found = rendered.found
        placeholders = [skeleton.placeholders[match[0]] for match in found]
        firsts = sorted({match[0]: at for at, match in reversed(list(enumerate(found)))}.values())
        runs = [(index, list(run)) for index, run in groupby(firsts, lambda at: placeholders[at].message) if index >= 0]
        owners = [index for index, _ in runs]
        previous_end = 0
        unfinished: tuple[list[int], int] | None = None
        for number, (index, run) in enumerate(runs):
            is_reply = chat.messages[index]["role"] == "assistant"
            is_asked_for = skeleton.chat.messages[index].get("train") and placeholders[run[0]].kind != "filler"
            if not (is_reply or is_asked_for):
                continue
            start = found[run[0]].start()
            if is_reply and index not in owners[:number] and not unfinished:
                start = self._start(chat, index, rendered, run[0])
                if self._answers_only:
                    answer = next((at for at in run if placeholders[at].kind != "reasoning"), None)
                    if answer is None:
                        continue
                    start = max(start, self._answer_start(chat, index, rendered, answer, start))
            messages, start = unfinished or ([], max(start, previous_end))
            next_role = chat.messages[owners[number + 1]]["role"] if number + 1 < len(runs) else None
            last, after = found[run[-1]], rendered.gap_text(run[-1] + 1)
            if not after and next_role == "assistant" and is_reply:
                unfinished = [*messages, index], start
                continue
            alone = _with_calls_alone(chat, index) if index in owners[number + 1 :] else chat
            closing = self._closing(alone, index, last[0], after, next_role)
            previous_end, unfinished = last.end() + closing.length, None
            yield _Reply([*messages, index], start, previous_end, closing.ends_turn, closing.opener, last[0])

    def _anchor(self, rendered: _SkeletonText, position: int) -> tuple[str, int]:
        """A marker in the same gap as the position, and where the marker starts."""
        text, (start, stop) = rendered.text, rendered.gap_around(position)
        marker, distance = self._anchor_in_gap(text[start:position], text[position:stop], start == 0, stop == len(text))
        return marker, position + distance

    def _find_anchor(self, before: str, after: str, is_first_gap: bool, is_last_gap: bool) -> tuple[str, int]:
        """The marker, and its distance from the position that parts the gap into `before` and `after`."""
        if found := self._turns.landmarks(before):
            return found[-1][0], found[-1].start() - len(before)
        if is_last_gap:
            return "", len(after)
        if found := self._turns.landmarks(after):
            return found[0][0], found[0].start()
        if is_first_gap:
            return "", -len(before)
        raise cannot_locate("one message ends and the next starts")

    def _start(self, chat: Chat, index: int, rendered: _SkeletonText, gap: int) -> int:
        """Past the header, which is given to the model and not written by it."""
        key = _gap_key(chat, index, text := rendered.gap_text(gap))
        if key not in self._header_lengths:
            previous = rendered.found[gap - 1][0] if gap else ""
            self._header_lengths[key] = self._measure_header(chat.with_messages(chat.messages[:index]), previous, text)
        return rendered.gaps[gap][0] + self._header_lengths[key]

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
        texts = [self._continued(history, *more) for more in ([reply], [reply, question])]
        headers = [following(text.partition(_PROBE)[0]) for text in texts if _PROBE in text]
        lengths = [self._turns.shared_length(gap, header) for header in headers if header is not None]
        if not lengths:
            raise cannot_locate("a reply starts")
        return max(lengths)

    def _answer_start(self, chat: Chat, index: int, rendered: _SkeletonText, gap: int, reply_start: int) -> int:
        """Past the reasoning, and past what the template writes before any answer, such as an empty block."""
        start, stop = rendered.gaps[gap]
        start = max(start, reply_start)
        if (answer := past_reasoning(rendered.text, start, stop)) > start:
            return answer
        key = _gap_key(chat, index, text := rendered.gap_text(gap))
        if key not in self._answer_openings:
            self._answer_openings[key] = self._measure_answer_opening(chat, index, rendered.found[gap][0])
        if not text.endswith(self._answer_openings[key]):
            raise cannot_locate("a reply's answer starts")
        return stop - len(self._answer_openings[key])

    def _measure_answer_opening(self, chat: Chat, index: int, first: str) -> str:
        """What precedes the answer's `first` placeholder and would not precede plain text, such as a call's tag."""
        answer = {key: value for key, value in chat.messages[index].items() if key not in REASONING_FIELDS}
        (plain,) = self._quirks.adapt([say("assistant", _PROBE)])
        history = chat.with_messages(chat.messages[:index])
        own, usual = (
            PLACEHOLDER.split(self._continued(history, message).partition(placeholder)[0])[-1]
            for message, placeholder in ((answer, first), (plain, _PROBE))
        )
        return own[self._turns.shared_length(own, usual) :]

    def _continued(self, history: Chat, *messages: Message) -> str:
        return self._renderer.attempt(history.with_messages([*history.messages, *messages]))

    def _closing(self, chat: Chat, index: int, last: str, gap: str, next_role: str | None) -> _Closing:
        message = chat.messages[index]
        key = gap, message["role"], "tool_calls" in message, next_role
        if key not in self._closings:
            alone = (
                self._renderer.attempt(chat.with_messages(chat.messages[: index + 1]))
                if index + 1 < len(chat.messages)
                else last + gap
            )
            self._closings[key] = self._measure_closing(alone.partition(last)[2], gap, next_role)
        return self._closings[key]

    def _measure_closing(self, at_end: str, gap: str, next_role: str | None) -> _Closing:
        """`at_end` is what follows the message when it is the last."""
        earlier_closer, last_closer = self._turns.closers
        at_end = PLACEHOLDER.split(at_end)[0]
        if last_closer and last_closer in at_end:
            at_end = at_end[: at_end.rindex(last_closer) + len(last_closer)]
        at_end = at_end.rstrip()
        if not last_closer:  # the token that opens the next turn is what ends this one
            length = len(at_end) if gap.startswith(at_end) else self._turns.shared_length(gap, at_end)
            opener = self._turns.opening_token_length(gap[length:])
            return _Closing(length + opener, bool(opener), gap[length : length + opener])
        if at_end and gap.startswith(at_end):
            return _Closing(len(at_end), True)
        if ends := [
            gap.index(closer) + len(closer) for closer in (earlier_closer, last_closer) if closer and closer in gap
        ]:
            return _Closing(min(ends), True)
        if next_role == "assistant" or not (earlier_closer and at_end):  # the turn goes on, or nothing ends it
            return _Closing(len(gap[: self._turns.shared_length(gap, at_end)].rstrip()), next_role == "assistant")
        raise cannot_locate("a reply ends")


@lru_cache(maxsize=256)
def _splitting_at(markers: frozenset[str]) -> re.Pattern[str]:
    return re.compile(f"({any_of(markers)})")


def _gap_key(chat: Chat, index: int, gap: str) -> tuple[object, ...]:
    """What a measurement of the gap before a reply depends on."""
    return gap, index and chat.messages[index - 1]["role"], bool(chat.tools), repr(chat.kwargs)


def _carried_over(reply: _Reply, source: _SkeletonText, target: _SkeletonText) -> _Reply:
    """The same reply in another rendering, which must have all of its text."""
    shift = target.text.find(reply.placeholder) - source.text.index(reply.placeholder)
    start, end = reply.start + shift, reply.end + shift
    if start < 0 or target.text[start:end] != source.text[reply.start : reply.end]:
        raise cannot_locate("a reply beside an empty message lies")
    return replace(reply, start=start, end=end)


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
