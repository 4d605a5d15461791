"""When a trainer's models are checked, and when they have our hooks."""

from functools import partial
from typing import Any
from weakref import WeakSet

from transformers import TrainerCallback

from tuning_data.adapters.models import is_whole, unwrapped
from tuning_data.adapters.sharing import check
from tuning_data.adapters.sharing.folding import FOLDING_HOOKS
from tuning_data.adapters.sharing.hooks import TREE_HOOKS
from tuning_data.adapters.sharing.trial import fault_in_trial
from tuning_data.adapters.trainer_frames import trainer_frames
from tuning_data.adapters.trial import is_on_its_device


class SharingCallback(TrainerCallback):
    """Tries each model that the trainer runs, and then adds the hooks. No sequence has over `longest` tokens.

    With `folds`, the trainer makes padded batches; with `pads_left`, on both sides. The hooks that fold those would
    also fold a user's own batches, so they come off when training ends, and go back on for a later evaluation.
    """

    def __init__(self, *, longest: int, folds: bool, pads_left: bool) -> None:
        self._trial = partial(fault_in_trial, longest=longest, folds=folds, pads_left=pads_left)
        self._longest, self._folds = longest, folds
        self._passed: WeakSet[Any] = WeakSet()
        self._is_training = self._is_evaluating = False

    def check_early(self, model: Any, args: Any) -> None:
        """Not a name, nor a model that the trainer will move to a GPU: the trial is quicker and truer there."""
        inner = unwrapped(model)
        if inner and (is_on_its_device(inner, args) or not is_whole(inner)):
            self._set_up(model, args, is_trained=True)
        elif inner:  # if the user drops our callbacks, the model must still not take a tree for one sequence
            TREE_HOOKS.add_to(inner)

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._set_up_all(model, args)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self._is_training = True
        self._set_up_all(model, args)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._is_training = False
        self._stop_folding()

    def on_prediction_step(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        """No event comes before an evaluation's first batch, so after training that one is not folded."""
        if self._folds and not (self._is_training or self._is_evaluating):
            self._is_evaluating = True
            self._set_up_all(model, args)

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self._is_evaluating = False
        if not self._is_training:
            self._stop_folding()

    on_predict = on_evaluate

    def _set_up_all(self, model: Any, args: Any) -> None:
        self._set_up(model, args, is_trained=True)
        if (reference := _reference_model()) is not None:
            self._set_up(reference, args, is_trained=False)

    def _set_up(self, model: Any, args: Any, *, is_trained: bool) -> None:
        inner = unwrapped(model)
        reason = check.why_arguments_differ(args)
        reason = reason or check.why_model_differs(model, args, longest=self._longest, is_trained=is_trained)
        if not reason and inner not in self._passed:
            reason = check.why_trial_fails(self._trial, inner, args)
        if reason:
            raise check.refusal(reason if is_trained else f"in the reference model, {reason}")
        self._passed.add(inner)
        TREE_HOOKS.add_to(inner)
        if self._folds:
            FOLDING_HOOKS.add_to(inner)

    def _stop_folding(self) -> None:
        for model in self._passed:
            FOLDING_HOOKS.remove_from(model)


def stop_folding(model: Any) -> None:
    """For a model that an earlier trainer set up, and did not train to the end."""
    if inner := unwrapped(model):
        FOLDING_HOOKS.remove_from(inner)


def _reference_model() -> Any:
    """The trainer's attribute or, while the trainer is being built, its argument."""
    references = (getattr(names["self"], "ref_model", names.get("ref_model")) for names in trainer_frames())
    return next((reference for reference in references if reference is not None), None)
