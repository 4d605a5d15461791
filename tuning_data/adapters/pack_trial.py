"""Tries a packed batch on a model: each document must come out as it does alone, and owe nothing to another."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# Past the spans of 128 tokens that some layers compress into one, and no multiple of the usual block sizes.
_LINE_TOKENS = 303
_WINDOWS = "sliding_window", "attention_chunk_size"
_TRIAL_WINDOW = 16
# How far a packed document's output may lie from its own, as a share of its size.
_ROUNDING_IN_FLOAT32, _ROUNDING_OTHERWISE = 1e-3, 0.2


def fault_in_trial(model: Any, collator: Callable[..., dict[str, Any]], lines: int, pack_length: int) -> str | None:
    """What went wrong, if anything. Whatever the model raises is passed on."""
    config = model.config.get_text_config()
    length = min(_LINE_TOKENS, max(getattr(config, "max_position_embeddings", None) or 0, 0) or _LINE_TOKENS)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    random = torch.Generator().manual_seed(0)
    ids = torch.randint(vocabulary // 4, vocabulary // 2, (lines, length), generator=random)  # clear of special tokens
    first = length // 2 - 2  # each line holds two documents, and this is the length of its first
    batch = collator([{"input_ids": line, "seq_lengths": [first, length - first]} for line in ids])
    del batch["labels"]

    with _set_for_trial(model, pack_length), torch.enable_grad():
        packed, inputs = _run(model, batch)
        second = packed.reshape(lines, length, -1)[:, first:].float()
        # A gradient is exactly zero where no information flows, in any precision.
        (gradient,) = torch.autograd.grad(second, inputs, torch.randn(second.shape, generator=random).to(second))
        alone = _run(model, {"input_ids": ids[:, first:], "use_cache": False})[0].detach().float()
    influence = gradient.reshape(lines, length, -1).float().abs()
    if not (influence.isfinite().all() and influence.max() > 0):
        raise ValueError("its gradients are zero or not finite")
    if influence[:, :first].max() > 1e-6 * influence.max():
        return "one document of a pack changed the next one's output"
    is_exact = model.device.type == "cpu" and all(each.dtype == torch.float32 for each in model.parameters())
    # The median passes over the few tokens that rounding sends to another expert.
    error = ((second.detach() - alone).norm(dim=-1) / alone.norm(dim=-1)).median()
    if error > (_ROUNDING_IN_FLOAT32 if is_exact else _ROUNDING_OTHERWISE):
        return "a document's output depended on its place in the pack"
    return None


def _run(model: Any, batch: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The last hidden states, and a tensor of zeros that was added to the input embeddings."""
    nudges, states = [], []

    def nudge(module: Any, inputs: Any, embeddings: torch.Tensor) -> torch.Tensor:
        nudges.append(torch.zeros_like(embeddings, requires_grad=True))
        return embeddings + nudges[-1]

    def skip_logits(module: Any, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        states.append(inputs[0])
        return inputs[0][:, :1]  # those of a whole line would take gigabytes

    with ExitStack() as hooks:
        hooks.enter_context(model.get_input_embeddings().register_forward_hook(nudge))
        if head := model.get_output_embeddings():
            hooks.enter_context(head.register_forward_pre_hook(skip_logits))
        output = model(**{key: own.to(model.device) if torch.is_tensor(own) else own for key, own in batch.items()})
    return states[0] if states else output[0], nudges[0]


@contextmanager
def _set_for_trial(model: Any, pack_length: int) -> Iterator[None]:
    """Without dropout; and a window that real packs would outgrow is made small enough for the trial's to do so."""
    config = model.config.get_text_config()
    modes = {module: module.training for module in model.modules()}
    sizes = {name: getattr(config, name, None) or 0 for name in _WINDOWS}
    windows = {name: size for name, size in sizes.items() if _TRIAL_WINDOW < size < pack_length}
    model.eval()
    config.update(dict.fromkeys(windows, _TRIAL_WINDOW))
    try:
        yield
    finally:
        config.update(windows)
        for module, training in modes.items():
            module.training = training
