"""Rows to tensors. Each collator is picklable, and works alone on rows of lists, arrays or tensors."""

from tuning_data.collators.packed import PackedCollator
from tuning_data.collators.padded import PaddedCollator
from tuning_data.collators.pairwise import PairwiseCollator
from tuning_data.collators.ul2 import UL2Collator
from tuning_data.collators.vision import VisionCollator

__all__ = ["PackedCollator", "PaddedCollator", "PairwiseCollator", "UL2Collator", "VisionCollator"]
