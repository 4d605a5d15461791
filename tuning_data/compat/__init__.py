"""Other tools' configs as recipes of ours. Nothing else knows those tools."""

import io
import logging
import os
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import walk_tree

from tuning_data.compat import (
    axolotl,
    axolotl_training,
    fms,
    llama_factory,
    llama_factory_training,
    llama_factory_v1,
    qlora_pipe,
)
from tuning_data.compat.draft import Draft
from tuning_data.compat.keys import Keys
from tuning_data.config import DataConfig
from tuning_data.config.recipe import MAX_RECIPE_BYTES, Recipe, overridden, read_keys, with_overrides
from tuning_data.errors import ConfigError, printable, show
from tuning_data.ranks import is_main_process

logger = logging.getLogger(__name__)


class _Importer(NamedTuple):
    data: ModuleType  # has `NAME`, `recognises` and `translate_data`
    training: ModuleType  # has `translate_training`, which nothing in a config can make raise


_IMPORTERS = (
    _Importer(qlora_pipe, qlora_pipe),
    _Importer(fms, fms),
    _Importer(axolotl, axolotl_training),
    _Importer(llama_factory_v1, llama_factory_v1),
    _Importer(llama_factory, llama_factory_training),
)

Source = Mapping[str, Any] | str | os.PathLike[str]


def load_recipe(source: Source | DataConfig, overrides: Sequence[str] = (), *, trains: bool = False) -> Recipe:
    """From a recipe, its `data` section alone, or another tool's config; as a mapping or in a file.

    With `trains`, a config is refused if it asks for a model or a trainer that the recipe does not describe.
    """
    if isinstance(source, DataConfig):
        return Recipe(data=source)
    keys, notes, obstacles = _translate(source, overrides)
    recipe = Recipe.parse(keys)
    if trains and obstacles:
        raise ConfigError("\n".join(obstacles))
    notes += [
        f"The data can be prepared, but `tuning-data train` will refuse this config. {obstacle}"
        for obstacle in obstacles
    ]
    if notes and is_main_process():
        logger.warning("\n- ".join(notes))
    return recipe


def recipe_text(source: Source, overrides: Sequence[str] = ()) -> str:
    """The recipe as YAML, under comments that say where it differs from the original."""
    keys, notes, obstacles = _translate(source, overrides)
    Recipe.parse(keys)
    for obstacle in obstacles:
        notes.append(f"This recipe trains something other than the original. {obstacle}")
        logger.warning(notes[-1])  # the text usually goes to a file, unread
    walk_tree(keys)  # text of several lines becomes a block
    yaml, text = YAML(), io.StringIO()
    yaml.indent(sequence=4, offset=2)
    yaml.width = 120
    yaml.representer.ignore_aliases = lambda value: True
    yaml.dump(keys, text)
    comments = (f"# {'- ' * bool(number)}{printable(' '.join(note.split()))}\n" for number, note in enumerate(notes))
    return "".join(comments) + text.getvalue()


def is_config_file(path: str) -> bool:
    """As opposed to data. JSON may be either."""
    file = Path(path).expanduser()
    if file.suffix.lower() != ".json" or not file.is_file() or file.stat().st_size > MAX_RECIPE_BYTES:
        return file.suffix.lower() in (".yaml", ".yml", ".toml")
    try:
        keys = read_keys(file)
    except ConfigError:
        return False
    is_ours = isinstance(keys.get("data"), dict) or bool(keys.keys() & {"datasets", "eval_datasets", "tokenized_path"})
    return is_ours or any(importer.data.recognises(keys) for importer in _IMPORTERS)


def is_of_another_tool(source: Source | DataConfig) -> bool:
    return not isinstance(source, DataConfig) and _keys_and_importer(source)[1] is not None


def _keys_and_importer(source: Source) -> tuple[dict[str, Any], _Importer | None]:
    if not isinstance(source, Mapping | str | os.PathLike):
        raise ConfigError(f"A config is a DataConfig, a mapping or a file's path, not a {type(source).__name__}.")
    keys = dict(source) if isinstance(source, Mapping) else read_keys(source)
    return keys, next((each for each in _IMPORTERS if "data" not in keys and each.data.recognises(keys)), None)


def _translate(source: Source, overrides: Sequence[str]) -> tuple[dict[str, Any], list[str], list[str]]:
    """The recipe's keys, the notes on them, and the obstacles to training."""
    keys, importer = _keys_and_importer(source)
    if importer is None:
        return overridden(keys, overrides), [], []
    before = [override for override in overrides if _first_step(override) not in Recipe.model_fields]
    named = {_first_step(override) for override in before}
    given = {key: value for key, value in with_overrides(keys, before).items() if value is not None or key not in named}
    draft = Draft(folder=Path() if isinstance(source, Mapping) else Path(source).expanduser().parent)
    theirs = Keys(given, importer.data.NAME, prefix="")
    importer.data.translate_data(theirs, draft)
    importer.training.translate_training(theirs.lenient(draft.obstacles), draft)
    if unknown := named - keys.keys() - theirs.asked:
        raise _unknown_override(min(unknown), theirs, keys)
    notes = [f"Read as a config of {theirs.place}.", *dict.fromkeys(draft.notes), *_notes_on_left_out(theirs)]
    after = [_keeping_lora(each) for each in overrides if each not in before]
    return overridden(draft.keys(), after), notes, draft.obstacles


def _keeping_lora(override: str) -> str:
    """In their config the model's name is one key, and not the whole section that `model=NAME` would replace."""
    return re.sub(r"^model=(?!\{|null$)", "model.model_name_or_path=", override)


def _first_step(override: str) -> str:
    return override.partition("=")[0].partition(".")[0]


def _unknown_override(key: str, theirs: Keys, given: Mapping[str, Any]) -> ConfigError:
    known = {*theirs.asked, *map(str, given), *Recipe.model_fields}
    nearest = f"data.{key}" if key in DataConfig.model_fields else next(iter(get_close_matches(key, sorted(known))), "")
    remedy = (
        f"Did you mean {nearest!r}?"
        if nearest
        else "Name one of that config's keys, or a recipe key such as data.max_length."
    )
    return ConfigError(
        f"Cannot override {show(key)}: nothing reads that key in this config of {theirs.place}. {remedy}"
    )


def _notes_on_left_out(theirs: Keys) -> list[str]:
    left_out = dict(theirs.left_out())
    notes = [f"`{key}` is left out. Did you mean {meant!r}?" for key, meant in left_out.items() if meant]
    if others := [key for key, meant in left_out.items() if not meant]:
        notes.append(f"Left out, as they have no exact equivalent: {', '.join(others)}.")
    return notes
