"""What a `tokenized_path` was made from, and how that differs from what is at hand."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from tuning_data.build.setup import Setup
from tuning_data.config import DataConfig, DatasetConfig
from tuning_data.errors import show
from tuning_data.hashing import digest, file_digest
from tuning_data.read.files import public_url
from tuning_data.read.handlers import Handler
from tuning_data.read.sources import Source, is_remote, present_files
from tuning_data.store.saved import Origin, Provenance

# These change how rows are made or served, but not the rows.
_NOT_OF_THE_RESULT = {
    *("datasets", "eval_datasets", "tokenized_path", "rebuild", "cache_dir", "num_workers", "executor"),
    *("streaming", "buffer_size", "batch_tokens", "on_bad_row"),
    *("media_dir", "token", "name", "dataset_dir", "trust_remote_code"),
    *("path", "handlers", "chat_template"),  # compared by content
}


def provenance_of(setup: Setup) -> Provenance:
    training, evaluation = (
        [_origin(setup, entry) for entry in entries] for entries in (setup.training, setup.evaluation)
    )
    return Provenance(setup.tokenizer_digest(), _run_options(setup), training, evaluation)


def differences(stored: Provenance, setup: Setup) -> Iterator[str]:
    """Raw files that are gone, and keys left out along with `datasets`, are no difference."""
    config = setup.config
    if stored.tokenizer != setup.tokenizer_digest():
        yield "the tokenizer or processor is another"
    options = _run_options(setup)
    if not config.datasets:
        options = {key: value for key, value in options.items() if key in config.model_fields_set}
        template = digest(setup.template_of(config))
        if any(
            origin.template != template
            for origin in stored.datasets
            if config.chat_template or not origin.options.get("own_template")
        ):
            yield "the chat template is another"
    yield from _changed(stored.options, options, DataConfig, "")
    for key, entries, origins in (
        ("datasets", setup.training, stored.datasets),
        ("eval_datasets", setup.evaluation, stored.eval_datasets),
    ):
        if len(entries) != len(origins) and (entries or config.datasets):
            yield f"`{key}` had {len(origins)} entries and now has {len(entries)}"
            continue
        for entry, origin in zip(entries, origins):
            yield from _origin_differences(origin, _origin(setup, entry), setup.handlers_of(entry))


def _origin_differences(was: Origin, now: Origin, handlers: list[Handler]) -> Iterator[str]:
    label = f" of dataset {now.name!r}"
    yield from _changed(was.options, now.options, DatasetConfig, label)
    if was.template != now.template:
        yield f"the chat template{label} is another"
    if len(was.handlers) != len(handlers) or not all(map(Handler.is_stored_as, handlers, was.handlers)):
        yield f"the handlers{label} have changed"
    if was.remote and now.remote and list(map(public_url, was.remote)) != now.remote:
        yield f"the source{label} is another"
    if was.files and not now.files and was.name != now.name:
        yield f"dataset {was.name!r} has given way to {now.name!r}"
    old, new = [content for _, content in was.files], [content for _, content in now.files]
    if changed := [name for name, content in now.files if content not in old]:
        yield f"the file {changed[0]}{label} is new or has changed"
    elif new and new != old:
        yield f"the files{label} are fewer than they were, or in another order"


def _changed(was: dict[str, Any], now: dict[str, Any], section: Any, label: str) -> Iterator[str]:
    for key, value in now.items():
        if key in section.model_fields:
            old = was.get(key, _as_json(section.model_fields[key].default))  # a key added since had its default
            if old != value:
                yield f"`{key}`{label} was {show(old)} and is now {show(value)}"


def _run_options(setup: Setup) -> dict[str, Any]:
    config = setup.config
    mix = "interleave" if config.interleaves else "concat"
    return _options(config) | {"packing": config.packs, "mix": mix, "encoder_decoder": setup.encoder_decoder}


def _options(section: DataConfig | DatasetConfig) -> dict[str, Any]:
    return {key: _as_json(value) for key, value in section if key not in _NOT_OF_THE_RESULT}


def _as_json(value: Any) -> Any:
    return msgspec.json.decode(
        msgspec.json.encode(value, enc_hook=lambda other: dict(other) if hasattr(other, "model_dump") else repr(other))
    )


def _origin(setup: Setup, entry: DatasetConfig) -> Origin:
    if entry.paths:
        files = [(Path(path).name, file_digest(Path(path))) for path in present_files(entry)]
    else:
        shards = (shard for part in Source.find(entry).parts() for shard in part.shards())
        files = [("passed from Python", digest([shard.digest() for shard in shards]))]
    options = _options(entry) | {"own_template": bool(entry.chat_template)}
    handlers = [handler.digest() for handler in setup.handlers_of(entry)]
    remote = [public_url(path) for path in entry.paths if is_remote(path, entry)]
    return Origin(str(entry.name), options, digest(setup.template_of(entry)), handlers, files, remote)
