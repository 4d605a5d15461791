"""LLaMA-Factory's and LLamaTuner's registry of datasets: `dataset_info.json` or `.yaml`."""

import os
from pathlib import Path
from typing import Any

from tuning_data.compat.draft import column, optional, rendered
from tuning_data.compat.keys import Keys
from tuning_data.config import DataConfig, DatasetConfig
from tuning_data.config.recipe import read_keys
from tuning_data.errors import ConfigError, show, suggest
from tuning_data.media import MEDIA_COLUMNS

SOURCE_KEYS = {"hf_hub_url", "ms_hub_url", "om_hub_url", "script_url", "cloud_file_name", "file_name"}

_DEFAULT_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
_SHARED_COLUMNS = {name: name for name in ("system", "tools", *MEDIA_COLUMNS, "chosen", "rejected")} | {
    "kto_tag": "label"
}
_ALPACA_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "history": "history"}
_ROLE_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "tool",
    "function_tag": "function_call",
}


def registry_file(folder: str) -> Path:
    if folder.startswith("REMOTE:"):
        problem = f"dataset_dir: cannot fetch the registry of {folder}"
        return downloaded(folder.removeprefix("REMOTE:"), "dataset_info.json", problem)
    for name in ("dataset_info.json", "dataset_info.yaml", "dataset_info.yml"):
        if os.path.isfile(file := Path(folder).expanduser() / name):  # noqa: PTH113 - it never raises
            return file
    raise ConfigError(f"dataset_dir: there is no dataset_info.json or dataset_info.yaml in {Path(folder).absolute()}.")


def downloaded(repository: str, name: str, problem: str) -> Path:
    """A file of a dataset on the Hub. `problem` opens the message if it cannot be had."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, repo_type="dataset"))
    except Exception as error:  # the Hub's client raises many kinds
        raise ConfigError(f"{problem}: {error}") from error


def registry_entry(registry: dict[str, Any], name: str, folder: str, stage: str) -> dict[str, Any]:
    """The keys of a dataset of ours."""
    if name not in registry:
        raise ConfigError(f"The registry has no dataset {show(name)}. {suggest(name, map(str, registry))}")
    theirs = Keys(registry[name], f"Registry entry {name!r}")
    entry = {"name": name, **_source(theirs, folder)}
    entry |= {
        ours: theirs.take(key, (str, int))
        for key, ours in (
            ("subset", "subset"),
            ("split", "split"),
            ("folder", "data_dir"),
            ("num_samples", "num_samples"),
        )
    }
    entry |= _layout(theirs, stage)
    theirs.drop("ranking", "file_sha1")  # the stage and the columns decide this
    theirs.finish()
    return {key: value for key, value in entry.items() if value is not None and value != {}}


def with_registry_names(config: DataConfig) -> DataConfig:
    """Replace each dataset that `dataset_dir`'s registry names. The recipe's own keys win."""
    if not config.dataset_dir:
        return config
    registry = read_keys(registry_file(config.dataset_dir))

    def resolved(entry: DatasetConfig) -> DatasetConfig:
        name = entry.path
        if not isinstance(name, str) or (name not in registry and (set(name) & set("/.*") or Path(name).exists())):
            return entry
        own = {key: getattr(entry, key) for key in entry.model_fields_set - {"path"}}
        theirs = registry_entry(registry, name, str(config.dataset_dir), config.stage)
        return DatasetConfig(**theirs | own | {"handlers": own.get("handlers", []) + theirs.get("handlers", [])})

    entries = {key: list(map(resolved, getattr(config, key))) for key in ("datasets", "eval_datasets")}
    return config.with_keys(**entries, media_dir=config.media_dir or config.dataset_dir)


def _source(theirs: Keys, folder: str) -> dict[str, Any]:
    places = {key: theirs.take(key, str) for key in SOURCE_KEYS}
    prefers_modelscope = os.environ.get("USE_MODELSCOPE_HUB", "").lower() in ("1", "true", "y")
    if places["ms_hub_url"] and (prefers_modelscope or not places["hf_hub_url"]):
        return {"path": places["ms_hub_url"], "hub": "modelscope"}
    if places["hf_hub_url"]:
        return {"path": places["hf_hub_url"], "hub": "huggingface"}
    if places["om_hub_url"]:
        theirs.refuse("om_hub_url", "Download the dataset, and give its `file_name`.")
    if places["cloud_file_name"] and not places["script_url"]:
        return {"path": places["cloud_file_name"], "file_type": "json"}
    if not (local := places["script_url"] or places["file_name"]):
        raise ConfigError(f"{theirs.place} names no source. Give one of {', '.join(sorted(SOURCE_KEYS))}.")
    return {"path": str(Path(folder) / local)}


def _layout(theirs: Keys, stage: str) -> dict[str, Any]:
    """Once an entry gives `columns`, it reads no others; `null` says the same to us."""
    is_alpaca = theirs.choose("formatting", {"alpaca": True, "sharegpt": False, "openai": False}, "alpaca")
    given, tags = (
        Keys(theirs.take("columns", dict, _DEFAULT_COLUMNS), f"{theirs.place}, columns"),
        theirs.section("tags"),
    )
    names = {key: given.take(key, str) for key in (*_ALPACA_COLUMNS, *_SHARED_COLUMNS, "messages")}
    keys = {"role": tags.take("role_tag", str), "content": tags.take("content_tag", str)}
    roles = {tag: role for key, role in _ROLE_TAGS.items() if (tag := tags.take(key, str)) and tag != role}
    given.finish()
    tags.finish()
    if is_alpaca and stage in ("pt", "ul2") and names["prompt"]:
        if not names["query"]:
            return {"format": "text", "columns": {"text": names["prompt"]}}
        joined = f'{{{{ [{column(names["prompt"])}, {optional(names["query"])}] | select | join("\\n") }}}}'
        return {"format": "text", "handlers": [rendered("text", joined)]}
    ours = (_ALPACA_COLUMNS if is_alpaca else {"messages": "messages"}) | _SHARED_COLUMNS
    # Media is never passed over in silence, so its columns are read even when the entry leaves them out.
    columns = {
        our: names[key] for key, our in ours.items() if names[key] != our and (names[key] or our not in MEDIA_COLUMNS)
    }
    columns |= {our: name for our, name in keys.items() if name and name != our}
    return {"format": "alpaca" if is_alpaca else "sharegpt", "columns": columns, "roles": roles}
