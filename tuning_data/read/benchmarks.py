"""The sources under `decontaminate`, and which training records quote them."""

import logging
import re
from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from itertools import compress, islice
from typing import Any, NamedTuple

import numpy as np

from tuning_data.config import DatasetConfig
from tuning_data.errors import BadRow, DataError, printable
from tuning_data.hashing import digest
from tuning_data.media import MEDIA_COLUMNS
from tuning_data.ranks import is_main_process
from tuning_data.read.handlers import Handler
from tuning_data.read.nested_columns import opened
from tuning_data.read.passages import SHORTEST_QUOTE, Passages, have_passages
from tuning_data.read.rows import ReadRow, RowReader
from tuning_data.read.shards import Codec, Record
from tuning_data.read.sources import Source
from tuning_data.read.words import Words

logger = logging.getLogger(__name__)

# Of a message or its parts. Left out, they let a quote run on from one message or part into the next.
_NOT_TEXT = frozenset({"role", "type", "image"})
_LINE_OR_ROW = r"(:\d+)?(, row \d+)?$"
_IDS = "input_ids", "chosen_ids", "rejected_ids"
_SPELLS_OUT_TEXTS = re.compile(r"""[\[{][\s\[{]*["']""")


class Match(NamedTuple):
    place: str  # of the benchmark's row
    words: str


class Benchmarks:
    """All texts of some sources. `content` stands for which rows are dropped, and `digest` for the places too."""

    def __init__(self, entries: Sequence[DatasetConfig], tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        rows = [list(_rows(entry, tokenizer)) for entry in entries]
        self._places = [place for own in rows for place, texts in own for _ in texts]
        self._known = words, weights = Words.weighed([text for own in rows for _, texts in own for text in texts])
        self.content = digest(words.letters, words.edges.astype("<i8", copy=False).data, weights.data)
        self.digest = digest(self.content, self._places)
        usable = set(compress(self._places, have_passages(words, weights).tolist()))
        for entry, own in zip(entries, rows):
            _warn_of_short_rows(entry, [place for place, _ in own if place not in usable], len(own))

    @cached_property
    def _passages(self) -> Passages:
        """A start that finds every shard in the cache needs none."""
        return Passages(*self._known)

    def warm_up(self) -> None:
        """Make what forked workers should share."""
        _ = self._passages

    def matches(self, records: Sequence[Record]) -> dict[int, Match]:
        """By their positions, for the records that quote a benchmark."""
        quotes = self._passages.quotes_in(list(map(self._text_of, records)))
        return {at: Match(self._places[text], words) for at, (text, words) in quotes.items()}

    def _text_of(self, record: Record) -> str:
        if "prompt" not in record and not record.keys().isdisjoint(_IDS):
            return "\n".join(self._tokenizer.decode(record[name]) for name in _IDS if name in record)
        texts = _texts_in([value for name, value in record.items() if name not in MEDIA_COLUMNS], _NOT_TEXT)
        if isinstance(record.get("prompt"), str) and isinstance(record.get("rejected"), str):
            texts += record["prompt"], record["rejected"]  # it too goes on from the prompt, perhaps within a sentence
        return "\n".join(texts)


def _texts_in(row: Record | list[Any], skipped: Container[str] = ()) -> list[str]:
    """A text that spells out JSON counts as it is and by its own texts, whose escapes would hide a quote."""
    texts = []
    pending: list[Any] = [row]
    while pending:
        if isinstance(value := pending.pop(), str):
            texts.append(value)
            if _SPELLS_OUT_TEXTS.match(value) and (inner := opened(value)) is not value:
                pending.append(inner)
        elif isinstance(value, dict):
            for key in reversed(value):
                if key not in skipped:
                    pending.append(value[key])
        elif isinstance(value, list | tuple | np.ndarray):
            pending.extend(reversed(value))
    return texts


def _rows(entry: DatasetConfig, tokenizer: Any) -> Iterator[tuple[str, list[str]]]:
    """The place and the texts of each row that the entry's handlers leave."""
    read = RowReader(list(map(Handler.from_entry, entry.handlers)), tokenizer)
    bad_rows, seen = [], set[str]()
    for place, codec, raw in islice(_raw_rows(entry), entry.max_samples):
        for outcome in read.outcomes(codec, raw):
            if isinstance(outcome, ReadRow):
                # A table without a header has its first row as the names of its columns.
                if names := [str(name) for name in outcome.record if name not in seen]:
                    seen.update(outcome.record)
                    if have_passages(*Words.weighed(names)).any():
                        yield f"{re.sub(_LINE_OR_ROW, '', place)}, header", names
                yield place, _texts_in(outcome.record)
            elif isinstance(outcome, BadRow):
                bad_rows.append(printable(f"{place}: {outcome}"))
                if entry.on_bad_row == "error":
                    raise DataError(f"{bad_rows[0]} To decontaminate without such rows, set `on_bad_row: skip`.")
    if bad_rows:
        _warn(
            entry,
            f"has {len(bad_rows):,} bad rows, which are not searched for in the training data. The first is "
            f"{bad_rows[0]}",
        )


def _raw_rows(entry: DatasetConfig) -> Iterator[tuple[str, Codec, Any]]:
    for shard in (shard for part in Source.find(entry).parts() for shard in part.shards()):
        shard.first_line, shard.seek = shard.count_first_line(), None  # once, and not for each row
        for at, (line, raw) in enumerate(shard.rows):
            yield shard.place(at, line), shard.codec, raw


def _warn_of_short_rows(entry: DatasetConfig, places: list[str], rows: int) -> None:
    too_short = f"no text of {SHORTEST_QUOTE} words or more"
    if len(places) == rows:
        _warn(entry, f"has {too_short}, so it drops nothing. Check its `path` and `handlers`.")
    elif places:
        _warn(
            entry,
            f"has {too_short} in {len(places):,} of its {rows:,} rows, such as {places[0]}. Those rows are too short "
            "to search for, so they drop nothing.",
        )


def _warn(entry: DatasetConfig, fault: str) -> None:
    if is_main_process():
        logger.warning("The benchmark %r under `decontaminate` %s", entry.name, printable(fault))
