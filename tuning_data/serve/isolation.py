"""Whether a model keeps the documents of a pack apart."""

import inspect
from typing import Any

import torch

from tuning_data.collators import PackedCollator


def why_packs_leak(model: Any) -> str | None:
    """The reason, or None for a model that isolates documents."""
    if not isinstance(model, torch.nn.Module):  # a name, which the trainer loads later
        return None
    model = getattr(model, "module", model)
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.is_prompt_learning:
            return f"{type(adapter).__name__} adds virtual tokens, and all of a row's documents then see each other"
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not hasattr(model, "base_model"):  # not a Transformers model, so its author knows best
        return None
    name, config = type(model).__name__, model.config.get_text_config()
    if config.is_encoder_decoder:
        return f"{name} has an encoder that attends to its whole input"
    layers = set(getattr(config, "layer_types", None) or ())
    if others := sorted(kind for kind in layers if "attention" not in kind or "linear" in kind):
        return f"{name} has layers ({', '.join(others)}) that carry state from one document to the next"
    if "position_ids" not in inspect.signature(model.base_model.forward).parameters or getattr(config, "alibi", False):
        return f"{name} does not read `position_ids`, which mark where documents start"
    if _can_try(model) and _leaks_when_tried(model):
        return f"in a trial of {name}, changing one document of a pack changed the next one's output"
    return None


def _can_try(model: Any) -> bool:
    """Not while it is sharded or offloaded, nor with a kernel whose device it has yet to reach."""
    is_whole = all(
        not (each.is_meta or hasattr(each, "ds_id") or hasattr(each, "device_mesh")) for each in model.parameters()
    )
    return is_whole and model.config._attn_implementation in ("sdpa", "eager")


def _leaks_when_tried(model: Any) -> bool:
    """Compares the effect of the first document on the second, packed and joined, so that rounding does not count."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        packed, joined = (_effect_of_first(model, lengths) for lengths in ([4, 4], [8]))
    except Exception:  # some models need more than text to run; the checks above still hold
        return False
    finally:
        for module, training in modes.items():
            module.training = training
    return packed > joined / 10


def _effect_of_first(model: Any, lengths: list[int]) -> float:
    outputs = []
    for first in ([3, 4, 5, 6], [10, 9, 8, 7]):
        positions = PackedCollator(0)([{"input_ids": [0] * 8, "seq_lengths": lengths}])["position_ids"]
        inputs = {"input_ids": torch.tensor([[*first, 11, 12, 13, 14]]), "position_ids": positions}
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            output = model.base_model(
                **{name: value.to(model.device) for name, value in inputs.items()}, use_cache=False
            )
        outputs.append(output[0][0, 4:].float())
    return float((outputs[0] - outputs[1]).abs().max())
