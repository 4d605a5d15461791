"""The errors that users see. Each says where, what and how to fix it."""

import difflib
import reprlib
from collections.abc import Iterable


class TuningDataError(Exception):
    """A user's mistake: commands print it without a traceback."""


class ConfigError(TuningDataError, ValueError):
    """The recipe is wrong, or does not suit the tokenizer, model or trainer.

    >>> DataConfig(datasets=["chats.jsonl"], max_lenght=512)
    Traceback (most recent call last):
    tuning_data.errors.ConfigError: Unknown key 'max_lenght'. Did you mean 'max_length'?
    """


class DataError(TuningDataError, ValueError):
    """The data cannot be read or used as it is.

    >>> rows = [{"text": "A note."}, {"txet": "A tag."}]
    >>> DataModule({"datasets": [rows]}, tokenizer).prepare()
    Traceback (most recent call last):
    tuning_data.errors.DataError: ...row 2: the columns ['txet'] do not match any known format...
    """


class BadRow(Exception):
    """One row cannot be used. Whoever knows the row's place adds it and applies `on_bad_row`."""


class Dropped(Exception):
    """A sound row that is left out. The argument is the reason, as the report counts it."""


class FastPathLost(Exception):
    """A fast path has differed from its reference, and is off from now on. Its shard must be encoded again."""


_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80
_short.maxlist = 12


def show(value: object) -> str:
    """A user's value as it may stand in a message: short, quoted, and with control characters escaped."""
    return _short.repr(value)


def suggest(word: str, choices: Iterable[str]) -> str:
    choices = sorted(choices)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(choices)}."


def printable(text: str) -> str:
    """Escape whatever a terminal would act on rather than show, except line breaks and tabs."""
    return "".join(
        char if char.isprintable() or char in "\n\t" else char.encode("unicode_escape").decode() for char in text
    )
