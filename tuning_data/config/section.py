"""What every part of a recipe has in common: strict keys, and errors that name the place."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from tuning_data.errors import ConfigError, show, suggest

PathText = Annotated[str, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)]


class Section(BaseModel):
    """A part of a recipe. It refuses unknown keys, and reads `null` as "not set"."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise ConfigError(_explain(error)) from None

    @classmethod
    def parse(cls, keys: object) -> Self:
        if not isinstance(keys, Mapping):
            raise ConfigError(f"Expected a mapping of keys to values, got {show(keys)}.")
        return cls(**{str(key): value for key, value in keys.items()})

    def with_keys(self, **keys: Any) -> Self:
        """A checked copy, which still knows which keys were given."""
        return type(self)(**{key: getattr(self, key) for key in self.model_fields_set} | keys)

    def changed_keys(self) -> list[str]:
        """The optional keys that differ from their defaults. `false` and 0 equal a default of null."""
        optional = {key: field.default for key, field in type(self).model_fields.items() if not field.is_required()}
        values = ((key, getattr(self, key), default) for key, default in optional.items())
        return [key for key, value, default in values if (value if default is None else value != default)]

    @model_validator(mode="wrap")
    @classmethod
    def _keys_as_text(cls, keys: Any, validate: Callable[[Any], Self]) -> Self:
        """A section within another is passed to `__init__` as keywords, and YAML's keys may be numbers or null."""
        return validate({str(key): value for key, value in keys.items()} if isinstance(keys, dict) else keys)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, keys: Any) -> Any:
        if not isinstance(keys, Mapping):
            return keys
        known = {}
        for key, value in keys.items():
            if key not in cls.model_fields:
                raise ValueError(f"Unknown key {show(key)}. {suggest(str(key), cls.model_fields)}")
            annotation = cls.model_fields[key].annotation
            if isinstance(value, str) and Literal in map(get_origin, (annotation, *get_args(annotation))):
                value = value.strip().lower()
            if isinstance(value, bool) and {int, float} & {annotation, *get_args(annotation)}:
                raise ValueError(f"{key}: Expected a number, got {value}.")
            if value is not None:
                known[key] = value
        return known


def _explain(error: ValidationError) -> str:
    first = error.errors()[0]
    place = ".".join(str(step) for step in first["loc"] if re.fullmatch(r"(?!(str|int|float)$)\w+", str(step)))
    if first["type"] == "value_error":
        message = str(first["ctx"]["error"])
    elif first["type"] == "missing":
        message = "This key is required."
    else:
        message = f"{first['msg']}, got {show(first['input'])}."
    return f"{place}: {message}" if place else message


def listed(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]
