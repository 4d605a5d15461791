"""From what a checkpoint holds to a position, if the stream at hand is still the one that was saved."""

import logging
from typing import Any

import msgspec

from tuning_data.errors import ConfigError
from tuning_data.ranks import is_main_process
from tuning_data.stream.position import EDITION, POSITION_VERSION, Position, decoded, refuse_unknown, unusable
from tuning_data.stream.stream import Stream

logger = logging.getLogger(__name__)

_DIFFERENCES_SHOWN = 5


class _Versioned(msgspec.Struct):
    version: int


def resumed(stream: Stream, saved: Any, start: Position, afresh: str) -> Position:
    """`start` is where the run would otherwise begin, and `afresh` says how to go on without the position."""
    refuse_unknown("version", version := decoded(saved, _Versioned, afresh).version, POSITION_VERSION)
    position = stream.version_1.upgraded(saved, start, afresh) if version == 1 else decoded(saved, Position, afresh)
    refuse_unknown("edition", position.rules.edition, EDITION)
    if differences := position.fingerprint.differences(start.fingerprint)[:_DIFFERENCES_SHOWN]:
        raise ConfigError(
            f"The stream was saved with other `data` options or files: {'; '.join(differences)}. Undo that change to "
            f"resume. {afresh}"
        )
    if damage := _damage(position, start):
        raise unusable(damage, afresh)
    was, now = position.rules.token_batches, start.rules.token_batches
    if was and now and was.flatten and not now.flatten:
        raise ConfigError(
            "The stream was saved with each batch of `batch_tokens` flattened into one long sequence. This attention "
            "implementation pads batches, which would make them far exceed `batch_tokens`. Resume with the same "
            f"attention implementation. {afresh}"
        )
    if (doubts := list(position.fingerprint.doubts(start.fingerprint))) and is_main_process():
        logger.warning(
            "Since the stream was saved, this has changed: %s. If that changes the rows, some rows of the buffers in "
            "use may be repeated or missed.",
            "; ".join(doubts),
        )
    if start.lanes and position.lanes and start.lanes != position.lanes and is_main_process():
        logger.warning("`lanes` has no effect on a resumed stream, which keeps its %s lanes.", position.lanes)
    return msgspec.structs.replace(position, fingerprint=start.fingerprint)


def _damage(position: Position, start: Position) -> str | None:
    was, now = position.rules, start.rules
    if (len(was.weights), len(was.seed_names)) != (len(now.weights), len(now.seed_names)):
        return "it was saved for other datasets"
    if (was.token_batches and was.token_batches.budget) != (now.token_batches and now.token_batches.budget):
        return "it was saved for another `batch_tokens`"
    if (position.served or position.marks) and not (position.lanes and position.stride):
        return "it lacks `lanes` or `stride`"
    if any(mark.buffer.rows > mark.rows for mark in position.marks.values()):
        return "a lane's buffer starts after its rows"
    return None
