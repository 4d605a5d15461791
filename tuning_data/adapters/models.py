"""Facts about the model that a trainer is given, which may be a name, a PEFT model or a wrapped one.

The private names of models are all used here. `tests/adapters/test_private_names.py` notices when they change.
"""

from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from transformers import PreTrainedModel

DENSE_ATTENTION = "sdpa", "eager"  # these compute every pair of tokens in a row, whatever the mask hides


def unwrapped(model: Any) -> Any:
    """The Transformers model within, with any LoRA layers in place. None for a name or another kind of module."""
    if not isinstance(model, torch.nn.Module):
        return None
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    return model if isinstance(model, PreTrainedModel) else None


def attention_of(model: Any, args: Any) -> str:
    """For a name, it is what the trainer will load the model with."""
    if inner := unwrapped(model):
        return attention_in(inner.config.get_text_config())
    return (getattr(args, "model_init_kwargs", None) or {}).get("attn_implementation") or "sdpa"


def attention_in(config: Any) -> str:
    return config._attn_implementation


def set_attention(config: Any, attention: str) -> None:
    """The public way needs a built model, and walks through all of it."""
    config._attn_implementation = attention


def is_whole(module: Any) -> bool:
    """Whether this process holds all of its weights, which it does not if they are sharded or offloaded."""
    return not any(
        weights.is_meta or hasattr(weights, "ds_numel") or hasattr(weights, "device_mesh")
        for weights in module.parameters()
    )


def keep_4bit_weights_trainable(model: Any) -> None:
    """On some CPUs, bitsandbytes repacks them at the first evaluation, for a kernel that has no backward pass."""
    for layer in model.modules() if hasattr(model, "modules") else ():
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            layer.support_avx512bf16_for_cpu = False
