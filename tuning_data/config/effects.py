"""What each key of `data` affects. Every list of options, for a cache key or a comparison, is derived from this."""

from enum import Enum, auto
from typing import Any

from pydantic import BaseModel


class Affects(Enum):
    """Each field carries one of these, as in `seed: Annotated[int, Affects.PLAN]`."""

    SOURCE = auto()  # which rows are read. Shards are cached by their content, so no cache key needs it
    TOKENS = auto()  # what a row is encoded to
    PLAN = auto()  # which tokens make up which training row, and in what order
    SERVING = auto()  # how finished rows reach the trainer, and how faults are told
    MACHINE = auto()  # where and how the work is done. It may differ between ranks, and between runs


# A second tag, for a value that only names something: a file, a folder, a function or a dataset.
# A saved folder compares the thing itself, so that it can be moved.
IS_A_NAME = "is a name"


def keys_that_affect(section: type[BaseModel], *effects: Affects) -> list[str]:
    return [key for key in section.model_fields if _effect_of(section, key) in effects]


def keys_of_the_result(section: type[BaseModel]) -> list[str]:
    """The keys whose values decide the finished rows. A `tokenized_path` stores and compares these."""
    keys = keys_that_affect(section, Affects.SOURCE, Affects.TOKENS, Affects.PLAN)
    return [key for key in keys if IS_A_NAME not in _tags(section, key)]


def _effect_of(section: type[BaseModel], key: str) -> Affects:
    for tag in _tags(section, key):
        if isinstance(tag, Affects):
            return tag
    raise TypeError(f"{section.__name__}.{key} does not say what it affects. Annotate it with a member of `Affects`.")


def _tags(section: type[BaseModel], key: str) -> list[Any]:
    return section.model_fields[key].metadata
