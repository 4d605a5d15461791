"""Rows to tensors. Each collator is picklable, and works alone on rows of lists, arrays or tensors."""

from tuning_data.collators.media import MediaCollator, VisionCollator
from tuning_data.collators.media import PackedMediaCollator as PackedMediaCollator
from tuning_data.collators.packed import PackedCollator
from tuning_data.collators.padded import PaddedCollator
from tuning_data.collators.pairwise import PairwiseCollator
from tuning_data.collators.ul2 import UL2Collator

__all__ = ["MediaCollator", "PackedCollator", "PaddedCollator", "PairwiseCollator", "UL2Collator", "VisionCollator"]
