"""Tries media on a model: in a pack, each document must come out as it does alone."""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from tuning_data.adapters.pack_trial import fault_in_outputs
from tuning_data.adapters.trial import influence_on, last_states, ordinary_ids, set_for_trial
from tuning_data.collators import MediaCollator
from tuning_data.media import Medium
from tuning_data.media.processor import Loaded

_TEXT_TOKENS = 23  # after the medium. Before it, the two documents differ, so that no mask fits both by chance


def fault_with_media(
    model: Any, medium: Medium, others: list[Medium], collator: MediaCollator, pack_length: int
) -> str | None:
    """What went wrong, if anything, in a pack that holds the `others` too. Whatever the model raises is passed on."""
    first, of_first = _document(model, [*others, medium], collator, 2)
    second, of_second = _document(model, [medium], collator, 1)
    pack = {"input_ids": np.concatenate([first, second]), "seq_lengths": [len(first), len(second)]}
    # Nothing is predicted from a document's last token.
    batches = (
        (collator.batch_of([pack], [of_first, of_second]), slice(len(first), -1)),
        (MediaCollator.batch_of(collator, [{"input_ids": second}], [of_second]), slice(-1)),
    )
    with set_for_trial(model, pack_length), _frozen(model):
        packed, alone = (_run(model, *each) for each in batches)
        influence = influence_on(packed.states, packed.nudge)
    # Either may move the output less than half precision does, so they are compared themselves.
    if any((in_pack != own).any() for in_pack, own in zip(packed.positions, alone.positions)):
        return "a document's positions in the pack differed from its positions alone"
    if any((in_pack != own).any() for in_pack, own in zip(packed.masks, alone.masks)):
        return "a document's attention mask in the pack differed from its mask alone"
    return fault_in_outputs(model, packed.states, alone.states, influence, len(first))


class _Run(NamedTuple):
    """What a model made of one stretch of a line. `nudge` is of the whole line, as `last_states` gives it."""

    states: torch.Tensor
    nudge: torch.Tensor
    positions: list[torch.Tensor]  # that each rotary embedding was given, counted from the first
    masks: list[torch.Tensor]  # of each attention layer: whether each token sees each other


def _run(model: Any, batch: dict[str, Any], stretch: slice) -> _Run:
    length = batch["input_ids"].shape[1]
    with _noting(model, "RotaryEmbedding") as rotations, _noting(model, "Attention") as attentions:
        inputs = {name: own for name, own in batch.items() if name != "labels"}
        states, nudge = last_states(model, inputs | {"use_cache": False})
    positions = [each[..., stretch] for call in rotations for each in call if _are_positions(each, length)]
    causal = torch.ones(1, 1, length, length, dtype=torch.bool, device=states.device).tril()
    masks = [next((each for each in call if each.shape == causal.shape), causal)[0, 0] for call in attentions]
    return _Run(
        states[:, stretch],
        nudge,
        [each - each[..., :1] for each in positions],
        [(mask if mask.dtype == torch.bool else mask == 0)[stretch, stretch] for mask in masks],
    )


def attends_both_ways(model: Any, medium: Medium, collator: MediaCollator) -> bool:
    """Whether a layer of the decoder lets some of the medium's tokens see later ones."""
    ids, loaded = _document(model, [medium], collator, 1)
    with torch.no_grad(), set_for_trial(model, 0):
        run = _run(model, collator.batch_of([{"input_ids": ids}], [loaded]), slice(None))
    return any(mask.triu(1).any() for mask in run.masks)


def _document(model: Any, media: list[Medium], collator: MediaCollator, scale: int) -> tuple[np.ndarray, Loaded]:
    noises, ids = zip(*(collator.media.noise(medium, scale) for medium in media))
    text = ordinary_ids(model, 3, _TEXT_TOKENS + 5 * scale)[scale].numpy()
    text = text[~np.isin(text, collator.media.token_ids)]
    return np.concatenate([text[:-_TEXT_TOKENS], *ids, text[-_TEXT_TOKENS:]]), ChainMap(*noises)


def _are_positions(tensor: torch.Tensor, length: int) -> bool:
    return tensor.shape[-2:] == (1, length)


@contextmanager
def _noting(model: Any, class_ending: str) -> Iterator[list[list[Any]]]:
    """The tensors that go into each call of some of the decoder's modules."""
    calls: list[list[Any]] = []
    with ExitStack() as hooks:
        for module in model.get_decoder().modules():
            if type(module).__name__.endswith(class_ending):
                hook = module.register_forward_pre_hook(
                    lambda _, args, kwargs: calls.append(list(filter(torch.is_tensor, (*args, *kwargs.values())))),
                    with_kwargs=True,
                )
                hooks.enter_context(hook)
        yield calls


@contextmanager
def _frozen(model: Any) -> Iterator[None]:
    """So that a tower's activations are not kept for a backward pass that never reaches them."""
    trained = [weights for weights in model.parameters() if weights.requires_grad]
    for weights in trained:
        weights.requires_grad_(False)
    try:
        yield
    finally:
        for weights in trained:
            weights.requires_grad_(True)
