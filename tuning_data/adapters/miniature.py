"""A small model built from a large one's config, for a trial where the model itself cannot be run."""

import copy
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedConfig

from tuning_data.adapters.models import DENSE_ATTENTION, set_attention

_LAYER_COUNTS = "num_hidden_layers", "depth"
_VOCABULARY = 512
_FEED_FORWARD = 16
_LIKE_FLASH = "tuning_data_trial"


def miniature_of(model: Any, attention: str) -> Any:
    """It has random weights, and each kind of layer at its true width, since other sizes are derived from that."""
    config, new_ids = shrunk(model.config, attention), dict[int, int]()
    if config.sub_configs and model.config.get_text_config().vocab_size > _VOCABULARY:
        _renumber_tokens(config, new_ids)
    miniature = type(model)(config).float()  # each part would take the dtype of its own config
    if new_ids:
        miniature.register_forward_pre_hook(partial(_with_new_ids, new_ids), with_kwargs=True)
    return miniature


def shrunk(config: Any, attention: str) -> Any:
    config = copy.deepcopy(config)
    _shrink(config)
    set_attention(config, attention)
    return config


def stand_in_for(attention: str) -> str:
    """Attention that runs on any device, and learns of a pack's documents in the same way."""
    if "flash" in attention:
        AttentionInterface.register(_LIKE_FLASH, _attend_like_flash)
        return _LIKE_FLASH
    return attention if attention in DENSE_ATTENTION else "sdpa"  # flex attention is given the same mask


def _shrink(config: Any) -> None:
    keys = vars(config)
    for name in _LAYER_COUNTS:
        stored = config.attribute_map.get(name, name)
        if isinstance(count := getattr(config, name, None), int):
            per_layer = {key: own for key, own in keys.items() if isinstance(own, list | tuple) and len(own) == count}
            kinds = [own for own in per_layer.values() if own and isinstance(own[0], str)]
            kept = min(max([2, *(own.index(kind) + 1 for own in kinds for kind in own)]), count)
            keys.update({stored: kept} | {key: own[:kept] for key, own in per_layer.items()})
    for key, value in keys.items():
        if isinstance(value, PreTrainedConfig):
            _shrink(value)
        elif type(value) is not int:
            continue
        elif "vocab_size" in key:
            keys[key] = min(value, _VOCABULARY)
        elif "intermediate_size" in key or "ffn_hidden_size" in key:
            keys[key] = min(value, _FEED_FORWARD)
        elif key in ("pad_token_id", "num_kv_shared_layers"):
            keys[key] = 0


def _renumber_tokens(config: Any, new_ids: dict[int, int]) -> None:
    """The tokens that a model looks for, such as an image's, move into the upper half of the small vocabulary."""
    for key, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            _renumber_tokens(value, new_ids)
        elif type(value) is int and key.endswith(("_token_id", "_token_index")) and key != "pad_token_id":
            vars(config)[key] = new_ids.setdefault(value, _VOCABULARY // 2 + len(new_ids))


def _with_new_ids(new_ids: dict[int, int], module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    ids = kwargs["input_ids"] % (_VOCABULARY // 2)
    for old, new in new_ids.items():
        ids[kwargs["input_ids"] == old] = new
    return args, kwargs | {"input_ids": ids}


def _attend_like_flash(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Learns where documents start as flash attention does: from `cu_seq_lens_q`, or from one line's positions."""
    lines, heads, length, _ = query.shape
    edges, positions = options.get("cu_seq_lens_q"), options.get("position_ids")
    if edges is not None:
        starts = edges[:-1].tolist()
    elif lines == 1 and positions is not None:
        starts = (positions.flatten() == 0).nonzero().flatten().tolist()
    else:
        starts = list(range(0, lines * length, length))
    flat = [
        each.repeat_interleave(heads // each.shape[1], dim=1).transpose(0, 1).flatten(1, 2)
        for each in (query, key, value)
    ]
    documents = [
        torch.nn.functional.scaled_dot_product_attention(*(each[:, start:stop] for each in flat), is_causal=True)
        for start, stop in pairwise([*starts, lines * length])
    ]
    return torch.cat(documents, dim=1).transpose(0, 1).unflatten(0, (lines, length)).contiguous(), None
