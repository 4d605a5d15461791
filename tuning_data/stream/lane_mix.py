"""One lane's mix, where the weights never change. `phases.py` has the same job for a recipe with `phases`."""

from collections.abc import Iterator, Sequence
from math import inf

from tuning_data.plan.mix import Mix, next_counts
from tuning_data.stream.dataset_reader import DatasetReader


class LaneMix:
    """Says which examples come next from a lane's readers, and then whether those end a pass."""

    def __init__(self, mix: Mix, readers: Sequence[DatasetReader]) -> None:
        self._mix, self._readers = mix, readers
        self.ends_pass = False

    def next_examples(self, room: int) -> Iterator[tuple[DatasetReader, int]]:
        """How many examples to take from which reader, for one buffer. Each is to be taken before the next is asked."""
        readers = self._readers
        while not (ends_pass := self._refill()) and room > 0:
            for reader in readers if self._mix.repeats else ():
                reader.repeat()
            for reader, count in zip(readers, next_counts([reader.pending for reader in readers], room)):
                if count:
                    yield reader, count
                    room -= count
        self.ends_pass = ends_pass
        if ends_pass:
            self._start_pass()

    def _refill(self) -> bool:
        """Have every reader that can hold examples. Returns whether the pass is over."""
        for reader in self._readers:
            if not reader.refill():
                reader.check_not_empty()
                reader.state.is_finished = True
        # A lane that was dealt none of a tiny dataset has not exhausted it.
        states = [reader.state for reader in self._readers if reader.state.has_rows or not reader.state.is_finished]
        return self._mix.end([0 if state.is_finished else inf for state in states]) < inf

    def _start_pass(self) -> None:
        """Datasets that ran out start again. The rest go on, so that a large one is read to its end in time."""
        readers, weights = self._readers, self._mix.weights
        now = max(reader.state.spent / weight for reader, weight in zip(readers, weights))
        for reader in readers:
            if reader.chunk is None:
                reader.start_over()
            reader.state.is_finished = False
        if all(reader.chunk is None for reader in readers):
            for reader, weight in zip(readers, weights):
                reader.state.spent = now * weight
