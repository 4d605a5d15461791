"""Recipe files: `model`, `tokenizer`, `data` and `training`, with overrides from a command line."""

import json
import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import field_validator
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor

from tuning_data.config.data import DataConfig
from tuning_data.config.section import Section
from tuning_data.config.tokenizer import TokenizerConfig
from tuning_data.errors import ConfigError, show

MAX_RECIPE_BYTES = 4 << 20
MAX_RECIPE_VALUES = 200_000

_NAMING_KEYS = "name", "subset", "split", "revision", "model_revision", "data_dir"
_SYNTAX_ERRORS = YAMLError, ValueError, TypeError, LookupError, RecursionError
_TAG = "tag:yaml.org,2002:"


class Recipe(Section):
    """A whole run: the model, its tokenizer, its data and the trainer's arguments."""

    model: dict[str, Any] = {}
    tokenizer: TokenizerConfig = TokenizerConfig()
    data: DataConfig
    training: dict[str, Any] = {}
    trainer: str | None = None
    reward_functions: list[str] = []

    @field_validator("model", mode="before", json_schema_input_type=str | dict[str, Any])
    @classmethod
    def _name_alone(cls, model: Any) -> Any:
        return {"model_name_or_path": os.fspath(model)} if isinstance(model, str | os.PathLike) else model


def overridden(keys: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """A recipe's keys after the overrides. `keys` may be those of its `data` section, with or without `tokenizer`."""
    keys = dict(keys)
    if keys.keys() & Recipe.model_fields.keys() <= {"tokenizer"}:
        beside = {"tokenizer": keys.pop("tokenizer")} if "tokenizer" in keys else {}
        keys = {**beside, "data": keys}
    return with_overrides(keys, overrides)


def with_overrides(keys: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Of any config. `keys` itself is left as it is."""
    for override in overrides:
        path, equals, text = override.partition("=")
        if not equals:
            raise ConfigError(f"Cannot read the override {show(override)}. Write it like data.max_length=4096.")
        steps, value = path.split("."), _override_value(text)
        is_name = steps[-1] in _NAMING_KEYS and (
            steps[0] == "model" or steps[-3:-2] in (["datasets"], ["eval_datasets"])
        )
        keys = _with_value(keys, steps, text if is_name and type(value) in (int, float) else value, path)
    return keys


def read_keys(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The mapping in a YAML, JSON or TOML file. Nothing in it is run."""
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > MAX_RECIPE_BYTES:
            raise ConfigError(f"{path} is larger than a recipe can be (4 MiB). List a data file under `datasets`.")
        parse = {".toml": tomllib.loads, ".json": json.loads}.get(file.suffix.lower())
        keys = parse(file.read_text("utf-8-sig")) if parse else _yaml().load(file)
        _check_size(keys, path)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except ConfigError:
        raise
    except _SYNTAX_ERRORS as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}:{mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or error
        raise ConfigError(f"{place}: {problem}. Fix the syntax, indent with spaces, and save as UTF-8.") from None
    if not isinstance(keys, dict):
        raise ConfigError(f"{path} must hold keys and values, such as `data:`, but holds {show(keys)}.")
    return {str(key): value for key, value in keys.items()}


class _Constructor(SafeConstructor):
    """Dates stay text, and so do names that look like numbers, such as `subset: 2023.10` or `revision: 0123456`."""

    yaml_constructors = SafeConstructor.yaml_constructors | {_TAG + "timestamp": SafeConstructor.construct_yaml_str}

    def flatten_mapping(self, node: Any) -> Any:
        if any(key.value in ("path", "model_name_or_path") for key, _ in node.value):
            for key, value in node.value:
                if key.value in _NAMING_KEYS and value.tag in (_TAG + "int", _TAG + "float"):
                    value.tag = _TAG + "str"
        return super().flatten_mapping(node)


def _yaml() -> YAML:
    # YAML 1.2 reads `2e-5` as a number and `no` as a word, and this reader refuses a repeated key.
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    return yaml


def _check_size(keys: Any, path: object) -> None:
    """Aliases let a few lines stand for billions of values, or for a loop."""
    pending = [keys]
    for _ in range(MAX_RECIPE_VALUES):
        if not pending:
            return
        value = pending.pop()
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    raise ConfigError(f"{path} expands to more than {MAX_RECIPE_VALUES:,} values. Check its anchors and aliases.")


def _override_value(text: str) -> Any:
    try:
        value = _yaml().load(text)
    except _SYNTAX_ERRORS:
        return text
    # A colon or a hash sign in plain text is no YAML syntax.
    is_plain = not text.startswith(("{", "[", "'", '"'))
    return text if is_plain and text != "null" and not isinstance(value, int | float) else value


def _with_value(node: Any, steps: list[str], value: Any, path: str) -> Any:
    if not steps:
        return value
    step, *rest = steps
    if isinstance(node, list):
        if not step.isdecimal() or int(step) >= len(node):
            raise ConfigError(f"Cannot set {path}: {show(step)} is not a position in a list of {len(node)}.")
        item = node[int(step)]
        item = {"path": item} if rest and isinstance(item, str) else item
        return [*node[: int(step)], _with_value(item, rest, value, path), *node[int(step) + 1 :]]
    if not isinstance(node, Mapping | None):
        raise ConfigError(f"Cannot set {path}: {show(node)} has no keys.")
    child = (node or {}).get(step)
    if step == "model" and rest and isinstance(child, str):
        child = {"model_name_or_path": child}
    return {**(node or {}), step: _with_value(child, rest, value, path)}


if __name__ == "__main__":
    print(json.dumps(Recipe.model_json_schema(), indent=1))
