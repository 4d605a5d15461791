"""Some models give each token a position in time, height and width. They compute those for whole lines only."""

import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from tuning_data.adapters.miniature import shrunk


@dataclass
class PositionAxes:
    """The model's own `get_rope_index`, on a copy without weights, so that it can go to a DataLoader's workers."""

    model_class: type
    config: Any

    @classmethod
    def of(cls, model: Any) -> "PositionAxes | None":
        """None for a model whose positions have one axis."""
        owner = next((module for module in model.modules() if hasattr(module, "get_rope_index")), None)
        if owner is None:
            return None
        # Sharding gives a module a subclass that cannot be pickled.
        own_class = next(kind for kind in type(owner).__mro__ if not kind.__name__.startswith("FSDP"))
        return cls(own_class, shrunk(owner.config, "eager"))

    def __reduce__(self) -> tuple[Any, ...]:
        return PositionAxes, (self.model_class, self.config)

    def __call__(self, batch: dict[str, Any]) -> torch.Tensor:
        batch = {"mm_token_type_ids": torch.zeros_like(batch["input_ids"])} | batch
        names = inspect.signature(self._model.get_rope_index).parameters
        return self._model.get_rope_index(**{name: batch[name] for name in names if name in batch})[0]

    @cached_property
    def _model(self) -> Any:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            return self.model_class(self.config)
