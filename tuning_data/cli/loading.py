"""From a command's arguments to a recipe and its tokenizer."""

import atexit
import gc
import importlib
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from rich.console import Console, RenderableType

from tuning_data.cli.startup import importing
from tuning_data.compat import is_config_file, load_recipe
from tuning_data.config.recipe import Recipe
from tuning_data.errors import ConfigError
from tuning_data.ranks import is_main_process
from tuning_data.report import Report, as_text

ADAPTER = "adapter_name_or_path"
REFERENCE_RECORD = "reference_model.json"  # in a trained model's folder


@importing()
def recipe_for(
    source: str,
    overrides: list[str] | None,
    model: str | None,
    imports: list[str] | None,
    *,
    data_key: str = "datasets",
    trains: bool = False,
) -> Recipe:
    """`source` is a config, or a data file that goes under `data_key`."""
    import_modules(imports)
    recipe = load_recipe(source if is_config_file(source) else {data_key: [source]}, overrides or (), trains=trains)
    if model:
        recipe = recipe.model_copy(update={"model": recipe.model | {"model_name_or_path": model}})
    if not recipe.model.get("model_name_or_path"):
        raise ConfigError("No model is named, and its tokenizer is needed. Pass --model, or set `model` in the recipe.")
    return with_base_model(recipe)


def with_base_model(recipe: Recipe) -> Recipe:
    """Where `model` names an adapter, that moves to `adapter_name_or_path`, and the model under it takes its place."""
    from transformers.utils import find_adapter_config_file

    name, revision = str(recipe.model["model_name_or_path"]), recipe.model.get("model_revision")
    if adapter := recipe.model.get(ADAPTER):
        keys = {ADAPTER: _local_adapter(adapter, None) if isinstance(adapter, str) else adapter}
    else:
        with loading("config", name):
            file = find_adapter_config_file(name, revision=revision)
            if file is None:
                return recipe
            own = json.loads(Path(file).read_bytes())
        if not (base := own.get("base_model_name_or_path")):
            raise ConfigError(f"The adapter {name} does not name its model. Name that, and set `model.{ADAPTER}`.")
        keys = {
            "model_name_or_path": base,
            "model_revision": own.get("revision"),
            ADAPTER: _local_adapter(name, revision),
        }
    return recipe.model_copy(update={"model": recipe.model | keys})


def model_alone(keys: dict[str, Any]) -> Recipe:
    """A recipe with no `tokenizer` section, and with no data to read."""
    return Recipe.parse({"model": keys, "data": {"datasets": [[]]}})


def _local_adapter(name: str, revision: str | None) -> str:
    """An adapter that is not there yet is left for `train` to miss, since its data can be prepared without it."""
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return name
    try:
        return snapshot_download(name, revision=revision, ignore_patterns="*/*")
    except (OSError, ValueError):
        return name


def import_modules(names: list[str] | None) -> list[ModuleType]:
    modules = []
    if names:  # `importing` hides their objects from the collector, which is what closes their files at the end
        atexit.register(gc.unfreeze)
    for name in names or ():
        is_file = name.endswith(".py")
        if is_file and not Path(name).is_file():
            raise ConfigError(f"--import: there is no file {name}.")
        sys.path.insert(0, str(Path(name).absolute().parent if is_file else Path.cwd()))
        try:
            modules.append(importlib.import_module(Path(name).stem if is_file else name))
        except ModuleNotFoundError as error:
            raise ConfigError(f"--import {name}: {error}.") from None
        except SystemExit as stop:
            raise ConfigError(
                f"--import {name}: it called sys.exit({stop.code!r}). "
                'Put what it does as a script under `if __name__ == "__main__":`.'
            ) from stop
    return modules


@contextmanager
def loading(what: str, name: object) -> Iterator[None]:
    try:
        yield
    except ImportError as error:  # its first sentence names the package
        cause = " ".join(str(error).split()).split(". ")[0].rstrip(".")
        raise ConfigError(f"Cannot load the {what} of {name}: {cause}. Install what is missing.") from error
    except (OSError, ValueError) as error:
        cause = str(error).strip().split("\n")[0].rstrip(".")
        raise ConfigError(f"Cannot load the {what} of {name}: {cause}. Check the model's name or folder.") from error


def hub_options(recipe: Recipe) -> dict[str, Any]:
    trusted = recipe.model.get("trust_remote_code") is True or recipe.training.get("trust_remote_code") is True
    return {"revision": recipe.model.get("model_revision"), "trust_remote_code": trusted}


def model_config(recipe: Recipe) -> Any:
    """None for a folder that holds only a tokenizer."""
    from transformers import AutoConfig

    name = str(recipe.model["model_name_or_path"])
    if Path(name).is_dir() and not (Path(name) / "config.json").exists():
        return None
    with loading("config", name):
        config = AutoConfig.from_pretrained(name, **hub_options(recipe))
    return getattr(config, "thinker_config", None) or config  # of a model that also speaks, the part that writes


def takes_media(config: Any) -> bool:
    return any(getattr(config, name, None) is not None for name in ("vision_config", "audio_config"))


@importing()
def tokenizer_and_processor(recipe: Recipe) -> tuple[Any, Any]:
    """With the recipe's `tokenizer` section applied."""
    import transformers

    from tuning_data.media.images import pillow
    from tuning_data.vocabulary import add_tokens

    has_media = takes_media(config := model_config(recipe))
    if getattr(config, "vision_config", None) is not None:
        pillow()  # or the processor fails to load, with a message that does not name the extra
    name, options = str(recipe.model["model_name_or_path"]), hub_options(recipe)
    if own := recipe.tokenizer.name_or_path or _adapter_with_tokenizer(recipe):
        name, options = own, options | {"revision": options["revision"] if own == name else None}
    with loading("processor" if has_media else "tokenizer", name):
        # With `mistral-common` installed, Mistral's tokenizers would come without their chat templates.
        kind = transformers.AutoProcessor if has_media else transformers.AutoTokenizer
        loaded = kind.from_pretrained(name, mistral_format=False, **options)
    is_processor = has_media and isinstance(loaded, transformers.ProcessorMixin)  # which takes a while to import
    tokenizer, processor = (loaded.tokenizer, loaded) if is_processor else (loaded, None)
    tokenizer.chat_template = tokenizer.chat_template or loaded.chat_template  # a processor may hold the only one
    add_tokens(recipe, tokenizer)
    return tokenizer, processor


def _adapter_with_tokenizer(recipe: Recipe) -> str | None:
    adapter = recipe.model.get(ADAPTER)
    return adapter if isinstance(adapter, str) and Path(adapter, "tokenizer_config.json").is_file() else None


def print_report(report: Report, *, as_json: bool = False) -> None:
    if not is_main_process():
        return
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        print_table(report)


def print_table(table: RenderableType) -> None:
    """Into a file or a pipe, its lines are not folded to a terminal's width."""
    if sys.stdout.isatty():
        Console().print(table)
    else:
        print(as_text(table))
