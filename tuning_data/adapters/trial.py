"""What the trials of packs and of shared prefixes have in common: where and how a model is run before it is trained."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from tuning_data.adapters.miniature import miniature_of, stand_in_for
from tuning_data.adapters.models import DENSE_ATTENTION, attention_of, is_whole

_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_WINDOWS = "sliding_window", "attention_chunk_size"
_TRIAL_WINDOW = 16


def is_on_its_device(model: Any, args: Any) -> bool:
    return model.device.type == args.device.type


def can_run(model: Any, args: Any) -> bool:
    """Whether this process can run the model by itself, as it will be trained."""
    needs_gpu = attention_of(model, args) not in DENSE_ATTENTION and args.device.type == "cpu"
    return is_whole(model) and is_on_its_device(model, args) and not needs_gpu


def has_exact_arithmetic(model: Any) -> bool:
    return model.device.type == "cpu" and all(each.dtype == torch.float32 for each in model.parameters())


def unusual_layers(model: Any) -> list[str]:
    return sorted(set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _PLAIN_LAYERS)


def virtual_token_adapter(model: Any) -> str | None:
    """The name of the config of a PEFT adapter such as prompt tuning, if the model has one."""
    adapters = getattr(getattr(model, "module", model), "peft_config", {}).values()
    return next((type(adapter).__name__ for adapter in adapters if adapter.is_prompt_learning), None)


def outcome_on(model: Any, args: Any, trial: Callable[[Any], str | None]) -> str | None:
    """The fault that the trial finds in the model or, if this process cannot run that, in a miniature."""
    attention, is_small = attention_of(model, args), not can_run(model, args)
    name = f"a trial of {type(model).__name__}{', on a small model of its config' if is_small else ''}"
    name += "" if attention in DENSE_ATTENTION else f", under {attention}"

    def subject() -> Any:
        return miniature_of(model, stand_in_for(attention)).to(args.device) if is_small else model

    return outcome_of(trial, subject, name, model, args)


def outcome_of(
    trial: Callable[[Any], str | None], subject: Callable[[], Any], name: str, model: Any, args: Any
) -> str | None:
    """The fault that the trial finds in the subject, which is the model or stands for it. An error is a fault too."""
    # GPU kernels take half precision only.
    half = torch.float16 if args.fp16 else torch.bfloat16
    uses_half = args.device.type == "cuda" and (args.bf16 or args.fp16 or model.dtype != torch.float32)
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
            built = subject()
            with torch.autocast("cuda", half, enabled=uses_half):
                fault = trial(built)
    except Exception as error:  # a model can raise anything, and then nothing has been shown
        cause = str(error).strip().split("\n")[0].rstrip(".")[:200]
        return f"{name} failed ({type(error).__name__}: {cause})"
    return fault and f"in {name}, {fault}"


def ordinary_ids(model: Any, *shape: int) -> torch.Tensor:
    """Random, the same each time, and clear of special tokens."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    return torch.randint(vocabulary // 4, vocabulary // 2, shape, generator=torch.Generator().manual_seed(0))


def last_states(model: Any, batch: dict[str, Any], *, backbone_alone: bool = False) -> tuple[torch.Tensor, ...]:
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
        inputs = {key: own.to(model.device) if torch.is_tensor(own) else own for key, own in batch.items()}
        output = (model.base_model if backbone_alone else model)(**inputs)
    return states[0] if states else output[0], nudges[0]


def influence_on(states: torch.Tensor, nudge: torch.Tensor) -> np.ndarray:
    """How much each input token moves these states. It is exactly zero where no information flows, in any precision."""
    direction = torch.randn(states.shape, generator=torch.Generator().manual_seed(0)).to(states.device)
    (gradient,) = torch.autograd.grad(states.float(), nudge, direction)
    influence = gradient.float().abs().amax(dim=-1)
    if not (influence.isfinite().all() and influence.max() > 0):
        raise ValueError("its gradients are zero or not finite")
    return influence.cpu().numpy()


@contextmanager
def set_for_trial(model: Any, longest: int) -> Iterator[None]:
    """Without dropout; and a window that `longest` tokens would outgrow is made small enough for a trial's to do so."""
    modes = {module: module.training for module in model.modules()}
    windows = [
        (owner, name, size)
        for owner in (model.config.get_text_config(), *modes)  # some layers keep their own copy
        for name in _WINDOWS
        if isinstance(size := vars(owner).get(name), int) and _TRIAL_WINDOW < size < longest
    ]
    model.eval()
    for owner, name, _ in windows:
        setattr(owner, name, _TRIAL_WINDOW)
    try:
        yield
    finally:
        for owner, name, size in windows:
            setattr(owner, name, size)
        for module, training in modes.items():
            module.training = training
