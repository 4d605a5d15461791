"""The model that DPO's rewards are measured against. `train` records it, so that `evaluate` gives the same figures."""

import logging
from pathlib import Path
from typing import Any

import msgspec

from tuning_data.cli.loading import ADAPTER, REFERENCE_RECORD, model_alone, with_base_model
from tuning_data.cli.runs import Run
from tuning_data.errors import ConfigError
from tuning_data.ranks import is_main_process
from tuning_data.store.disk import write_whole, writing

logger = logging.getLogger(__name__)

_KEYS = "model_name_or_path", "model_revision", ADAPTER


class _Record(msgspec.Struct):
    model: dict[str, str]  # as in a recipe
    version: int = 1


def record_reference(run: Run) -> None:
    """It is the model that the run starts from."""
    if not run.args.should_save:
        return
    with writing(file := Path(run.args.output_dir, REFERENCE_RECORD), "training.output_dir"):
        if _uses_reference(run):
            write_whole(file, msgspec.json.encode(_Record(_names(run.recipe.model))))
        else:
            file.unlink(missing_ok=True)  # of an earlier run


def reference_for(run: Run, asked: str | None) -> dict[str, Any] | None:
    """The `model` keys of the one that is asked for, or was recorded, or lies under the adapter; else None."""
    if not _uses_reference(run):
        if asked and is_main_process():
            logger.warning("--reference has no effect, as the metrics of %s need no reference model.", run.stock.name)
        return None
    own = _names(run.recipe.model)
    if asked:
        keys = _names(with_base_model(model_alone({"model_name_or_path": asked})).model)
    else:
        keys = _recorded(own) or {key: name for key, name in own.items() if key != ADAPTER}
    if is_main_process():
        if keys != own:
            logger.warning("Rewards are measured against %s.", keys.get(ADAPTER, keys["model_name_or_path"]))
        else:
            logger.warning(
                "There is no reference model to measure rewards against, so a reply's reward is its log-probability "
                "alone. If this model was trained by DPO, name the one that it started from with --reference."
            )
    return None if keys == own else keys


def _uses_reference(run: Run) -> bool:
    return run.stock.has_reference_model and run.stock.scores == "pairs"


def _names(model: dict[str, Any]) -> dict[str, str]:
    """A folder's is absolute, so that it holds from anywhere."""
    names = {key: str(model[key]) for key in _KEYS if model.get(key)}
    folders = [key for key in names if key != "model_revision" and Path(names[key]).is_dir()]
    return names | {key: str(Path(names[key]).resolve()) for key in folders}


def _recorded(model: dict[str, str]) -> dict[str, str] | None:
    folder = Path(model.get(ADAPTER, model["model_name_or_path"]))
    file = (folder.parent if folder.name.startswith("checkpoint-") else folder) / REFERENCE_RECORD
    if not file.is_file():
        return None
    remedy = "Name the model that the training started from with --reference."
    try:
        record = msgspec.json.decode(file.read_bytes(), type=_Record)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {file}: {error}. {remedy}") from None
    if record.version != 1 or "model_name_or_path" not in record.model:
        raise ConfigError(f"{file} is damaged, or from a later release. {remedy}")
    if ADAPTER in model and ADAPTER not in record.model:  # the model under the adapter, wherever that is now
        return None
    if gone := [name for name in record.model.values() if Path(name).is_absolute() and not Path(name).is_dir()]:
        raise ConfigError(f"{file} names the reference model {gone[0]}, which is not there. {remedy}")
    return _names(record.model)
