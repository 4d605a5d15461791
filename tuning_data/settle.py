"""Which config is in force. A recipe's `data` section is changed only here, in this order:

1. `settle`: a registry's names become datasets, and `own_or_chatml` becomes one or the other.
2. `for_model`: the model, once it is known, says whether it is an encoder-decoder. Until then the tokenizer does.
3. `with_saved_folder`: a `tokenized_path` supplies the options that the recipe leaves to it.

Later steps may make copies with other values for their own use, as a stream does to read its held-out rows.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuning_data.compat.registry import with_registry_names
from tuning_data.compat.saved_folders import with_foreign_folder
from tuning_data.config import DataConfig, DatasetConfig
from tuning_data.config.checks import idle_options, refusals_of_task
from tuning_data.config.dataset import BENCHMARK_KEYS, BY_PROMPT, BY_ROW, CHATML, OWN_OR_CHATML
from tuning_data.config.stages import support_of, task_for, tasks_of
from tuning_data.encode.tokenizer.reference import ReferenceTokenizer
from tuning_data.errors import ConfigError, DataError, show
from tuning_data.indexed.inspection import SavedSplits
from tuning_data.indexed.saved_folder import current_manifest, folder_of
from tuning_data.media import MEDIA_COLUMNS
from tuning_data.pipeline import Pipeline, own_template
from tuning_data.read.sources import has_splits, idle_source_options, is_remote, present_files
from tuning_data.store.saved_rows import SavedRows
from tuning_data.store.tokenized_path import MANIFEST_NAME, Manifest, is_vacant, read_manifest
from tuning_data.tasks.media_columns import COUNTS
from tuning_data.tasks.task import task_class


def settle(config: DataConfig, tokenizer: Any, processor: Any = None) -> Pipeline:
    """Checks the recipe against the tokenizer. It reads no data."""
    has_own_template = bool(own_template(tokenizer, processor))
    return _pipeline(with_template_chosen(with_registry_names(config), has_own_template), tokenizer, processor)


def for_model(pipeline: Pipeline, model_config: Any) -> Pipeline:
    """The same pipeline, unless the guess from the tokenizer was wrong."""
    config, wanted = pipeline.config, getattr(model_config, "is_encoder_decoder", None)
    was_guessed = config.encoder_decoder is None and not config.has_only_a_folder
    if not was_guessed or wanted == pipeline.task.support.encoder_decoder or wanted not in tasks_of(config.stage):
        return pipeline
    return _pipeline(config.with_keys(encoder_decoder=wanted), pipeline.tokenizer, pipeline.processor)


def with_saved_folder(pipeline: Pipeline) -> Pipeline:
    """The last step before data is read. What the task that is now settled does not support is refused."""
    tokenizer, processor = pipeline.tokenizer, pipeline.processor
    if (config := with_foreign_folder(pipeline.config)) is not pipeline.config:
        pipeline = _pipeline(config, tokenizer, processor)
    elif config.has_only_a_folder and (manifest := current_manifest(pipeline)):
        try:
            pipeline = _pipeline(_as_saved(config, manifest), tokenizer, processor, manifest)
        except ConfigError as error:
            folder = config.tokenized_path
            raise DataError(f"The tokenized_path {folder} cannot be used with this recipe: {error}") from None
    if refusal := next(refusals_of_task(pipeline.config, pipeline.task.name), None):
        raise ConfigError(refusal)
    return pipeline


def for_inspection(pipeline: Pipeline, sample: int | None) -> tuple[Pipeline, SavedSplits, Manifest | None]:
    """In place of step 3: `inspect` reads datasets, and at most `sample` rows of each.

    Where a `tokenized_path` is all that is left of the data, its splits are the datasets.
    """
    config, saved = with_foreign_folder(pipeline.config), {}
    folder = folder_of(pipeline)
    if config.has_only_a_folder:
        manifest = read_manifest(folder)
    else:
        manifest = current_manifest(pipeline) if config.tokenized_path and _has_lost_files(pipeline) else None
    if manifest:
        splits = {"train": "train"} | manifest.splits
        saved = {name: SavedRows(folder, manifest, split) for name, split in splits.items()}
        config = _reading_saved_rows(config, folder, manifest)
    elif config.has_only_a_folder:
        config = config.with_keys(datasets=[config.tokenized_path])
    if sample:  # which is too small for the `phases`
        training, evaluation = (
            _first(each, sample) for each in (_without_grouped_splits(config), config.eval_datasets)
        )
        config = config.with_keys(datasets=training, eval_datasets=evaluation, phases=[])
    return _pipeline(config, pipeline.tokenizer, pipeline.processor), saved, manifest


def _has_lost_files(pipeline: Pipeline) -> bool:
    local = [each for each in pipeline.training + pipeline.evaluation + pipeline.config.benchmarks() if each.paths]
    return any(not (present_files(entry) or any(is_remote(path, entry) for path in entry.paths)) for entry in local)


def warnings_of(pipeline: Pipeline) -> list[str]:
    """About the options that have no effect, or less than they seem to."""
    if (pipeline.config.has_only_a_folder and not pipeline.saved) or _names_foreign_folder(pipeline):
        return []  # the folder has yet to say which options are in force
    stored = pipeline.saved.provenance.options if pipeline.saved else {}  # these were judged when it was made
    reasons = idle_options(pipeline.config, pipeline.task.name)
    warnings = [f"`{key}` has no effect {reason}." for key, reason in reasons.items() if key not in stored]
    for entry in [] if pipeline.saved else pipeline.training + pipeline.evaluation:
        idle = idle_source_options(entry)
        warnings += [f"`{key}` has no effect on dataset {entry.name!r}, {why}." for key, why in idle.items()]
    return [*warnings, *_warnings_of_entries(pipeline), *pipeline.task.warnings()]


def _warnings_of_entries(pipeline: Pipeline) -> Iterator[str]:
    config = pipeline.config
    weighted = {name for phase in config.phases for name, weight in phase.weights.items() if weight}
    for entry in pipeline.training:
        if weighted and entry.name not in weighted:
            yield f"None of the `phases` gives {show(entry.name)} a weight, so its rows are not trained."
        if any(map(_is_folder_with_phases, entry.paths)):
            yield (
                f"{show(entry.name)} loses the order of its `phases` when it is listed under `datasets`. To keep that "
                "order, give the folder as `tokenized_path`."
            )
    if any(entry.split_by == BY_PROMPT and (entry.eval_size or 0) >= 1 for entry in config.resolved()[0]):
        yield (
            "With a count as `eval_size`, `split_by: prompt` holds out the same prompts in another stage only if its "
            "files have the same prompts. To be sure, give a fraction."
        )
    for entry in config.benchmarks():
        if not entry.split and has_splits(entry):
            yield (
                f"The benchmark {show(entry.name)} has no `split` set, so only its `train` split is searched for. Set "
                "`split`, usually to `test`."
            )
    for key in sorted({key for entry in config.decontaminate for key in entry.changed_keys()} - BENCHMARK_KEYS):
        yield (
            f"`{key}` has no effect under `decontaminate`, which searches for every text in a benchmark. To choose "
            "among its columns or rows, use `handlers`."
        )


def _is_folder_with_phases(path: str) -> bool:
    """One of ours, or its training split."""
    with suppress(DataError, OSError, RuntimeError):  # a path that is none gets its error when it is read
        folder = Path(path).expanduser()
        manifest = read_manifest(folder.parent if folder.name == "train" else folder)
        return bool(manifest and manifest.report.phases)
    return False


def with_template_chosen(config: DataConfig, has_own_template: bool) -> DataConfig:
    """`own_or_chatml` becomes one or the other, so that stored results see the template that is used."""
    chosen = {"chat_template": None if has_own_template else CHATML}
    changes: dict[str, object] = dict(chosen) if config.chat_template == OWN_OR_CHATML else {}
    for key in ("datasets", "eval_datasets"):
        entries = getattr(config, key)
        if any(entry.chat_template == OWN_OR_CHATML for entry in entries):
            changes[key] = [
                entry.with_keys(**chosen) if entry.chat_template == OWN_OR_CHATML else entry for entry in entries
            ]
    return config.with_keys(**changes) if changes else config


def _names_foreign_folder(pipeline: Pipeline) -> bool:
    folder = folder_of(pipeline)
    return bool(pipeline.config.tokenized_path) and not is_vacant(folder) and not (folder / MANIFEST_NAME).exists()


def _pipeline(config: DataConfig, tokenizer: Any, processor: Any, saved: Manifest | None = None) -> Pipeline:
    encoder_decoder = config.encoder_decoder
    if encoder_decoder is None:
        encoder_decoder = True in tasks_of(config.stage) and _looks_like_encoder_decoder(config, tokenizer, processor)
    name = task_for(config.stage, encoder_decoder=encoder_decoder)
    task = task_class(name)(name, config, tokenizer, processor)
    task.check()
    return Pipeline(task, saved)


def _looks_like_encoder_decoder(config: DataConfig, tokenizer: Any, processor: Any) -> bool:
    """The tokenizers of T5 and BART end every text with EOS, and have no chat template."""
    sections = config, *config.datasets, *config.eval_datasets
    has_template = own_template(tokenizer, processor) or any(section.chat_template for section in sections)
    if has_template and support_of(config.stage).reads_conversations:
        return False
    return ReferenceTokenizer(tokenizer).frame[1][:1] == [tokenizer.eos_token_id]


def _as_saved(config: DataConfig, manifest: Manifest) -> DataConfig:
    """Any key that both have is equal, or the manifest would have been refused."""
    stored = {key: value for key, value in manifest.provenance.options.items() if key in type(config).model_fields}
    return config.with_keys(**stored)


def _reading_saved_rows(config: DataConfig, folder: Path, manifest: Manifest) -> DataConfig:
    """With the options under which the folder's rows stay as they are."""
    provenance = manifest.provenance
    is_text = task_class(task_for(provenance.options["stage"], encoder_decoder=False)).collator is None
    unread = ("denoiser",) if is_text else (*MEDIA_COLUMNS, COUNTS.name, "denoiser")  # rows of ids have their tokens

    def entry(name: str, split: str) -> dict[str, Any]:
        return {"name": name, "path": str(folder / split), "columns": dict.fromkeys(unread)}

    keys = {
        **{key: getattr(config, key) for key in ("cache_dir", "num_workers", "seed")},
        **{key: provenance.options.get(key) for key in ("stage", "encoder_decoder", "packing", "ul2")},
        "share_prefixes": provenance.options.get("share_prefixes", config.share_prefixes),
        "max_length": max(each.options["max_length"] for each in provenance.datasets + provenance.eval_datasets),
        "chat_template": manifest.chat_template,
        "control_tokens": "keep",  # any that are left were let through when the folder was made
        "datasets": [entry("train", "train")],
        "eval_datasets": [entry(name, split) for name, split in manifest.splits.items()],
    }
    return DataConfig.parse(keys)


def _without_grouped_splits(config: DataConfig) -> list[DatasetConfig]:
    """For a sample, of whose few groups the recipe's `eval_size` may hold out none, or all."""
    return [
        entry.with_keys(eval_size=0) if own.split_by != BY_ROW and own.eval_size else entry
        for entry, own in zip(config.datasets, config.resolved()[0])
    ]


def _first(entries: list[DatasetConfig], rows: int) -> list[DatasetConfig]:
    return [entry.with_keys(max_samples=min(rows, entry.max_samples or rows)) for entry in entries]
