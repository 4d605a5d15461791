"""Which texts the reference renders too, to check what the fast paths make of them."""

from collections.abc import Hashable

_EVERY_ROWS = 512
_EVERY_SHAPES = 64
_MAX_FEATURES = 4096


class SpotChecks:
    """Besides a steady sample of rows, whatever is unlike all that was checked before.

    Hardly two agent traces have one shape, and to check each would take longer than all other steps do. So a shape is
    *novel* only if it has a new length, a kind of message in a new position, or three in a new arrangement.
    """

    def __init__(self) -> None:
        self._until_due = 0
        self._features: set[Hashable] = set()

    def is_due(self) -> bool:
        """To be asked for each text that the reference did not render."""
        self._until_due -= 1
        if self._until_due >= 0:
            return False
        self._until_due = _EVERY_ROWS
        return True

    def check_next(self) -> None:
        self._until_due = 0

    def check_sooner(self) -> None:
        """For a text of a new shape, in which a fault is likelier than in one more row of a known shape."""
        self._until_due -= _EVERY_ROWS // _EVERY_SHAPES

    def is_novel(self, shape: tuple[Hashable, ...]) -> bool:
        return not self._features.issuperset(_features_of(shape))

    def note_checked(self, shape: tuple[Hashable, ...]) -> None:
        if len(self._features) >= _MAX_FEATURES:
            self._features.clear()
        self._features.update(_features_of(shape))


def _features_of(shape: tuple[Hashable, ...]) -> list[Hashable]:
    return [*enumerate(shape), *zip(shape, shape[1:], shape[2:])]
