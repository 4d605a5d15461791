"""Other tools' configs as recipes of ours. Nothing else knows those tools."""

import io
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import walk_tree

from tuning_data.compat import axolotl, fms, llama_factory, qlora_pipe
from tuning_data.compat.draft import Draft, Keys
from tuning_data.config import DataConfig
from tuning_data.config.recipe import MAX_RECIPE_BYTES, Recipe, overridden, read_keys
from tuning_data.errors import ConfigError, printable
from tuning_data.ranks import is_main_process

logger = logging.getLogger(__name__)

_IMPORTERS = (qlora_pipe, fms, axolotl, llama_factory)

Source = Mapping[str, Any] | str | os.PathLike[str]


def load_recipe(source: Source | DataConfig, overrides: Sequence[str] = ()) -> Recipe:
    """From a recipe, its `data` section alone, or another tool's config; as a mapping or in a file."""
    if isinstance(source, DataConfig):
        return Recipe(data=source)
    keys, notes = _translate(source)
    recipe = Recipe.parse(overridden(keys, overrides))
    if notes and is_main_process():
        logger.warning("\n- ".join(notes))
    return recipe


def recipe_text(source: Source, overrides: Sequence[str] = ()) -> str:
    """The recipe as YAML, under comments that say where it differs from the original."""
    keys, notes = _translate(source)
    keys = overridden(keys, overrides)
    Recipe.parse(keys)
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
    return is_ours or any(importer.recognises(keys) for importer in _IMPORTERS)


def is_of_another_tool(source: Source | DataConfig) -> bool:
    return not isinstance(source, DataConfig) and _keys_and_importer(source)[1] is not None


def _keys_and_importer(source: Source) -> tuple[dict[str, Any], Any]:
    if not isinstance(source, Mapping | str | os.PathLike):
        raise ConfigError(f"A config is a DataConfig, a mapping or a file's path, not a {type(source).__name__}.")
    keys = dict(source) if isinstance(source, Mapping) else read_keys(source)
    return keys, next((each for each in _IMPORTERS if "data" not in keys and each.recognises(keys)), None)


def _translate(source: Source) -> tuple[dict[str, Any], list[str]]:
    keys, importer = _keys_and_importer(source)
    if importer is None:
        return keys, []
    draft = Draft(folder=Path() if isinstance(source, Mapping) else Path(source).expanduser().parent)
    theirs = Keys(keys, importer.NAME)
    importer.translate(theirs, draft)
    left_out = [f"Left out, as they have no exact equivalent: {', '.join(theirs.rest())}."] if theirs.rest() else []
    return draft.keys(), [f"Read as a config of {importer.NAME}.", *dict.fromkeys(draft.notes), *left_out]
