"""How rows become batches for one model and trainer: the collator, its padding, and whether packs are safe."""

import logging
from dataclasses import dataclass
from typing import Any

from transformers import TrainerCallback

from tuning_data.adapters.isolation import PackCheck
from tuning_data.adapters.media_check import MediaCheck
from tuning_data.adapters.models import DENSE_ATTENTION, attention_of, unwrapped
from tuning_data.adapters.parallelism import UlyssesCollator, parallelism_of, why_split_breaks_packs, width_multiple
from tuning_data.adapters.serving import Serving, keeps_documents_apart
from tuning_data.collators import PackedMediaCollator
from tuning_data.collators._tree import collate_tree
from tuning_data.errors import ConfigError

logger = logging.getLogger(__name__)

_LAYOUT_KEY = "tuning_data_batch_layout"


@dataclass
class Batching:
    """The trainer's collator, whose widths are a `multiple`. `pack_check` is set if documents share a line."""

    collator: Any
    multiple: int | None
    pack_check: PackCheck | None


def batching_for(
    serving: Serving, usual: Any, media: MediaCheck, model: Any, args: Any, *, pack_length: int, lines: int
) -> Batching:
    """`usual` is the collator that suits the rows, and `lines` the most rows that it will be given."""
    task, config, collator, check = serving.task, serving.task.config, usual, None
    if config.share_prefixes:
        return Batching(collate_tree if task.is_causal_lm else usual, None, None)
    if config.batch_tokens:
        collator = _packed(serving, usual.pad_token_id, media)
        check = PackCheck(collator, config.batch_tokens, 1, "Remove `batch_tokens`, or use sdpa attention.")
        if not (_can_flatten(check, model, args) and _can_flatten_media(serving, collator, args)):
            collator, check = serving.collator_for(usual.pad_token_id, packed=False), None
    elif keeps_documents_apart(task.collator):
        collator = _packed(serving, usual.pad_token_id, media)
        may_mingle = "isolate_documents" in task.support.uses
        remedy = "`isolate_documents: false`, or `packing: false`" if may_mingle else "`packing: false`"
        check = PackCheck(collator, pack_length, min(lines, 2), f"Set {remedy}.")
        check.check_early(model, args)
    collator.pad_to_multiple_of = multiple = width_multiple(model, args)
    if not parallelism_of(args).sp_enabled:
        return Batching(collator, multiple, check)
    if config.batch_tokens and not check:
        raise ConfigError(
            "Sequence parallelism (Ulysses) needs the same number of rows in every batch. Remove `batch_tokens`."
        )
    return Batching(UlyssesCollator(collator), multiple, check)


def _packed(serving: Serving, pad_token_id: int, media: MediaCheck) -> Any:
    collator = serving.collator_for(pad_token_id, packed=True)
    return media.suited(collator) if isinstance(collator, PackedMediaCollator) else collator


def _can_flatten_media(serving: Serving, collator: Any, args: Any) -> bool:
    reason = next(filter(None, (collator.unpacked.get(medium) for medium in serving.media)), None)
    if reason and args.process_index == 0:
        logger.warning(
            "Batches are padded instead of flattened, as rows with media cannot be packed for this model: %s.", reason
        )
    return not reason


def _can_flatten(check: PackCheck, model: Any, args: Any) -> bool:
    """One long line needs no padding, but pays only if attention skips the pairs of tokens that are masked."""
    if attention_of(model, args) in DENSE_ATTENTION:
        return False
    reason = check.why_packs_leak(model, args) if unwrapped(model) else why_split_breaks_packs(model, args)
    if reason and args.process_index == 0:
        logger.warning("Batches are padded instead of flattened, as documents could leak into each other: %s.", reason)
    return not reason


class BatchLayoutCallback(TrainerCallback):
    """Keeps the layout of `batch_tokens` in checkpoints, since each layout groups rows in its own way."""

    def __init__(self, flatten: bool) -> None:
        self._layout = {"version": 1, "flatten": flatten}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Releases that stored no layout flattened wherever the model allowed it.
        stored = state.stateful_callbacks.get(_LAYOUT_KEY, self._layout | {"flatten": True})
        if state.global_step and stored != self._layout and args.process_index == 0:
            logger.warning(
                "The checkpoint's batches were grouped for another attention implementation, or by an earlier release. "
                "The rest of this epoch may repeat some rows and skip others."
            )
        state.stateful_callbacks[_LAYOUT_KEY] = self._layout
