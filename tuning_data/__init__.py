"""The data layer for fine-tuning with Hugging Face Trainer, TRL and Accelerate."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tuning_data.errors import ConfigError, DataError

if TYPE_CHECKING:
    from tuning_data.config import DataConfig, DatasetConfig
    from tuning_data.module import DataModule
    from tuning_data.read.handlers import register_handler
    from tuning_data.vocabulary import apply_tokenizer

__all__ = [
    "ConfigError",
    "DataConfig",
    "DataError",
    "DataModule",
    "DatasetConfig",
    "apply_tokenizer",
    "register_handler",
]

_HOMES = {
    "DataConfig": "config",
    "DatasetConfig": "config",
    "DataModule": "module",
    "apply_tokenizer": "vocabulary",
    "register_handler": "read.handlers",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that commands start without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
