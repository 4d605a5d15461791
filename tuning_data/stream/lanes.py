"""A lane is one independent reader of a stream, with its own share of the rows. Each DataLoader worker runs one."""

from typing import NamedTuple

from tuning_data.plan.seeds import Literally


class Lane(NamedTuple):
    """Lane `index` of `count`. Each `epoch` has another order."""

    index: int = 0  # type: ignore[assignment]
    count: int = 1  # type: ignore[assignment]
    epoch: int = 0

    @property
    def seed_text(self) -> Literally:
        """It seeds each buffer's shuffle, which saved positions count on. It must never change."""
        return Literally(f"Lane(index={self.index}, count={self.count}, variant={self.epoch})")

    def split(self, index: int, count: int) -> "Lane":
        """One of `count` lanes that share this one's rows. A rank's lane is split among its workers in this way."""
        return Lane(self.index + self.count * index, self.count * count, self.epoch)
