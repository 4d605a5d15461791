"""Which media a model, as it will be trained, can take in a recipe's batches. This reads no data."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tuning_data.adapters.media_trial import attends_both_ways, fault_with_media
from tuning_data.adapters.miniature import miniature_of
from tuning_data.adapters.models import DENSE_ATTENTION, attention_of, unwrapped
from tuning_data.adapters.parallelism import parallelism_of
from tuning_data.adapters.position_axes import PositionAxes
from tuning_data.adapters.stock_trainers import trainer_of
from tuning_data.adapters.trial import outcome_of, outcome_on, unusual_layers
from tuning_data.collators import MediaCollator, PackedMediaCollator
from tuning_data.media import Medium
from tuning_data.tasks.task import Task

_BOTH_WAYS = "the model's media tokens attend to each other in both directions, which flash attention cannot do"
_SCALED_BY_LENGTH = "dynamic", "longrope"  # kinds of rotary embedding that depend on the highest position


class MediaCheck:
    """Tries each of some media. `refusals` are for the task, and `suited` gives a collator what the trials found."""

    def __init__(self, task: Task, media: Sequence[Medium], model: Any, args: Any) -> None:
        self._task, self._model, self._args = task, unwrapped(model), args
        self._attention = attention_of(model, args)
        self._layout: dict[str, Any] = {}
        self._pack_faults: dict[Medium, str] = {}
        self.refusals: dict[Medium, str] = {}
        if media and (reason := _why_none(task, args)):
            self.refusals = {medium: f"Rows with {medium.plural} are refused, as {reason}." for medium in media}
        elif task.config.batch_tokens:  # which pads where it cannot pack
            self._try_packs([] if self._attention in DENSE_ATTENTION else media, task.config.batch_tokens)
        elif task.packing:
            self._try_packs(media, max(entry.max_length or 0 for entry in (task.config, *task.config.datasets)))
            self.refusals = {
                medium: f"Rows with {medium.plural} cannot be packed for this model: {fault}. Set `packing: false`."
                for medium, fault in self._pack_faults.items()
                if self._model
            }

    def suited(self, collator: PackedMediaCollator) -> PackedMediaCollator:
        return replace(collator, **self._layout, unpacked=self._pack_faults)

    def _try_packs(self, media: Sequence[Medium], pack_length: int) -> None:
        if self._model is None or not self._task.taken_media:
            self._pack_faults = dict.fromkeys(media, "packs cannot be tried on a model that is not loaded yet")
            return
        self._layout = {
            "flatten": bool(unusual_layers(self._model)),
            "position_axes": PositionAxes.of(self._model),
            "hides_boundaries": "flash" in self._attention,
        }
        self._pack_faults = self._faults(media, self._layout, pack_length)
        if self._pack_faults and self._may_run_positions_on():
            layout = self._layout | {"runs_positions_on": True}
            if (faults := self._faults(media, layout, pack_length)).keys() < self._pack_faults.keys():
                self._layout, self._pack_faults = layout, faults

    def _may_run_positions_on(self) -> bool:
        rotation = repr(getattr(self._model.config.get_text_config(), "rope_parameters", None))
        is_relative = "rope_type" in rotation and not any(kind in rotation for kind in _SCALED_BY_LENGTH)
        return is_relative and not any(self._layout.values())

    def _faults(self, media: Sequence[Medium], layout: dict[str, Any], pack_length: int) -> dict[Medium, str]:
        collator, faults = PackedMediaCollator(self._task.processor, 0, **layout), dict[Medium, str]()
        for at, medium in enumerate(media):
            passed = [each for each in media[:at] if each not in faults]
            trial = partial(_fault_beside, medium=medium, passed=passed, collator=collator, pack_length=pack_length)
            if fault := self._why_flash_differs(medium) or outcome_on(self._model, self._args, trial):
                faults[medium] = fault
        return faults

    def _why_flash_differs(self, medium: Medium) -> str | None:
        """What stands in for flash attention in a trial would drop such a mask in the pack and alone alike."""
        if "flash" not in self._attention:
            return None

        def trial(subject: Any) -> str | None:
            return _BOTH_WAYS if attends_both_ways(subject, medium, MediaCollator(self._task.processor, 0)) else None

        def subject() -> Any:
            return miniature_of(self._model, "eager").to(self._args.device)

        return outcome_of(trial, subject, f"a trial of {type(self._model).__name__}", self._model, self._args)


def _fault_beside(
    model: Any, medium: Medium, passed: list[Medium], collator: MediaCollator, pack_length: int
) -> str | None:
    """Some models pack each medium by itself, and not two in one batch."""
    others = [each for each in passed if not collator.media.have_one_tower(each, medium)]
    return fault_with_media(model, medium, others, collator, pack_length)


def _why_none(task: Task, args: Any) -> str | None:
    if trainer_of(task, args).is_experimental:
        return "the ORPO and CPO trainers do not support them. Use DPO"
    if parallelism_of(args).cp_enabled or parallelism_of(args).sp_enabled:
        return (
            "context and sequence parallelism would separate their tokens from their features. Train without that "
            "parallelism"
        )
    return None
