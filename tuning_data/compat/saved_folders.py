"""A `tokenized_path` that LLaMA-Factory or LLamaTuner wrote, read as datasets of token ids. It is never written to."""

import logging
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from tuning_data.config import DataConfig
from tuning_data.config.effects import Affects, keys_that_affect
from tuning_data.errors import DataError
from tuning_data.store import datasets_folder
from tuning_data.store.tokenized_path import MANIFEST_NAME

logger = logging.getLogger(__name__)

# The keys that still apply to rows which are served as they are. The seed shuffles them, and the template is saved.
_KEPT_KEYS = {*keys_that_affect(DataConfig, Affects.SERVING, Affects.MACHINE), "seed", "chat_template"}
_KEPT_KEYS -= {"tokenized_path", "trust_remote_code"}  # the folder becomes `datasets`, and holds no code
_STAGE_OF_COLUMN = {"chosen_input_ids": "rm", "kto_tags": "kto", "labels": "sft"}
_EVAL_SPLITS = ("validation", "eval_dataset")


def with_foreign_folder(config: DataConfig) -> DataConfig:
    """The config that reads such a folder whole; or `config`, if its `tokenized_path` is anything else."""
    folder = Path(config.tokenized_path or "").expanduser()
    splits = _splits(folder) if config.tokenized_path and not (folder / MANIFEST_NAME).exists() else {}
    train = next((name for name in ("train", "train_dataset", "") if name in splits), None)
    columns = set() if train is None else set(splits[train].column_names)
    if not columns & {"attention_mask", "chosen_attention_mask"} or not columns & {"input_ids", "chosen_input_ids"}:
        return config
    if config.rebuild:
        raise DataError(
            f"{folder} was written by another tool, and is never overwritten. Choose another `tokenized_path`."
        )
    stage = next((stage for column, stage in _STAGE_OF_COLUMN.items() if column in columns), "pt")
    fitting = ("pt", "sft") if stage == "pt" else (stage,)
    if stage == "kto" or ("stage" in config.model_fields_set and config.stage not in fitting):
        raise DataError(
            f"{folder} holds tokens of stage {stage}, and the recipe is for {config.stage}. "
            "Only pt, sft and rm train from tokens; for the others, remove `tokenized_path` to read the raw data."
        )
    ids = [name for name in ("input_ids", "chosen_input_ids", "rejected_input_ids") if name in columns]
    longest = max(
        pc.max(pc.list_value_length(split.data.column(name))).as_py() or 2 for split in splits.values() for name in ids
    )

    def entry(split: str) -> dict[str, Any]:
        name = split.removeprefix("validation_") or "train"
        return {"path": str(folder / split), "name": name}

    keys: dict[str, Any] = {key: getattr(config, key) for key in config.model_fields_set & _KEPT_KEYS}
    keys |= {
        "stage": stage,
        "max_length": max(longest, 2),
        "packing": stage == "sft" and _is_packed(splits[str(train)]),
    }
    keys["eval_datasets"] = [entry(split) for split in splits if split.startswith(_EVAL_SPLITS)]
    if not keys["eval_datasets"]:
        keys["eval_size"] = config.eval_size
    unused = config.model_fields_set - {"tokenized_path", "stage"} - _KEPT_KEYS - ({"eval_size"} & keys.keys())
    logger.warning(
        "Opening %s, which another tool wrote. Its tokenizer cannot be verified, "
        "and its rows are served as they are%s.",
        folder,
        f", whatever these say: {', '.join(sorted(unused))}" if unused else "",
    )
    return DataConfig.parse(keys | {"datasets": [entry(str(train))]})


def _splits(folder: Path) -> dict[str, Any]:
    if not (datasets_folder.has_splits(folder) or datasets_folder.is_split(folder)):
        return {}
    from datasets import load_from_disk

    try:
        loaded = load_from_disk(str(folder), keep_in_memory=False)
    except Exception as error:  # `datasets` and Arrow raise many kinds
        raise DataError(
            f"The tokenized_path {folder} cannot be opened: {error}. Copy it again, or choose another."
        ) from error
    return dict(loaded) if isinstance(loaded, dict) else {"": loaded}


def _is_packed(dataset: Any) -> bool:
    masks = pc.list_flatten(dataset.data.column("attention_mask")[:1000])
    return "position_ids" in dataset.column_names or (pc.max(masks).as_py() or 0) > 1
