"""Which of a row's columns are which of ours."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from tuning_data.config import COLUMN_ALIASES, COLUMNS, MESSAGE_KEYS, DatasetConfig
from tuning_data.errors import BadRow, show
from tuning_data.media import MEDIA_COLUMNS
from tuning_data.read.api_rows import with_messages
from tuning_data.read.columns import find_column, is_list_of_messages, plain_name
from tuning_data.read.nested_columns import NestedColumns
from tuning_data.read.shards import Record

# The column that tells each format. A row is read by the first of these that it has and the stage can use.
_TELLING_COLUMNS = {
    "pretokenized": "input_ids",
    "messages": "messages",
    "sharegpt": "messages",
    "alpaca": "instruction",
    "prompt_completion": "prompt",
    "segments": "segments",
    "text": "text",
}
_TELLING = frozenset(_TELLING_COLUMNS.values())
# A row may lack these although `columns` maps them.
_OPTIONAL = {
    *("input", "history", "system", "tools", "margin", "chat_template_kwargs", "documents"),
    *MEDIA_COLUMNS,
}
NEEDED = _TELLING | {"completion", "output", "chosen", "rejected", "label"}  # by a format that reads them
_MAX_KNOWN = 256
ALPACA_ALIASES = {"prompt": "instruction", "query": "input", "context": "input", "completion": "output"}

# Other tools' names for `chosen` and `rejected`. Most are everyday words, so they count only as a pair,
# and only in a row that has nothing else to train.
_PAIRS = (
    *((f"chosen_{word}", f"rejected_{word}") for word in ("response", "messages", "answer", "output", "completion")),
    *((f"{word}_chosen", f"{word}_rejected") for word in ("response", "text")),
    ("preferred_output", "non_preferred_output"),
    ("preferred", "dispreferred"),
    ("preferred", "rejected"),
    ("accepted", "rejected"),
)
_TRAINED_COLUMNS = "completion", "output", "label", "text", "segments", "input_ids"
_REJECTED_ALONE = "rejected_response", "rejected_messages"  # the row's own reply is then the chosen one
# Names that mean other things too, and so count only in a row that has no telling column.
_CONVERSATIONS = "contents", "items"
_QUESTIONS = "question", "query"
_BESIDE_A_GUESS = {
    "system": ("system_prompt", "system_instruction"),
    "output": ("answer",),
}
_OTHER_SPELLINGS = (*_QUESTIONS, "answer", *_REJECTED_ALONE, *(name for pair in _PAIRS for name in pair))


def known_names(config: DatasetConfig) -> set[str]:
    """The plain names of the columns that could be read, by which a header is known."""
    mapped = [part for name in config.columns.values() if name for part in (name, name.split(".")[0])]
    return set(map(plain_name, (*COLUMNS, *COLUMN_ALIASES, *_OTHER_SPELLINGS, *mapped)))


class Found(dict[str, Any]):
    """A row's values under our names. It knows the row's own names, and which values were used to make a record."""

    __slots__ = "theirs", "used"
    theirs: dict[str, str]
    used: list[str]

    def use(self, name: str, default: Any = None) -> Any:
        self.used.append(name)
        return self.get(name, default)


class _Match(NamedTuple):
    names: dict[str, str]  # ours to the row's, for each column that the format reads
    left_unread: frozenset[str]  # the row's names that the recipe sets to null
    is_told: bool


class ColumnNames:
    """Matches a row's columns to our names, by the dataset's `columns` and `format` and by the usual spellings."""

    def __init__(self, config: DatasetConfig) -> None:
        given = {ours: theirs for ours, theirs in config.columns.items() if ours not in MESSAGE_KEYS}
        self._mapped = {ours: theirs for ours, theirs in given.items() if theirs}
        self.unread = given.keys() - self._mapped.keys()
        self._unknown_nulls = {plain_name(name) for name in self.unread if name not in COLUMNS}
        # To set `format`, or to map a format's telling column, rules out the other formats.
        self._chosen = (
            {_TELLING_COLUMNS[config.format]} if config.format in _TELLING_COLUMNS else _TELLING & self._mapped.keys()
        )
        self._nulls = self.unread | ({"query", "context"} if "input" in self.unread else set())
        self._hidden = self._nulls | (_TELLING - self._chosen if self._chosen else set())
        self.dotted = {theirs: ours not in _OPTIONAL for ours, theirs in self._mapped.items() if "." in theirs}
        self.nested = NestedColumns(self.dotted) if self.dotted else None
        self._known: dict[tuple[str, ...], _Match] = {}

    def find(self, row: Record) -> tuple[Found, Record]:
        """Also the row, which is another if it was a request to an API."""
        match = self._known.get(tuple(row)) or self._matched(row)
        names = match.names
        if not match.is_told:
            if "input" in names and (request := with_messages(row, names["input"], names.get("output", ""))):
                return self.find(request)
            names = self._guessed(names, row, match.left_unread)
        found = Found()
        found.theirs, found.used = names, []
        for ours, theirs in names.items():
            if row[theirs] is not None:
                found[ours] = row[theirs]
        return found, row

    def left_unread(self, row: Record) -> frozenset[str]:
        return self._matched(row).left_unread

    def _matched(self, row: Record) -> _Match:
        columns = tuple(row)
        if columns not in self._known:
            if len(self._known) >= _MAX_KNOWN:
                self._known.clear()
            self._known[columns] = self._match(columns)
        return self._known[columns]

    def _match(self, columns: tuple[str, ...]) -> _Match:
        names = self._find_mapped(columns)
        nulled = {column for column in columns if plain_name(column) in self._unknown_nulls}
        rest = [column for column in columns if column not in names.values() and column not in nulled]
        for spelling in (*COLUMNS, *COLUMN_ALIASES, "query", "context"):
            if (ours := COLUMN_ALIASES.get(spelling, spelling)) not in names and (name := find_column(rest, spelling)):
                names[ours] = name
        if "chosen" not in names and names.keys().isdisjoint(_TRAINED_COLUMNS):
            names |= _find_pair(rest)
        if "rejected" not in names and (name := _first_of(rest, _REJECTED_ALONE)):
            names["rejected"] = name
        if "instruction" in (self._chosen or names.keys() - self.unread):
            self._rename_for_alpaca(names)
        read = {ours: theirs for ours, theirs in names.items() if ours not in self._hidden}
        nulled |= {theirs for ours, theirs in names.items() if ours in self._nulls}
        return _Match(read, frozenset(nulled), not _TELLING.isdisjoint(read))

    def _find_mapped(self, columns: tuple[str, ...]) -> dict[str, str]:
        names = {}
        for ours, theirs in self._mapped.items():
            if name := find_column(columns, theirs):
                names[ours] = name
            elif ours not in _OPTIONAL:
                raise BadRow(
                    f"`columns` names {show(theirs)}, but the row has {show(list(columns))}. Check the name, and that "
                    "each entry reads `standard_name: your_column`."
                )
        return names

    def _rename_for_alpaca(self, names: dict[str, str]) -> None:
        for alias, ours in ALPACA_ALIASES.items():
            if alias in names and (ours not in names or (alias in self._mapped and ours not in self._mapped)):
                names[ours] = names.pop(alias)

    def _guessed(self, names: dict[str, str], row: Record, left_unread: frozenset[str]) -> dict[str, str]:
        """For a row with no telling column: a conversation or a question under another name."""
        columns = [name for name, value in row.items() if value is not None and name not in left_unread]
        chosen = row.get(names.get("chosen", ""))
        if isinstance(chosen, list) and len(chosen) > 1:  # the sides hold the prompt
            return names
        conversation = _first_of([name for name in columns if is_list_of_messages(row[name])], _CONVERSATIONS)
        question = _first_of(columns, _QUESTIONS if chosen is None else (*_QUESTIONS, "input"))
        telling, name = ("messages", conversation) if conversation else ("instruction", question)
        if not name or telling in self._hidden:
            return names
        guessed = {ours: theirs for ours, theirs in names.items() if theirs != name} | {telling: name}
        if telling == "instruction":
            self._rename_for_alpaca(guessed)
        for ours, spellings in _BESIDE_A_GUESS.items():
            if ours not in guessed and (name := _first_of(columns, spellings)):
                guessed[ours] = name
        return {ours: theirs for ours, theirs in guessed.items() if ours not in self._hidden}


def _find_pair(columns: list[str]) -> dict[str, str]:
    for spellings in _PAIRS:
        chosen, rejected = (find_column(columns, spelling) for spelling in spellings)
        if chosen and rejected:
            return {"chosen": chosen, "rejected": rejected}
    return {}


def _first_of(columns: list[str], spellings: Iterable[str]) -> str | None:
    return next(filter(None, (find_column(columns, spelling) for spelling in spellings)), None)
