"""Options that cannot go together, which are refused; and options that have no effect, which get a warning.

None of this reads data.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING

from tuning_data.config.dataset import BY_PROMPT, BY_ROW
from tuning_data.config.stages import OF_SOME_TASKS, REFUSED, TASKS, TRAINED_PARTS, Support, task_for, where_supported
from tuning_data.errors import show, suggest

if TYPE_CHECKING:
    from tuning_data.config.data import DataConfig


def refusals(config: DataConfig) -> Iterator[str]:
    """What is wrong whatever the model is."""
    if not (config.datasets or config.eval_datasets or config.tokenized_path):
        yield "Give `datasets`, the `tokenized_path` of an earlier run, or, only to evaluate, `eval_datasets`."
    yield from _refusals_of_datasets(config)
    yield from _refusals_of_phases(config)
    yield from refusals_of_task(config, task_for(config.stage, encoder_decoder=bool(config.encoder_decoder)))
    yield from _refusals_of_lengths(config)
    if config.streaming:
        yield from _refusals_of_streams(config)


def refusals_of_task(config: DataConfig, task: str) -> Iterator[str]:
    support = TASKS[task]
    for key in _unused_by(support, config):
        if key in REFUSED and key not in support.ignores:
            yield f"`{key}` is not supported {_in(support)}. Remove it.{where_supported(key, support)}"
    training, evaluation = config.resolved()
    if not support.reads_conversations and any(entry.eval_size and entry.split_by == BY_PROMPT for entry in training):
        yield f"`split_by: prompt` is not supported {_in(support)}, whose rows have no prompt. Name a column instead."
    for entry, (key, value) in product(training + evaluation, TRAINED_PARTS.items()):
        if getattr(entry, key) != value or key not in support.uses:
            continue
        if "train_on" not in support.uses or support.encoder_decoder:
            yield f"`{key}: {value}` is not supported {_in(support)}. It is for stage sft with a decoder-only model."
        elif entry.train_on == "all":
            yield f"`{key}: {value}` leaves some text untrained, and `train_on: all` would train it. Remove one."


def _refusals_of_datasets(config: DataConfig) -> Iterator[str]:
    training, evaluation = config.resolved()
    for name, uses in Counter(entry.name for entry in training + evaluation).items():
        if uses > 1:
            yield f"Two datasets are named {show(name)}. Give each its own `name`."
    if not config.interleaves and any(entry.weight for entry in training):
        yield "`weight` has no effect with `mix: concat`. Remove one of them."
    if any(entry.weight or entry.eval_size for entry in config.eval_datasets):
        yield "`weight` and `eval_size` have no meaning under `eval_datasets`. Remove them."
    for entry in training + evaluation:
        if entry.instruction_template and not entry.response_template:
            yield "`instruction_template` needs a `response_template`."
        if entry.num_samples and entry.repeats:
            yield "`num_samples` and `repeats` both set a dataset's size. Remove one."


def _refusals_of_phases(config: DataConfig) -> Iterator[str]:
    if config.phases and not config.interleaves:
        yield "`phases` interleave datasets, and `mix: concat` does not. Remove one of them."
    names = [str(entry.name) for entry in config.resolved()[0]]
    # A registry's dataset is named after its entry, once that has been looked up.
    listed = [path for entry in config.datasets if config.dataset_dir and not entry.name for path in entry.paths]
    for number, phase in enumerate(config.phases, 1):
        if not phase.size and number < len(config.phases):
            yield f"Phase {number} needs a `size`, in {config.mix_by}. Only the last of the `phases` may leave it out."
        for name in phase.weights if names else ():
            if name not in names and name not in listed:
                yield f"Phase {number} has a weight for {show(name)}, which names no dataset. {suggest(name, names)}"


def _refusals_of_lengths(config: DataConfig) -> Iterator[str]:
    training, evaluation = config.resolved()
    longest = max((entry.max_length for entry in training), default=0)
    shortest = min((entry.max_length for entry in training + evaluation), default=config.max_length)
    if config.batch_tokens and config.share_prefixes:
        yield (
            "`batch_tokens` counts every token, and `share_prefixes` computes only the distinct ones. "
            "Remove `batch_tokens`, and set `packing: true`: a pack then has `max_length` distinct tokens."
        )
    if config.batch_tokens and config.batch_tokens < longest:
        yield f"`batch_tokens` must hold the longest row. Raise it to {longest}, or lower `max_length`."
    if config.overlap + config.bos_every_row >= shortest:
        yield f"`overlap` leaves no room for new tokens in a row of {shortest}. Lower it."


def _refusals_of_streams(config: DataConfig) -> Iterator[str]:
    training = [] if config.tokenized_path else config.resolved()[0]  # a folder is planned whole, and then streamed
    if any(entry.num_samples or entry.deduplicate for entry in training):
        yield "A stream does not support `num_samples` or `deduplicate`. Remove them, or `streaming`."


def idle_options(config: DataConfig, task: str) -> dict[str, str]:
    """The keys that are set and have no effect, each with the words that say where or why."""
    support, changed = TASKS[task], _changed_keys(config)
    reasons = dict.fromkeys(_unused_by(support, config), _in(support))
    for keys, reason in _idle_conditions(config):
        reasons |= {key: reason for key in keys if key in changed and key not in reasons}
    return reasons


def _idle_conditions(config: DataConfig) -> Iterator[tuple[tuple[str, ...], str]]:
    """Keys that would have no effect in this recipe if they were set, and why."""
    training, evaluation = config.resolved()
    evaluates = bool(evaluation) or any(entry.eval_size for entry in training)
    if not config.streaming:
        yield ("buffer_size", "lanes"), "without `streaming`"
    elif config.tokenized_path:
        yield ("buffer_size",), "on a `tokenized_path`, which is shuffled as a whole"
    else:
        keys = ("executor",) if evaluates else ("executor", "num_workers")
        yield keys, "on a stream's training rows, which the DataLoader's workers tokenize"
    if not config.tokenized_path:
        yield ("rebuild",), "without a `tokenized_path`"
    if config.has_only_a_folder:  # the other keys then only describe the folder, and are compared with it
        return
    if not training:
        yield ("mix", "mix_by", "stop", "phases", "eval_size", "streaming", "decontaminate"), "without `datasets`"
    elif config.phases:
        yield ("weight",), "with `phases`, which have weights of their own"
    elif len(training) == 1:
        yield ("mix", "mix_by", "stop", "weight"), "with one dataset"
    elif not config.interleaves:
        yield ("mix_by", "stop"), "unless datasets are interleaved, by a `weight` or `mix: interleave`"
    if not config.packs:
        yield ("pack_documents", "isolate_documents"), "without `packing`"
    if not evaluates:
        yield ("merge_eval",), "without `eval_size` or `eval_datasets`"
    in_use = {BY_ROW, *(entry.split_by for entry in training if entry.eval_size)}
    if any(section.split_by not in in_use for section in (config, *config.datasets, *config.eval_datasets)):
        yield ("split_by",), "without an `eval_size` for the same dataset"
    if any("subsample_by" in entry.changed_keys() and not entry.subsample for entry in training + evaluation):
        yield ("subsample_by",), "without `subsample`"


def _unused_by(support: Support, config: DataConfig) -> list[str]:
    changed = _changed_keys(config)
    return [key for key in OF_SOME_TASKS if key in changed and key not in support.uses]


def _changed_keys(config: DataConfig) -> set[str]:
    """In `data`, or in any dataset."""
    return {key for section in (config, *config.datasets, *config.eval_datasets) for key in section.changed_keys()}


def _in(support: Support) -> str:
    return f"in stage {support.stage}{' with an encoder-decoder model' if support.encoder_decoder else ''}"
