"""The replacements that a processor has given, by the sizes of the media.

Images come in more sizes than there are replacements. Many processors can count an image's tokens from its size. With
the count fixed, only the shape of the tokens' grid can vary, and that follows the image's aspect ratio. So an image
whose ratio lies between two that gave one replacement gives it too.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tuning_data.encode.media.replacements import Replacement, Replacer, Sizes
from tuning_data.errors import FastPathLost
from tuning_data.media import IMAGES
from tuning_data.media.processor import MediaProcessor

_MAX_SIZES = 20_000
_WORTH_COUNTING = 16  # sizes
# Some counts leave out a setting, such as one that crops large or long images. These sizes would show that.
_PROBES = (20, 30), (300, 300), (1400, 350), (260, 900), (1300, 1100)


@dataclass
class _Ratios:
    """The lowest and the highest ratio of width to height that gave one replacement."""

    lowest: float
    highest: float


class KnownSizes:
    """Gives a row's replacements from earlier ones, where those settle them."""

    def __init__(self, processor: MediaProcessor, replacer: Replacer, ids_of: Callable[[str], np.ndarray]) -> None:
        self._processor, self._replacer, self._ids_of = processor, replacer, ids_of
        self._by_sizes: dict[Sizes, list[Replacement]] = {}
        # By the number of images in the row, an image's place among them, and its count of tokens.
        self._by_count: dict[tuple[int, int, int], dict[Replacement, _Ratios]] = {}
        self._trusts_counts: bool | None = None  # until it is worth finding out
        self.miscounts = False

    def get(self, sizes: Sizes) -> list[Replacement] | None:
        if known := self._by_sizes.get(sizes):
            return known
        found = [self._like(key, ratio) for key, ratio in self._keys(sizes)]
        return [each for each in found if each] if found and all(found) else None

    def add(self, sizes: Sizes, replacements: list[Replacement]) -> None:
        if len(self._by_sizes) >= _MAX_SIZES:
            self._by_sizes.clear()
        self._by_sizes[sizes] = replacements
        if self._trusts_counts is None and len(self._by_sizes) > _WORTH_COUNTING:
            self._trusts_counts = IMAGES in self._processor.placeholders and all(map(self._counts_right, _PROBES))
        for (key, ratio), each in zip(self._keys(sizes), replacements):
            if not self._has_count(each, key[-1]):
                self._trusts_counts, self.miscounts = False, True
                raise FastPathLost
            ratios = self._by_count.setdefault(key, {}).setdefault(each, _Ratios(ratio, ratio))
            ratios.lowest, ratios.highest = min(ratios.lowest, ratio), max(ratios.highest, ratio)

    def _keys(self, sizes: Sizes) -> list[tuple[tuple[int, int, int], float]]:
        """Each image's key and aspect ratio. There are none unless all of the row's media are images that it counts."""
        if not self._trusts_counts or any(medium != IMAGES for medium, _ in sizes):
            return []
        counts = self._processor.count_tokens([size for _, size in sizes])
        ratios = (width / height for _, (width, height) in sizes)
        return [((len(sizes), at, count), ratio) for at, (count, ratio) in enumerate(zip(counts, ratios))]

    def _like(self, key: tuple[int, int, int], ratio: float) -> Replacement | None:
        for each, ratios in self._by_count.get(key, {}).items():
            has_no_grid = each.new == self._processor.placeholders[IMAGES] * key[-1]
            if has_no_grid or ratios.lowest <= ratio <= ratios.highest:
                return each
        return None

    def _counts_right(self, size: tuple[int, int]) -> bool:
        if not (counts := self._processor.count_tokens([size])):
            return False
        replacements = self._replacer.for_blanks(self._processor.placeholders[IMAGES], ((IMAGES, size),))
        return bool(replacements and self._has_count(replacements[0], counts[0]))

    def _has_count(self, replacement: Replacement, count: int) -> bool:
        """Some processors count the tokens around an image too."""
        ids = self._ids_of(replacement.new)
        return count in (len(ids), np.isin(ids, self._processor.token_ids).sum())
