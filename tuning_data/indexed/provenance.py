"""What a `tokenized_path` was made from, and how that differs from what is at hand."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from tuning_data.config import DataConfig, DatasetConfig
from tuning_data.config.effects import keys_of_the_result
from tuning_data.config.stages import STAGES, task_for
from tuning_data.errors import show
from tuning_data.hashing import digest
from tuning_data.media.processor import processor_digest
from tuning_data.pipeline import Pipeline
from tuning_data.ranks import is_main_process
from tuning_data.read.files import public_url
from tuning_data.read.handlers import Handler
from tuning_data.read.sources import Source, is_remote, present_files
from tuning_data.store.file_index import file_digests
from tuning_data.store.stamps import changed_while_read
from tuning_data.store.tokenized_path import Provenance, SavedDataset
from tuning_data.tasks.task import task_class

logger = logging.getLogger(__name__)

_BENCHMARKS = "decontaminate"


def provenance_of(pipeline: Pipeline) -> Provenance:
    described = {key: [_described(pipeline, key, entry) for entry in own] for key, own in _sources(pipeline).items()}
    return Provenance(_tokenizer_digest(pipeline, pipeline.task.target_sample), _run_options(pipeline), **described)


def check_files(provenance: Provenance, pipeline: Pipeline) -> None:
    """Once the rows are made: that they were made from the files that it describes."""
    pairs = (pair for key, entries in _sources(pipeline).items() for pair in zip(entries, getattr(provenance, key)))
    for entry, dataset in pairs:
        if entry.paths and (changed := set(dataset.files) - set(_files(pipeline, entry))):
            raise changed_while_read(min(changed)[0])


def differences(stored: Provenance, pipeline: Pipeline) -> Iterator[str]:
    """Raw files that are gone, and keys left out along with `datasets`, are no difference."""
    config = pipeline.config
    if stored.options.get("stage") not in STAGES:
        yield "its manifest names no stage that this release knows"
        return
    if stored.tokenizer != _tokenizer_digest(pipeline, pipeline.task.target_sample):
        if stored.tokenizer != _tokenizer_digest(pipeline, []) or config.rebuild:
            yield "the tokenizer or processor has changed"
        elif is_main_process():  # as the first release made it, and so it must open
            logger.warning(
                "The tokenized_path holds targets that were encoded like sources, with the source language's code. "
                "Set `rebuild: true` to give them the target language's code."
            )
    options = _run_options(pipeline)
    if not config.datasets:
        task = task_class(task_for(stored.options["stage"], encoder_decoder=False))  # the recipe need not name it
        options = {key: value for key, value in options.items() if key in config.model_fields_set - task.serving_keys()}
        template = digest(pipeline.template_of(config))
        if any(
            dataset.template != template
            for dataset in stored.datasets
            if config.chat_template or not dataset.options.get("own_template")
        ):
            yield "the chat template has changed"
    yield from _changed(stored.options, options, type(config), "")
    for key, entries in _sources(pipeline).items():
        stored_datasets = getattr(stored, key)
        if len(entries) != len(stored_datasets) and (entries or config.datasets):
            yield f"`{key}` had {len(stored_datasets)} entries and now has {len(entries)}"
            continue
        for entry, dataset in zip(entries, stored_datasets):
            now, handlers = _described(pipeline, key, entry), _handlers(entry)
            yield from _dataset_differences(dataset, now, handlers, "benchmark" if key == _BENCHMARKS else "dataset")


def _sources(pipeline: Pipeline) -> dict[str, list[DatasetConfig]]:
    """By their key, which is the same in a recipe and in a `Provenance`."""
    benchmarks = pipeline.config.benchmarks()
    return {"datasets": pipeline.training, "eval_datasets": pipeline.evaluation, _BENCHMARKS: benchmarks}


def _handlers(entry: DatasetConfig) -> list[Handler]:
    return list(map(Handler.from_entry, entry.handlers))


def _dataset_differences(was: SavedDataset, now: SavedDataset, handlers: list[Handler], kind: str) -> Iterator[str]:
    label = f" of {kind} {now.name!r}"
    yield from _changed(was.options, now.options, DatasetConfig, label)
    if was.template != now.template:
        yield f"the chat template{label} has changed"
    if len(was.handlers) != len(handlers) or not all(map(Handler.is_stored_as, handlers, was.handlers)):
        yield f"the handlers{label} have changed"
    if was.remote and now.remote and list(map(public_url, was.remote)) != now.remote:
        yield f"the source{label} has changed"
    if was.files and not now.files and was.name != now.name:
        yield f"{kind} {was.name!r} has been replaced by {now.name!r}"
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


def _tokenizer_digest(pipeline: Pipeline, target_sample: list[int]) -> str:
    return digest(pipeline.texts.reference.digest, processor_digest(pipeline.processor), *target_sample)


def _run_options(pipeline: Pipeline) -> dict[str, Any]:
    config = pipeline.config
    mix = "interleave" if config.interleaves else "concat"
    return {key: value for key, value in _options(config).items() if key not in pipeline.task.serving_keys()} | {
        "packing": config.packs,
        "mix": mix,
        "encoder_decoder": pipeline.task.support.encoder_decoder,
    }


def _options(section: DataConfig | DatasetConfig) -> dict[str, Any]:
    return {key: _as_json(getattr(section, key)) for key in keys_of_the_result(type(section))}


def _as_json(value: Any) -> Any:
    return msgspec.json.decode(
        msgspec.json.encode(value, enc_hook=lambda other: dict(other) if hasattr(other, "model_dump") else repr(other))
    )


def _described(pipeline: Pipeline, key: str, entry: DatasetConfig) -> SavedDataset:
    if entry.paths:
        files = _files(pipeline, entry)
    else:
        shards = (shard for part in Source.find(entry).parts() for shard in part.shards())
        files = [("passed from Python", digest([shard.digest() for shard in shards]))]
    options = _options(entry) | {"own_template": bool(entry.chat_template)}
    handlers = [handler.digest() for handler in _handlers(entry)]
    template = "" if key == _BENCHMARKS else digest(pipeline.template_of(entry))
    remote = [public_url(path) for path in entry.paths if is_remote(path, entry)]
    return SavedDataset(str(entry.name), options, template, handlers, files, remote)


def _files(pipeline: Pipeline, entry: DatasetConfig) -> list[tuple[str, str]]:
    files = list(map(Path, present_files(entry)))
    return list(zip((file.name for file in files), file_digests(files, pipeline.cache_dir, entry.paths)))
