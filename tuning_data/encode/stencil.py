"""A skeleton's text with its placeholders cut out. Filling it in spares a plain conversation the template."""

import re
from collections.abc import Sequence
from itertools import repeat

from tuning_data.encode.turns import any_of
from tuning_data.encode.watch import Conditions


class Stencil:
    """`holes` are where each message's placeholder lies in `text`, and `spans` the trained stretches by message."""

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

        self.spans = {index: [(*place(start), *place(stop)) for start, stop in own] for index, own in spans.items()}

    def fill(self, contents: tuple[str, ...]) -> str | None:
        """None if the template might treat one of these contents otherwise than a placeholder."""
        if self._search and any(map(self._search, contents)):
            return None
        if self._trimmed and tuple(map(str.strip, contents, repeat(self._trimmed))) != contents:
            return None
        return self._format % contents
