"""Which of a row's columns are which of ours."""

from tuning_data.config import COLUMN_ALIASES, COLUMNS, MESSAGE_KEYS, DatasetConfig
from tuning_data.errors import BadRow, show
from tuning_data.read.columns import find_column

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
# A row may lack these although `columns` maps them.
_OPTIONAL = {
    *("input", "history", "system", "tools", "margin", "chat_template_kwargs", "documents"),
    *("images", "videos", "audios"),
}
_MAX_KNOWN = 256
ALPACA_ALIASES = {"prompt": "instruction", "query": "input", "context": "input", "completion": "output"}


class ColumnNames:
    """Matches a row's columns to our names, by the dataset's `columns` and `format` and by the usual spellings."""

    def __init__(self, config: DatasetConfig) -> None:
        given = {ours: theirs for ours, theirs in config.columns.items() if ours not in MESSAGE_KEYS}
        self._mapped = {ours: theirs for ours, theirs in given.items() if theirs}
        self.unread = given.keys() - self._mapped.keys()
        telling = set(_TELLING_COLUMNS.values())
        # To set `format`, or to map a format's telling column, rules out the other formats.
        self._chosen = (
            {_TELLING_COLUMNS[config.format]} if config.format in _TELLING_COLUMNS else telling & self._mapped.keys()
        )
        self._hidden = self.unread | (telling - self._chosen if self._chosen else set())
        if "input" in self._hidden:
            self._hidden |= {"query", "context"}
        self._known: dict[tuple[str, ...], list[tuple[str, str]]] = {}

    def pairs(self, columns: tuple[str, ...]) -> list[tuple[str, str]]:
        """Our name and the row's, for each column that the format reads."""
        if columns not in self._known:
            if len(self._known) >= _MAX_KNOWN:
                self._known.clear()
            self._known[columns] = self._match(columns)
        return self._known[columns]

    def _match(self, columns: tuple[str, ...]) -> list[tuple[str, str]]:
        names = self._find_mapped(columns)
        rest = [column for column in columns if column not in names.values()]
        for spelling in (*COLUMNS, *COLUMN_ALIASES, "query", "context"):
            if (ours := COLUMN_ALIASES.get(spelling, spelling)) not in names and (name := find_column(rest, spelling)):
                names[ours] = name
        if "instruction" in (self._chosen or names.keys() - self.unread):
            self._rename_for_alpaca(names)
        return [(ours, theirs) for ours, theirs in names.items() if ours not in self._hidden]

    def _find_mapped(self, columns: tuple[str, ...]) -> dict[str, str]:
        names = {}
        for ours, theirs in self._mapped.items():
            if name := find_column(columns, theirs):
                names[ours] = name
            elif ours not in _OPTIONAL:
                raise BadRow(f"`columns` names {show(theirs)}, but the row has {show(list(columns))}.")
        return names

    def _rename_for_alpaca(self, names: dict[str, str]) -> None:
        for alias, ours in ALPACA_ALIASES.items():
            if alias in names and (ours not in names or (alias in self._mapped and ours not in self._mapped)):
                names[ours] = names.pop(alias)
