"""Another tool's keys, each of which is to be accounted for."""

import copy
import difflib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

from tuning_data.errors import ConfigError, show, suggest

NUMBER = (int, float)


class Keys:
    """A mapping whose keys are crossed off as they are read.

    `prefix` is what an override writes before one of these keys. It is None where they lie in another file.
    """

    def __init__(self, keys: Any, place: str, prefix: str | None = None) -> None:
        if not isinstance(keys, Mapping):
            raise ConfigError(f"{place}: expected keys and values, got {show(keys)}.")
        self._keys, self.place, self._prefix = {str(key): value for key, value in keys.items()}, place, prefix
        self.asked: set[str] = set()
        self._obstacles: list[str] | None = None
        self._optional_sections: list[Keys] = []

    def lenient(self, obstacles: list[str]) -> "Keys":
        """The same keys, for those that the data does not need. What is wrong with one is listed, and not raised."""
        view = copy.copy(self)
        view._obstacles = obstacles
        return view

    def take(self, key: str, kind: type | tuple[type, ...], default: Any = None) -> Any:
        self.asked.add(key)
        value = self._keys.pop(key, None)
        if value is not None and not isinstance(value, kind):
            names = " or ".join(each.__name__ for each in (kind if isinstance(kind, tuple) else (kind,)))
            self.object_to(f"`{key}` must be of type {names}, not {show(value)}. Change or remove it.", key)
            return default
        return default if value is None else value

    def peek(self, key: str) -> Any:
        return self._keys.get(key)

    def need(self, key: str, kind: type | tuple[type, ...]) -> Any:
        if self._keys.get(key) in (None, "", []):
            raise ConfigError(f"{self.place}: `{key}` is required.")
        return self.take(key, kind)

    def choose(self, key: str, options: Mapping[Any, Any], default: Any = None) -> Any:
        value = self.take(key, (str, bool, int), default)
        if value is not None and value not in options:
            choices = [str(option) for option in options if option != ""]
            nearest = _nearest(str(value), choices)
            remedy = f"Did you mean {nearest!r}?" if nearest else f"Choose from: {', '.join(choices)}."
            # Any choice gets a model trained, but data read in another way would be other data.
            better = nearest or (None if self._obstacles is None else choices[0])
            self.object_to(f"`{key}: {value}` is not supported. {remedy}", key, better)
        return options.get(value)

    def section(self, key: str) -> "Keys":
        section = self._within(key, self.take(key, dict, {}))
        if self._obstacles is None:
            return section
        self._optional_sections.append(section)
        return section.lenient(self._obstacles)

    def sections(self, key: str) -> list["Keys"]:
        entries = self.take(key, (list, dict), [])
        if isinstance(entries, dict):
            return [self._within(key, entries)]
        return [self._within(f"{key}.{number}", entry) for number, entry in enumerate(entries)]

    def drop(self, *keys: str) -> None:
        """For keys that cannot change the data, such as how their tool batches its own work."""
        for key in keys:
            self.take(key, object)

    def only(self, **harmless: Any) -> None:
        """For keys that we support at one value alone."""
        for key, value in harmless.items():
            if (given := self.take(key, object, value)) != value and (given or value is not None):
                other = "" if value is None else f", or set it to {json.dumps(value)}"
                self.object_to(f"`{key}` is not supported. Remove it{other}.", key)

    def object_to(self, problem: str, key: str, better: str | None = "null") -> None:
        """Raises, unless these keys are lenient. The message ends with the override that sets `key` right."""
        override = "" if None in (self._prefix, better) else f" As an override: `{self._prefix}{key}={better}`."
        if self._obstacles is None:
            raise ConfigError(f"{self.place}: {problem}{override}")
        self._obstacles.append(f"{self.place}: {problem}{override}")

    def refuse(self, what: str, remedy: str) -> NoReturn:
        raise ConfigError(f"{self.place}: `{what}` is not supported. {remedy}")

    def put(self, key: str, value: Any) -> None:
        self._keys[key] = value

    def unread(self) -> dict[str, Any]:
        return dict(self._keys)

    def rest(self) -> list[str]:
        return [key for key, value in self._keys.items() if value is not None]

    def finish(self) -> None:
        """For sections that hold data keys only."""
        for key in self.rest():
            self.object_to(f"`{key}` is not supported. Remove it. {suggest(key, self.asked)}", key)

    def left_out(self) -> Iterator[tuple[str, str | None]]:
        """The keys that nothing has read, also in lenient sections, each with the key that it may be a slip for."""
        for key in self.rest():
            yield f"{self._prefix}{key}", _nearest(key, self.asked)
        for section in self._optional_sections:
            yield from section.left_out()

    def _within(self, steps: str, keys: Any) -> "Keys":
        return Keys(keys, f"{self.place}, {steps}", None if self._prefix is None else f"{self._prefix}{steps}.")


def carry(theirs: Keys, ours: dict[str, Any], /, **names: str) -> None:
    for their_name, our_name in names.items():
        if (value := theirs.take(their_name, object)) is not None:
            ours[our_name] = value


def items(value: Any) -> list[str]:
    """Of a list, or of text with commas."""
    parts = value if isinstance(value, list) else str(value).split(",")
    return [str(part).strip() for part in parts if str(part).strip()]


def _nearest(word: str, known: Iterable[str]) -> str | None:
    """Only a slip of a letter or two. Most keys that we leave unread are real, and `adam_beta3` is no `adam_beta2`."""
    plain, known = word.lower().replace("-", "_"), sorted(known)
    if (short := plain.replace("length", "len")) != plain and short in known:
        return short
    for other in difflib.get_close_matches(plain, known, cutoff=0.82):
        edits = "".join(line[2:] for line in difflib.ndiff(plain, other) if line[0] in "+-")
        if other != word and len(edits) <= 2 and not edits.isdecimal():
            return other
    return None
