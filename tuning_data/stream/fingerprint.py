"""What a position notes of the options, the tokenizer and the files, so that a refusal can name what has changed.

It leaves out whatever cannot change the rows: names, places, evaluation sets, and options that have no effect.
"""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import msgspec

from tuning_data.config import DataConfig, DatasetConfig
from tuning_data.config.checks import idle_options
from tuning_data.config.dataset import SharedOptions
from tuning_data.config.effects import keys_of_the_result
from tuning_data.errors import printable, show
from tuning_data.hashing import digest
from tuning_data.pipeline import Pipeline
from tuning_data.read.code_digest import code_digest
from tuning_data.read.files import File
from tuning_data.read.shards import reading
from tuning_data.stream.first_look import FirstLook

PROBE = " Hello, World! é 12\n"
_MAX_FILE_GROUPS = 64
_HEAD_BYTES = 64 << 10
# These only choose files, and the files themselves are compared.
_FINDS_FILES = {"hub", "subset", "split", "revision", "data_dir", "data_files", "file_type"}
_NOT_A_VALUE = "#"  # begins the digest that stands for a mapping or a list


class _Files(NamedTuple):
    """One file, or several in a row where a dataset has many."""

    name: str
    digest: str


class DatasetFingerprint(msgspec.Struct):
    name: str
    options: dict[str, Any]
    code: dict[str, str]  # digests, by what a message calls each
    files: list[_Files]
    parts: int


class Fingerprint(msgspec.Struct):
    """Options at their defaults are left out, so that a key which a later release adds is no difference."""

    options: dict[str, Any]
    code: dict[str, str]
    datasets: list[DatasetFingerprint] = []

    def differences(self, now: "Fingerprint") -> Iterator[str]:
        yield from _changed(self, now, DataConfig, "")
        if len(self.datasets) != len(now.datasets):
            was, present = ([each.name for each in own.datasets] for own in (self, now))
            yield f"`datasets` was {show(was)} and is now {show(present)}"
            return
        for old, new in zip(self.datasets, now.datasets):
            label = f" of dataset {show(new.name)}"
            yield from _changed(old, new, DatasetConfig, label)
            if change := _changed_file(old.files, new.files):
                yield f"{printable(change[0])}{label} {change[1]}"
            elif (old.options, old.code) == (new.options, new.code) and old.parts != new.parts:
                yield f"the files{label} are read in another way: check `path` and `file_type`"


def of_saved_rows(config: DataConfig, lengths: bytes) -> Fingerprint:
    options = _stored(DataConfig, {"seed": config.seed, "batch_tokens": config.batch_tokens})
    return Fingerprint(options, {"the `tokenized_path`": digest(lengths)})


def of_stream(pipeline: Pipeline, looks: list[FirstLook]) -> Fingerprint:
    """A tokenizer counts by what it does, since one that is loaded from a checkpoint may be written differently."""
    config, task, reference = pipeline.config, pipeline.task, pipeline.texts.reference
    keys = {*keys_of_the_result(DataConfig), "buffer_size", "batch_tokens"} - SharedOptions.model_fields.keys()
    idle = idle_options(config, task.name).keys() - {"subsample_by"}  # which may be idle in one dataset alone
    keys -= {"merge_eval", *task.serving_keys(), *idle}
    options = {key: getattr(config, key) for key in keys} | {
        "packing": config.packs and "packing" in task.support.uses,
        "mix": "interleave" if config.interleaves and len(looks) > 1 else "concat",
        "encoder_decoder": task.support.encoder_decoder,
    }
    end_of_text = None if task.support.reads_conversations else pipeline.tokenizer.eos_token_id
    probe = reference.ids([PROBE]).values.tolist()
    tokenizer = digest(len(pipeline.tokenizer), probe, reference.frame, task.target_sample, end_of_text)
    datasets = [_of_dataset(pipeline, look, idle) for look in looks]
    return Fingerprint(_stored(DataConfig, options), {"the tokenizer": tokenizer}, datasets)


def _of_dataset(pipeline: Pipeline, look: FirstLook, idle: set[str]) -> DatasetFingerprint:
    entry = look.config
    options = {key: getattr(entry, key) for key in {*keys_of_the_result(DatasetConfig)} - _FINDS_FILES - idle}
    options |= {key: None for key in ("repeats", "subsample") if options[key] == 1}
    options |= {"eval_size": entry.eval_size or None, "weight": _weight(pipeline, entry)}
    if not options["subsample"]:
        del options["subsample_by"]
    handlers = [(handler.name, sorted(handler.arguments.items())) for handler in pipeline.handlers_of(entry)]
    code = {"`handlers`": code_digest(handlers, version=2)}
    if pipeline.task.support.reads_conversations:
        code["the `chat_template`"] = digest(pipeline.template_of(entry))
    parts = len(look.spool or look.source_parts)
    return DatasetFingerprint(str(entry.name), _stored(DatasetConfig, options), code, _files(look), parts)


def _weight(pipeline: Pipeline, entry: DatasetConfig) -> float | None:
    """As a share, since 3 and 1 are the same mix as 0.75 and 0.25."""
    if not pipeline.config.interleaves or len(pipeline.training) == 1:
        return None
    return float(f"{(entry.weight or 1) / sum(each.weight or 1 for each in pipeline.training):.9g}")


def _stored(section: type[DataConfig | DatasetConfig], options: dict[str, Any]) -> dict[str, Any]:
    changed = {key: value for key, value in options.items() if value != section.model_fields[key].default}
    return {key: _plain(changed[key]) for key in sorted(changed)}


def _plain(value: Any) -> Any:
    if isinstance(value, int | float | None) or (isinstance(value, str) and len(value) < 80):
        return value
    keys = value.model_dump(exclude_defaults=True) if hasattr(value, "model_dump") else value
    return _NOT_A_VALUE + digest(sorted(keys.items()) if isinstance(keys, dict) else keys)


def _files(look: FirstLook) -> list[_Files]:
    """Each is known by its size, and a few local ones by their start. The first is known by its first shard too."""
    items, files = look.source.items, []
    per_group = -(-len(items) // _MAX_FILE_GROUPS)
    for first in range(0, len(items), per_group):
        group = slice(first, first + per_group)
        names = [item.name if isinstance(item, File) else item for item in items[group] if isinstance(item, File | str)]
        if len(names) > 1:
            name = f"one of the files from {names[0]} to {names[-1]}"
        else:
            name = f"the file {names[0]}" if names else "the content"
        content = _head(items[first]) if per_group == 1 else b"", "" if first else look.first_shard.digest()
        files.append(_Files(name, digest(look.stored_sizes[group], *content)[:12]))
    return files


def _head(item: Any) -> bytes:
    if not (isinstance(item, File) and item.is_local):
        return b""
    with reading(item.name), item.open() as stream:
        return stream.read(_HEAD_BYTES)


def _changed(was: Any, now: Any, section: type[DataConfig | DatasetConfig], label: str) -> Iterator[str]:
    for key in sorted(was.options.keys() | now.options.keys()):
        field = section.model_fields.get(key)
        old, new = (own.options.get(key, field and field.default) for own in (was, now))
        if old == new:
            continue
        if key == "weight":
            yield f"the `weight`{label} is another share of the mix"
        elif any(str(value).startswith(_NOT_A_VALUE) for value in (old, new)):
            yield f"`{printable(key)}`{label} has changed"
        else:
            yield f"`{printable(key)}`{label} was {show(old)} and is now {show(new)}"
    for name, code in now.code.items():
        if was.code.get(name, code) != code:
            yield f"{name}{label} has changed"


def _changed_file(was: list[_Files], now: list[_Files]) -> tuple[str, str] | None:
    """The first that differs, and how."""
    for old, new in zip_longest(was, now):
        if old and new and old.digest == new.digest:
            continue
        if new and new.name not in (each.name for each in was):
            return new.name, "is new or has changed"
        if old and old.name not in (each.name for each in now):
            return old.name, "is gone"
        return (new or old).name, "has changed" if old and new and old.name == new.name else "comes in another place"
    return None
