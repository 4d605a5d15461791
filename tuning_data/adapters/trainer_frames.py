"""A callback is not told of the trainer. But it is called by it."""

import inspect
import traceback
from collections.abc import Iterator
from typing import Any

from transformers import Trainer


def trainer_frames() -> Iterator[dict[str, Any]]:
    """The local variables of each method of a trainer that led to this call, from the innermost."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if isinstance(frame.f_locals.get("self"), Trainer):
            yield frame.f_locals


def is_within(method: str) -> bool:
    return any(frame.f_code.co_name == method for frame, _ in traceback.walk_stack(inspect.currentframe()))
