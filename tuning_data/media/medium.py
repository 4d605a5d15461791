"""What each medium provides."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np


@dataclass(frozen=True)
class Medium(ABC):
    """One kind of media: what rows call it, how its files are read, and how a processor takes it."""

    kind: ClassVar[str]  # the `type` of its content parts
    column: ClassVar[str]
    singular: ClassVar[str]  # these two are for messages
    plural: ClassVar[str]
    flag: ClassVar[int]  # the `RowFlag` of a row that has some
    is_html_tag: ClassVar[bool] = True  # so a text may have its mark for another reason
    processor_parts: ClassVar[tuple[str, ...]]  # a processor that takes it has one of these attributes

    @property
    def mark(self) -> str:
        return f"<{self.kind}>"

    def part_of(self, processor: Any) -> Any:
        return next(filter(None, (getattr(processor, name, None) for name in self.processor_parts)), None)

    @abstractmethod
    def measure(self, reference: str, processor: Any) -> Hashable:
        """Decodes all of the file, and keeps only its size. Raises `BadRow`."""

    @abstractmethod
    def load(self, reference: str, processor: Any, media_dir: str | None = None) -> Any:
        """Raises `BadRow`."""

    @abstractmethod
    def blank(self, size: Any, processor: Any) -> Any:
        """As `load` gives for a file of this size, with nothing to see or hear."""

    @abstractmethod
    def noise(self, rng: np.random.Generator, scale: int, processor: Any) -> Any:
        """A small one, for trying a model. It grows with `scale`, which is 1 or 2."""

    @abstractmethod
    def arguments(self, loaded: list[list[Any]], processor: Any) -> dict[str, Any]:
        """For the processor's call. `loaded` has a list for each text."""

    def quick_arguments(self) -> dict[str, Any]:
        """More of those, which spare the processor work that blanks do not need."""
        return {}
