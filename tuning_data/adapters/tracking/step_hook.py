"""A forward hook that sees the passes which a trainer trains on, and no others."""

from collections.abc import Callable
from typing import Any
from weakref import WeakMethod

import torch

from tuning_data.adapters.trainer_frames import is_within


class StepHook:
    """A copy of the model gets one that does nothing. One that an error has left on the model keeps nothing alive."""

    def __init__(self, see: Callable[[dict[str, Any], Any], None] | None = None) -> None:
        self._see = see and WeakMethod(see)

    def __reduce__(self) -> tuple[Any, ...]:
        return StepHook, ()

    @torch.compiler.disable
    def __call__(self, model: Any, args: tuple[Any, ...], inputs: dict[str, Any], output: Any) -> None:
        # Generation, a reference's scores and TRL's metrics have no gradient. A callback's own pass may have one.
        if (see := self._see and self._see()) and torch.is_grad_enabled() and is_within("training_step"):
            see(inputs, output)
