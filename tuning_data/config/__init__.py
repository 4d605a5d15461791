"""Recipes as checked objects. `docs/recipe.md` describes every key."""

from tuning_data.config.data import DataConfig, MixUnit, StopRule
from tuning_data.config.dataset import COLUMN_ALIASES, COLUMNS, MESSAGE_KEYS, DatasetConfig, FileType
from tuning_data.config.ul2 import Denoiser, UL2Config

__all__ = [
    "COLUMNS",
    "COLUMN_ALIASES",
    "MESSAGE_KEYS",
    "DataConfig",
    "DatasetConfig",
    "Denoiser",
    "FileType",
    "MixUnit",
    "StopRule",
    "UL2Config",
]
