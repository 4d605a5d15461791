"""Hooks that are put on a model together, once, and taken off together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class HookSet:
    """`register` adds the hooks and returns their handles. The model keeps those, so that a copy has its own."""

    attribute: str
    register: Callable[[Any], list[Any]]

    def add_to(self, model: Any) -> None:
        if self.attribute not in vars(model):
            setattr(model, self.attribute, self.register(model))

    def remove_from(self, model: Any) -> None:
        for handle in vars(model).pop(self.attribute, ()):
            handle.remove()

    @contextmanager
    def added_to(self, model: Any) -> Iterator[None]:
        """Afterwards the model has them only if it had them before."""
        had_them = self.attribute in vars(model)
        self.add_to(model)
        try:
            yield
        finally:
            if not had_them:
                self.remove_from(model)
