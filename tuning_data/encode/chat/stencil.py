"""A skeleton's text with its placeholders cut out. Filling it in spares a plain conversation the template."""

import re
from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

from tuning_data.encode.chat.template_watcher import Conditions
from tuning_data.encode.chat.turns import any_of


class Span(NamedTuple):
    """A reply's start and end, each as a distance in characters from an edge that can be found in any row's text.

    In a rendered text, the edges are those of its markers. In a stencil, edge `n` is the length of the first `n` texts.
    """

    start_edge: int
    start_distance: int
    end_edge: int
    end_distance: int


class Stencil:
    """Makes a conversation's text by putting its messages' texts between the template's own.

    `holes` are where each message's placeholder lies in `text`, and `spans` where each reply does.
    """

    def __init__(
        self,
        text: str,
        holes: Sequence[tuple[int, int]],
        spans: dict[int, list[tuple[int, int]]],
        conditions: Conditions,
    ) -> None:
        edges = [0, *(edge for hole in holes for edge in hole), len(text)]
        self._format = "%s".join(text[start:stop].replace("%", "%%") for start, stop in zip(edges[::2], edges[1::2]))
        self._search = re.compile(any_of(conditions.words)).search if conditions.words else None
        self._trimmed = "".join(conditions.trimmed)

        def place(position: int) -> tuple[int, int]:
            """How many contents precede it, and how much of the template's own text."""
            before = [stop - start for start, stop in holes if stop <= position]
            return len(before), position - sum(before)

        self.spans = {index: [Span(*place(start), *place(stop)) for start, stop in own] for index, own in spans.items()}
        self.all_replies = [place(position) for own in spans.values() for span in own for position in span]

    def fill(self, contents: tuple[str, ...]) -> str | None:
        """None if the template might treat one of these contents otherwise than a placeholder."""
        if self._search and any(map(self._search, contents)):
            return None
        if self._trimmed and tuple(map(str.strip, contents, repeat(self._trimmed))) != contents:
            return None
        return self._format % contents
