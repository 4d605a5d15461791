"""Hooks that have a module use our attention function while it is given a tree, and at no other time.

So `generate`, the saved config and every other caller see the model as it was. Each module has hooks of its own,
since gradient checkpointing runs a layer again after the model's forward has ended. They hold no state, and a copy of
the model works as well.
"""

from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from tuning_data.adapters.models import attention_in, set_attention
from tuning_data.adapters.sharing.attention import attend_in_tree
from tuning_data.adapters.sharing.hook_set import HookSet
from tuning_data.collators._tree import TREE_KEY

# Goes before the name of the model's own attention. Transformers makes no mask for a name that it does not know.
_IN_TREE = "tuning_data_tree:"


class CannotReadTree(Exception):
    """The model calls its attention in a way that leaves no room for the tree."""


def _register(model: Any) -> list[Any]:
    handles = []
    for module in model.modules():
        if isinstance(vars(module).get("config"), PreTrainedConfig):
            handles.append(module.register_forward_pre_hook(_switch, with_kwargs=True))
            handles.append(module.register_forward_hook(_switch_back, with_kwargs=True, always_call=True))
    return handles


TREE_HOOKS = HookSet("tuning_data_tree_hooks", _register)


@torch.compiler.disable
def _switch(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
    config = module.config.get_text_config()
    if TREE_KEY in kwargs:
        name = _IN_TREE + _own_attention(config)
        AttentionInterface.register(name, _attend)
        set_attention(config, name)
    elif isinstance(module, PreTrainedModel):  # no hook runs after a KeyboardInterrupt
        _restore(config)


@torch.compiler.disable
def _switch_back(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    if TREE_KEY in kwargs:
        _restore(module.config.get_text_config())


def _own_attention(config: Any) -> str:
    return attention_in(config).removeprefix(_IN_TREE)


def _restore(config: Any) -> None:
    set_attention(config, _own_attention(config))


@torch.compiler.disable
def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    _restore(module.config)  # flash attention finds its kernel by the name in the config
    if TREE_KEY not in options:
        raise CannotReadTree("its attention is not given the keyword arguments that say which tokens share a prefix")
    if attention_mask is not None:
        raise CannotReadTree("it makes an attention mask of its own, which knows nothing of shared prefixes")
    tree, attention = options.pop(TREE_KEY), _own_attention(module.config)
    return attend_in_tree(tree, attention, module, (query, key, value), options), None
