"""What a position notes of the options, the tokenizer and the files, so that a refusal can name what has changed.

It leaves out whatever cannot change the rows: names, places, evaluation sets, and options that have no effect.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tuning_data.config import DataConfig, DatasetConfig
from tuning_data.config.checks import idle_options
from tuning_data.config.dataset import SharedOptions
from tuning_data.config.effects import keys_of_the_result
from tuning_data.errors import printable, show
from tuning_data.hashing import digest
from tuning_data.pipeline import Pipeline
from tuning_data.plan.phases import phases_of
from tuning_data.read.code_digest import code_digest
from tuning_data.read.files import File
from tuning_data.read.shards import reading
from tuning_data.read.sources import idle_source_options
from tuning_data.store.rows import Rows, as_dicts
from tuning_data.stream.first_look import FirstLook

PROBE = " Hello, World! é 12\n"
_MAX_FILE_GROUPS = 64
_END_BYTES = 64 << 10
_SAMPLED_ROWS = 64
# These only choose files, so where a source has files, those are compared instead.
_FINDS_FILES = {"hub", "subset", "split", "revision", "data_dir", "data_files", "file_type"}
_NOT_A_VALUE = "#"  # begins the digest that stands for a mapping or a list


class _Files(NamedTuple):
    """One file, or several in a row where a dataset has many."""

    name: str
    digest: str


class DatasetFingerprint(msgspec.Struct):
    """`handlers` is a digest of their names and arguments, and `handler_code` of all that they do."""

    name: str
    options: dict[str, Any]
    template: str
    handlers: str
    handler_code: str
    files: list[_Files]
    file_count: int
    parts: int

    def differences(self, now: "DatasetFingerprint") -> Iterator[str]:
        label = f" of dataset {show(now.name)}"
        yield from _changed_options(self.options, now.options, DatasetConfig, label)
        if self.template != now.template:
            yield f"the `chat_template`{label} has changed"
        if self.handlers != now.handlers and self.handler_code != now.handler_code:
            yield f"`handlers`{label} has changed"
        if self.file_count != now.file_count and max(self.file_count, now.file_count) > _MAX_FILE_GROUPS:
            yield f"the `path`{label} had {self.file_count} files and now has {now.file_count}"
        elif change := _changed_file(self.files, now.files):
            yield f"{printable(change[0])}{label} {change[1]}"


class Fingerprint(msgspec.Struct):
    """Options at their defaults are left out, so that a key which a later release adds is no difference."""

    options: dict[str, Any]
    tokenizer: str = ""
    eos_token_id: int | None = None
    saved_rows: str = ""
    datasets: list[DatasetFingerprint] = []

    def differences(self, now: "Fingerprint") -> list[str]:
        if self.saved_rows != now.saved_rows:
            return ["the `tokenized_path` has changed"]
        found = list(_changed_options(self.options, now.options, DataConfig, ""))
        if self.tokenizer != now.tokenizer and not found:  # some options change what is noted of it
            found.append("the tokenizer has changed")
        if len(self.datasets) != len(now.datasets):
            was, present = ([each.name for each in own.datasets] for own in (self, now))
            return [*found, f"`datasets` was {show(was)} and is now {show(present)}"]
        pairs = list(zip(self.datasets, now.datasets))
        found += [difference for old, new in pairs for difference in old.differences(new)]
        return found or [
            f"the files of dataset {show(new.name)} are read in another way: check `path` and `file_type`"
            for old, new in pairs
            if old.parts != new.parts
        ]

    def doubts(self, now: "Fingerprint") -> Iterator[str]:
        """Changes that may well be harmless: another Python compiles other code, and a saved model has another EOS."""
        if self.eos_token_id != now.eos_token_id:
            yield "the tokenizer's `eos_token`"
        for old, new in zip(self.datasets, now.datasets):
            if old.handler_code != new.handler_code:
                yield f"the code of the handlers of dataset {show(new.name)}"


def of_saved_rows(config: DataConfig, rows: Rows) -> Fingerprint:
    options = _stored(DataConfig, {"seed": config.seed, "batch_tokens": config.batch_tokens})
    sampled = np.unique(np.linspace(0, len(rows.lengths) - 1, _SAMPLED_ROWS).astype(np.int64))
    sample = as_dicts(rows, sampled, sorted(rows.schema.names), arrays=False)
    return Fingerprint(options, saved_rows=digest(rows.lengths.astype("<i8").tobytes(), sample))


def of_stream(pipeline: Pipeline, looks: list[FirstLook]) -> Fingerprint:
    """A tokenizer counts by what it does, since one that is loaded from a checkpoint may be written differently."""
    config, task, reference = pipeline.config, pipeline.task, pipeline.texts.reference
    keys = {*keys_of_the_result(DataConfig), "buffer_size", "batch_tokens"} - SharedOptions.model_fields.keys()
    idle = idle_options(config, task.name).keys() - {
        "subsample_by",
        "split_by",
    }  # which may be idle in one dataset alone
    keys -= {"merge_eval", *task.serving_keys(), *idle}
    options = {key: getattr(config, key) for key in keys} | {
        "packing": config.packs and "packing" in task.support.uses,
        "mix": "interleave" if config.interleaves and len(looks) > 1 else "concat",
        "encoder_decoder": task.support.encoder_decoder,
        "phases": [(phase.size, phase.mix.weights) for phase in phases_of(config)],
    }
    eos = pipeline.tokenizer.eos_token_id
    added = None if task.support.reads_conversations else eos, task.planner.bos_id if config.bos_every_row else None
    probe = reference.ids([PROBE]).values.tolist()
    tokenizer = digest(len(pipeline.tokenizer), probe, reference.frame, task.target_sample, added)
    datasets = [_of_dataset(pipeline, look, idle) for look in looks]
    if pipeline.benchmarks:
        options["decontaminate"] = _NOT_A_VALUE + pipeline.benchmarks.content
    return Fingerprint(_stored(DataConfig, options), tokenizer, eos, datasets=datasets)


def _of_dataset(pipeline: Pipeline, look: FirstLook, idle: set[str]) -> DatasetFingerprint:
    entry, handlers = look.config, pipeline.handlers_of(look.config)
    left_out = {*idle, *idle_source_options(entry), *(_FINDS_FILES if look.source.has_a_size else ())}
    options = {key: getattr(entry, key) for key in {*keys_of_the_result(DatasetConfig)} - left_out}
    options |= {key: None for key in ("repeats", "subsample") if options[key] == 1}
    options |= {"eval_size": entry.eval_size or None, "weight": _weight(pipeline, entry)}
    if not options["subsample"]:
        del options["subsample_by"]
    if not entry.eval_size:
        del options["split_by"]
    in_order = [replace(handler, arguments=dict(sorted(handler.arguments.items()))) for handler in handlers]
    return DatasetFingerprint(
        name=str(entry.name),
        options=_stored(DatasetConfig, options),
        template=digest(pipeline.template_of(entry)) if pipeline.task.support.reads_conversations else "",
        handlers=code_digest([(handler.name, handler.arguments) for handler in in_order], version=2),
        handler_code=digest([handler.digest(version=4) for handler in in_order]),
        files=_files(look),
        file_count=len(look.source.items),
        parts=len(look.spool or look.source_parts),
    )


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
    """Each is known by its size, and by `_glimpse` unless there are many. The first is known by its first shard too."""
    items, files = look.source.items, []
    per_group = -(-len(items) // _MAX_FILE_GROUPS)
    for first in range(0, len(items), per_group):
        group = slice(first, first + per_group)
        names = [item.name if isinstance(item, File) else item for item in items[group] if isinstance(item, File | str)]
        if len(names) > 1:
            name = f"one of the files from {names[0]} to {names[-1]}"
        else:
            name = f"the file {names[0]}" if names else "the content"
        content = _glimpse(items[first]) if per_group == 1 else b"", "" if first else look.first_digest
        files.append(_Files(name, digest(look.stored_sizes[group], *content)[:12]))
    return files


def _glimpse(item: Any) -> bytes:
    """What costs little to know: the start and the end of a local file, or the name of a remote one."""
    file = File(f"{item}.bin") if isinstance(item, str) else item
    if not isinstance(file, File):
        return b""
    if not file.is_local:
        return file.name.rpartition("/")[2].encode()
    with reading(file.name), file.open() as stream:
        start = stream.read(_END_BYTES)
        if not file.is_seekable:
            return start
        stream.seek(max(file.size() - _END_BYTES, len(start)))
        return start + stream.read()


def _changed_options(
    was: dict[str, Any], now: dict[str, Any], section: type[DataConfig | DatasetConfig], label: str
) -> Iterator[str]:
    for key in sorted(was.keys() | now.keys()):
        field = section.model_fields.get(key)
        old, new = (options.get(key, field and field.default) for options in (was, now))
        if old == new:
            continue
        if key == "weight":
            yield f"the `weight`{label} gives it a different share of the mix"
        elif any(str(value).startswith(_NOT_A_VALUE) for value in (old, new)):
            yield f"`{printable(key)}`{label} has changed"
        else:
            yield f"`{printable(key)}`{label} was {show(old)} and is now {show(new)}"


def _changed_file(was: list[_Files], now: list[_Files]) -> tuple[str, str] | None:
    """The first that differs, and how."""
    for old, new in zip_longest(was, now):
        if old and new and old.digest == new.digest:
            continue
        if new and new.name not in (each.name for each in was):
            return new.name, "is new or has changed"
        if old and old.name not in (each.name for each in now):
            return old.name, "is gone"
        return (
            (new or old).name,
            "has changed" if old and new and old.name == new.name else "comes at another place in the order of files",
        )
    return None
