"""`overflow: split`: a long conversation as several *excerpts*, which between them train each reply once.

An excerpt has the system prompt, some history, and the next replies to be trained, and it ends with the last of those.
A *turn* is a question with all that follows it up to the next, and a *step* is a reply with the results of its calls.
History is whole turns. Where not even the reply's own turn fits, it is that turn's question and latest steps.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from tuning_data.read.messages import Message, has_calls


class Excerpt(NamedTuple):
    """Both are indices into the whole conversation."""

    messages: list[int]
    trained: list[int]


class Splitter:
    """Splits one conversation. `length` gives an excerpt's tokens."""

    def __init__(self, messages: list[Message], limit: int, length: Callable[[Excerpt], int]) -> None:
        self._messages, self._limit, self._length = messages, limit, length
        self._system = len(list(takewhile(lambda message: message["role"] in ("system", "developer"), messages)))
        later = range(self._system + 1, len(messages))
        self._turns = [self._system, *(at for at in later if _opens_turn(messages, at))]
        self._steps = [at for at in later if _is_reply(messages[at]) and not has_calls(messages[at - 1])]

    def excerpts(self, trained: list[int]) -> Iterator[Excerpt]:
        """In order. A reply that does not fit with the least history gets an excerpt that is too long."""
        while trained:
            yield (excerpt := self._next(trained))
            trained = trained[len(excerpt.trained) :]

    def _next(self, pending: list[int]) -> Excerpt:
        question, starts = self._starts(pending[0])

        def excerpt(history: int, replies: int) -> Excerpt:
            start, stop = starts[history], pending[replies - 1] + 1
            kept = [*range(self._system), *(question if start > question.start else ()), *range(start, stop)]
            return Excerpt(kept[: bisect_left(kept, stop)], pending[:replies])

        @cache
        def length(history: int, replies: int) -> int:
            return self._length(excerpt(history, replies))

        if (least := length(0, 1)) > self._limit:
            return excerpt(0, 1)
        # Half of the spare room goes to further replies. All of it would leave the first with no history, and none
        # would make a row for each reply.
        replies = _last_true(1, len(pending), lambda count: length(0, count) <= (least + self._limit) // 2)
        history = _last_true(0, len(starts) - 1, lambda more: length(more, replies) <= self._limit)
        replies = _last_true(replies, len(pending), lambda count: length(history, count) <= self._limit)
        # To end with an answer, where there is one, keeps each call with its result.
        answers = [count for count in range(1, replies + 1) if not has_calls(self._messages[pending[count - 1]])]
        if answers and answers[-1] < replies < len(pending):
            replies = answers[-1]
            history = _last_true(history, len(starts) - 1, lambda more: length(more, replies) <= self._limit)
        return excerpt(history, replies)

    def _starts(self, reply: int) -> tuple[range, list[int]]:
        """The messages of the reply's question, and where its history may start, from the latest to the earliest."""
        turns = self._turns[: max(bisect_right(self._turns, reply), 1)]
        steps = self._steps[bisect_right(self._steps, turns[-1]) : bisect_right(self._steps, reply)]
        # A reply needs the step before its own, whose results it goes by. To start at the first is to keep them all.
        return range(turns[-1], steps[0] if steps else turns[-1]), [*reversed(steps[1:-1]), *reversed(turns)]


def _is_reply(message: Message) -> bool:
    return message["role"] == "assistant"


def _opens_turn(messages: list[Message], at: int) -> bool:
    """Some data gives results the user's role, and a user may speak before the results are in."""
    message, previous = messages[at], messages[at - 1]
    is_result = message["role"] == "tool" or str(message.get("content")).startswith("<tool_response>")
    is_awaited = has_calls(previous) or (at + 1 < len(messages) and messages[at + 1]["role"] == "tool")
    return previous["role"] in ("assistant", "tool") and not (_is_reply(message) or is_result or is_awaited)


def _last_true(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """It holds at `low`. Steps double, so that no excerpt much longer than a row is ever rendered."""
    step = 1
    while low + step <= high and holds(low + step):
        low, step = low + step, step * 2
    return low + bisect_left(range(low + 1, min(low + step, high + 1)), True, key=lambda each: not holds(each))
