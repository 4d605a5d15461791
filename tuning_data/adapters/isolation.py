"""Whether a model, as it will be trained, keeps the documents of a pack apart."""

import inspect
import logging
import sys
from dataclasses import replace
from functools import partial
from typing import Any

from transformers import TrainerCallback

from tuning_data.adapters.models import is_whole, unwrapped
from tuning_data.adapters.pack_trial import fault_in_trial
from tuning_data.adapters.parallelism import UlyssesCollator, parallelism_of, why_split_breaks_packs
from tuning_data.adapters.trial import is_on_its_device, outcome_on, unusual_layers, virtual_token_adapter
from tuning_data.collators import PackedCollator, PackedMediaCollator
from tuning_data.errors import ConfigError

logger = logging.getLogger(__name__)

# A function that a model's source file has, and the package whose kernel takes its place.
_KERNELS = {
    "torch_chunk_gated_delta_rule": "flash-linear-attention",
    "mamba2_chunk_scan": "mamba-ssm",
    "causal_conv1d_fn": "causal-conv1d",
}
_KERNELS_WITHOUT_BOUNDARIES = "mamba_selective_scan", "chunk_kimi_delta_attention"


class PackCheck(TrainerCallback):
    """Refuses packs that would leak. As a callback, it sees the model once the trainer has loaded and wrapped it.

    It also tells `collator` whether the model needs each batch as a single line, or text with all its position axes.
    """

    def __init__(
        self, collator: PackedCollator | PackedMediaCollator, pack_length: int, lines: int, remedy: str
    ) -> None:
        self._collator, self._pack_length, self._lines, self._remedy = collator, pack_length, lines, remedy
        self._passed: int | None = None

    def check_early(self, model: Any, args: Any) -> None:
        """Not a name, nor a model that the trainer will move to a GPU: the trial is quicker and truer there."""
        inner = unwrapped(model)
        if inner and (is_on_its_device(inner, args) or not is_whole(inner)):
            self._check(model, args)
        else:
            self._refuse(why_split_breaks_packs(model, args))

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._check(model, args)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._refuse(why_split_breaks_packs(model, args))

    def why_packs_leak(self, model: Any, args: Any) -> str | None:
        """The reason, or None for a model that isolates documents."""
        if reason := why_split_breaks_packs(model, args) or _why_adapter_leaks(model):
            return reason
        if self._passed == id(model):
            return None
        inner = unwrapped(model)
        if inner is None:
            logger.warning(
                "Packed documents were not checked for leaks into each other, as %s is not a Transformers model.",
                type(model).__name__,
            )
            return None
        if getattr(inner.config.get_text_config(), "alibi", False):  # a trial is too short to show it
            return "ALiBi's biases ignore `position_ids`, so far into a pack they lose their precision"
        # The kernels of other kinds of layer take one line only, and so does flash attention under Ulysses.
        self._collator.flatten = bool(unusual_layers(inner)) or parallelism_of(args).sp_enabled
        fault = self._fault(inner, args)
        if fault and isinstance(self._collator, PackedMediaCollator) and self._collator.position_axes:
            self._collator.has_axes_for_text = True
            fault = self._fault(inner, args)
        if fault:
            return _explained(inner, fault)
        self._passed = id(model)
        return None

    def _check(self, model: Any, args: Any) -> None:
        self._refuse(self.why_packs_leak(model, args))

    def _refuse(self, reason: str | None) -> None:
        if reason:
            raise ConfigError(f"Packing is refused, as documents could leak into each other: {reason}. {self._remedy}")

    def _fault(self, model: Any, args: Any) -> str | None:
        unpadded = replace(self._collator, pad_to_multiple_of=None)
        if isinstance(unpadded, PackedMediaCollator):
            unpadded.stand_ins = ()
        collator = UlyssesCollator(unpadded) if parallelism_of(args).sp_enabled else unpadded
        trial = partial(fault_in_trial, collator=collator, lines=self._lines, pack_length=self._pack_length)
        return outcome_on(model, args, trial)


def _why_adapter_leaks(model: Any) -> str | None:
    adapter = virtual_token_adapter(model)
    return adapter and f"{adapter} adds virtual tokens, and all of a row's documents then see each other"


def _explained(model: Any, fault: str) -> str:
    """The trial has decided. This adds the likely cause."""
    name, source = type(model).__name__, sys.modules[type(model).__module__]
    if kernels := [package for function, package in _KERNELS.items() if hasattr(source, function)]:
        kinds = ", ".join(unusual_layers(model)) or "recurrent"
        carries = f"{name} has layers ({kinds}) that carry state from one document to the next"
        if any(hasattr(source, function) for function in _KERNELS_WITHOUT_BOUNDARIES):
            return f"{carries}, with any kernel"
        return f"{carries} unless they run on a GPU, with {' and '.join(kernels)} installed; {fault}"
    if "position_ids" not in inspect.signature(model.base_model.forward).parameters:
        return f"{name} does not read `position_ids`, which mark where documents start"
    return fault
