"""Setting a stream up: finding its datasets' parts, and how they are mixed."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from tuning_data.config import DataConfig
from tuning_data.errors import show
from tuning_data.hashing import digest
from tuning_data.indexed.prepare import Prepared, prepare_indexed
from tuning_data.pipeline import Pipeline
from tuning_data.plan.mix import Mix, set_shares
from tuning_data.plan.phases import phases_of
from tuning_data.ranks import is_main_process
from tuning_data.report import Report
from tuning_data.stream import fingerprint
from tuning_data.stream.buffers import LiveBuffers
from tuning_data.stream.dataset_reader import StreamedDataset
from tuning_data.stream.first_look import FirstLook, SizeUnit, first_looks
from tuning_data.stream.held_out import stream_evaluation
from tuning_data.stream.phases import phase_reports
from tuning_data.stream.position import POSITION_VERSION, Position, Rules
from tuning_data.stream.position_v1 import Version1
from tuning_data.stream.saved_buffers import SavedBuffers
from tuning_data.stream.stream import Stream

logger = logging.getLogger(__name__)


def prepare_stream(pipeline: Pipeline) -> Prepared[Stream]:
    config, task = pipeline.config, pipeline.task
    if config.tokenized_path:
        return _of_saved_rows(pipeline)
    # First, so that a file which changes while rows are held out of it is refused.
    looks = first_looks(pipeline.training, config.buffer_size)
    _warn_of_poor_order(config, looks)
    evaluation, held_out = stream_evaluation(pipeline)
    mix, units = _mix(config, looks)
    datasets = [
        StreamedDataset(
            number,
            look.config.model_copy(update={"max_samples": None}),
            pipeline.shard_encoder(look.config),
            look.parts,
            pipeline.rejected_file(look.config),
            held_out,
            look.spool,
            unit,
        )
        for number, (look, unit) in enumerate(zip(looks, units))
    ]
    rules = Rules(weights=list(mix.weights), seed_names=[str(entry.name) for entry in pipeline.training])
    beginning = Position(POSITION_VERSION, fingerprint.of_stream(pipeline, looks), rules, config.lanes)
    buffers = LiveBuffers(task, task.planner, mix, datasets, phases_of(config))
    return evaluation.with_train(Stream(buffers, task.has_noise, beginning, Version1.of_stream(pipeline, looks)))


def report_so_far(pipeline: Pipeline, data: Prepared[Stream]) -> Report:
    """With what the lanes of this process and its workers have read."""
    counts = data.train.progress.counts()
    if not counts:
        return data.report
    reports = {name: own.report for name, own in counts.items()}
    set_shares(reports, {name: own.training_rows for name, own in counts.items()}, pipeline.config.mix_by)
    for entry in pipeline.training:
        reports[str(entry.name)].repeats = entry.repeats or 1.0
    phases = phase_reports(phases_of(pipeline.config), [own.phases for own in counts.values()])
    return replace(data.report, datasets=reports, phases=phases)


def _of_saved_rows(pipeline: Pipeline) -> Prepared[Stream]:
    config, saved = pipeline.config, prepare_indexed(pipeline)
    lengths = saved.train.lengths.astype("<i8").tobytes()
    beginning = Position(POSITION_VERSION, fingerprint.of_saved_rows(config, saved.train), Rules(), config.lanes)
    buffers, version_1 = SavedBuffers(saved.train, config.seed), Version1(digest(config.seed, lengths))
    return saved.with_train(Stream(buffers, pipeline.task.has_noise, beginning, version_1))


def _warn_of_poor_order(config: DataConfig, looks: list[FirstLook]) -> None:
    if (names := [look.config.name for look in looks if look.stays_in_order]) and is_main_process():
        logger.warning(
            "The rows of %s stream in nearly the order of their files, the same in every epoch: only those in one "
            "buffer are shuffled. These files can be read only from their start, and are remote or too large to copy "
            "for shuffling. Save them on this machine as uncompressed JSON Lines or as many small files, and use "
            "`subsample` in place of any `max_samples`. Or set `tokenized_path`, which shuffles all rows.",
            show(names),
        )
    unsized = [look.config.name for look in looks if not (look.source.has_a_size or look.config.max_samples)]
    if unsized and len(looks) > 1 and not config.interleaves and is_main_process():
        logger.warning(
            "The size of %s is unknown, so their rows will not be spread evenly over the epoch. Give each dataset a "
            "`weight`.",
            show(unsized),
        )


def _mix(config: DataConfig, looks: list[FirstLook]) -> tuple[Mix, Sequence[SizeUnit | None]]:
    """Concatenated datasets advance together, as a shuffle of the whole would have them, and so weigh their sizes.

    Also gives each dataset's `size_unit`, unless its cost is in tokens or as the recipe says.
    """
    no_units, forms = [None] * len(looks), {look.form for look in looks}
    if config.interleaves:
        return Mix([look.config.weight or 1.0 for look in looks], config.mix_by, config.stop), no_units
    mix = Mix([sum(look.stored_sizes) for look in looks], "tokens", "all_exhausted_without_replacement")
    if len(looks) == 1 or (len(forms) == 1 and None not in forms):
        return mix, no_units
    sizes, units = zip(*(look.size() for look in looks))
    return replace(mix, weights=[size * (look.config.repeats or 1) for size, look in zip(sizes, looks)]), units
