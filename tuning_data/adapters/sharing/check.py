"""Sets a trainer's models up to share prefixes, or says why that would not be the same training."""

import inspect
import traceback
from functools import partial
from typing import Any
from weakref import WeakSet

from transformers import Trainer, TrainerCallback

from tuning_data.adapters.miniature import miniature_of
from tuning_data.adapters.models import DENSE_ATTENTION, attention_of, is_whole, set_attention, unwrapped
from tuning_data.adapters.parallelism import parallelism_of, uses_data_parallel
from tuning_data.adapters.sharing.folding import add_folding_hooks
from tuning_data.adapters.sharing.hooks import add_tree_hooks
from tuning_data.adapters.sharing.scoring import add_scoring_hooks
from tuning_data.adapters.sharing.trial import fault_in_trial
from tuning_data.adapters.trial import (
    can_run,
    has_exact_arithmetic,
    is_on_its_device,
    outcome_of,
    unusual_layers,
    virtual_token_adapter,
)
from tuning_data.errors import ConfigError

_AUXILIARY_LOSS = (
    "the auxiliary loss of a mixture of experts would count a shared token once "
    "(`router_aux_loss_coef: 0` turns that loss off)"
)


class SharingCallback(TrainerCallback):
    """Tries each model that the trainer runs, and then adds the hooks.

    With `folds`, the trainer makes padded batches; with `pads_left`, on both sides. No sequence exceeds `longest`.
    """

    def __init__(self, *, longest: int, folds: bool, pads_left: bool) -> None:
        self._trial = partial(fault_in_trial, longest=longest, folds=folds, pads_left=pads_left)
        self._folds = folds
        self._ready: WeakSet[Any] = WeakSet()

    def check_early(self, model: Any, args: Any) -> None:
        """Not a name, nor a model that the trainer will move to a GPU: the trial is quicker and truer there."""
        inner = unwrapped(model)
        if inner and (is_on_its_device(inner, args) or not is_whole(inner)):
            self._set_up(model, args)

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._set_up(model, args)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        trainer = calling_trainer()
        if getattr(trainer, "aux_loss_enabled", False):  # `SFTTrainer` adds it to plain arguments too
            raise refusal(_AUXILIARY_LOSS)
        self._set_up(model, args)
        if (reference := getattr(trainer, "ref_model", None)) is not None:
            self._set_up(reference, args, is_trained=False)

    def _set_up(self, model: Any, args: Any, *, is_trained: bool = True) -> None:
        inner = unwrapped(model)
        reason = why_arguments_differ(args) or _why_model_differs(model, args, is_trained)
        if reason := reason or (None if inner in self._ready else self._fault(inner, args)):
            raise refusal(reason if is_trained else f"as to the reference model, {reason}")
        add_tree_hooks(inner)
        if self._folds:
            add_folding_hooks(inner)
            add_scoring_hooks(inner)
        self._ready.add(inner)

    def _fault(self, model: Any, args: Any) -> str | None:
        """Half precision hides a small error, so a small model in float32 must pass too."""
        attention, name = attention_of(model, args), type(model).__name__
        small = f"a trial of {name}, on a small model of its config"
        dense = attention if attention in DENSE_ATTENTION else "eager"

        def small_with_the_same_kernel() -> Any:
            miniature = miniature_of(model, dense).to(args.device)
            set_attention(miniature.config, attention)
            return miniature

        if can_run(model, args):
            fault = outcome_of(self._trial, lambda: model, f"a trial of {name}", model, args)
        else:
            fault = outcome_of(self._trial, small_with_the_same_kernel, f"{small}, under {attention}", model, args)
        if fault or has_exact_arithmetic(model):
            return fault
        return outcome_of(self._trial, lambda: miniature_of(model, dense).float(), small, model, args)


def refusal(reason: str) -> ConfigError:
    return ConfigError(f"Sharing prefixes would not give the same training: {reason}. Remove `share_prefixes`.")


def why_arguments_differ(args: Any) -> str | None:
    parallelism = parallelism_of(args)
    if parallelism.cp_enabled or parallelism.sp_enabled:
        return "context and sequence parallelism cut a batch's line apart, and with it the paths"
    if args.neftune_noise_alpha:
        return "`neftune_noise_alpha` scales its noise by the length of a batch's line"
    return None


def calling_trainer() -> Any:
    """A callback is not told of the trainer, which alone knows the reference model. But it is called by it."""
    frames = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((caller for caller in frames if isinstance(caller, Trainer)), None)


def _why_model_differs(model: Any, args: Any, is_trained: bool) -> str | None:
    """What a short trial cannot show, or would not explain."""
    if (inner := unwrapped(model)) is None:
        return f"{type(model).__name__} is no Transformers model, so its attention cannot be reached"
    if uses_data_parallel(model, args):
        return (
            "with several GPUs in one process, `DataParallel` splits batches by their lines; "
            "`accelerate launch` starts a process for each GPU instead"
        )
    if adapter := virtual_token_adapter(model):
        return f"{adapter} adds virtual tokens before each line"
    name, config = type(inner).__name__, inner.config.get_text_config()
    if kinds := unusual_layers(inner):
        return f"{name} has recurrent or other layers ({', '.join(kinds)}) that take all of a line for one sequence"
    if is_trained and _has_auxiliary_loss(config, args):
        return _AUXILIARY_LOSS
    if getattr(config, "attn_temperature_tuning", False):  # only from thousands of tokens on
        return f"{name} scales its attention by a token's place in the line, and not by its position"
    return None


def _has_auxiliary_loss(config: Any, args: Any) -> bool:
    """TRL's trainers add it wherever its weight is not 0. `Trainer` leaves that to the model's config."""
    weight = getattr(args, "router_aux_loss_coef", None)
    weight = getattr(config, "router_aux_loss_coef", 0) if weight is None else weight
    is_asked_for = getattr(config, "output_router_logits", None)
    return bool(weight) and is_asked_for is not None and (is_asked_for or hasattr(args, "router_aux_loss_coef"))
