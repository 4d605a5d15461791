"""The loss of each token of a forward pass, taken from what the step computes anyway.

Autograd's names for what it has saved are private. `tests/adapters/test_tracked_losses.py` notices when they change.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from tuning_data.store.block import IGNORE

_NEAR = 6  # operations between a model's cross-entropy and its loss: scaling, other terms, and DDP's or FSDP's own
_LOGITS_AT_ONCE = {"cpu": 1 << 18}  # so that they stay in the processor's cache
_LOGITS_AT_ONCE_ON_A_GPU = 1 << 24


class TokenLosses(NamedTuple):
    """By position, in the order of the batch. Where a position is not trained, its loss may be anything."""

    losses: torch.Tensor
    is_trained: torch.Tensor


@torch.no_grad()
def token_losses(output: Any, targets: np.ndarray, args: Any) -> TokenLosses | None:
    """None for a loss that keeps nothing by token, as Liger's kernels do not."""
    if (log_probs := getattr(output, "log_probs", None)) is not None:  # TRL's output layer, which makes no logits
        weights = log_probs.exp() if getattr(args, "loss_type", None) == "dft" else 1
        return TokenLosses((-log_probs * weights).flatten(), output.label_mask.flatten())
    loss, logits = getattr(output, "loss", None), getattr(output, "logits", None)
    nodes = _nodes_near(loss)
    if len(found := [node for node in nodes if node.name() == "NllLossBackward0"]) == 1:
        log_probs, labels = found[0]._saved_self, found[0]._saved_target  # for the backward pass, so nothing is copied
        return TokenLosses(-log_probs.gather(1, labels.clamp(min=0)[:, None])[:, 0], labels != IGNORE)
    # These hide a usual loss. A kernel that we do not know may have written its gradients over the logits.
    is_hidden = args.n_gpu > 1 or any(node.name().startswith("CompiledFunction") for node in nodes)
    smoothing = args.label_smoothing_factor if loss is None else 0
    if (is_hidden or smoothing) and logits is not None and logits.shape[:-1] == targets.shape:
        return _from_logits(logits.flatten(0, -2), targets.ravel(), smoothing)
    return None


def _nodes_near(loss: Any) -> set[Any]:
    nodes = latest = {loss.grad_fn} if getattr(loss, "grad_fn", None) else set()
    for _ in range(_NEAR):
        latest = {node for each in latest for node, _ in each.next_functions if node} - nodes
        nodes = nodes | latest
    return nodes


def _from_logits(logits: torch.Tensor, targets: np.ndarray, smoothing: float) -> TokenLosses:
    """Of the trained positions alone, and a few at a time, so that the logits are never in memory twice."""
    positions = np.flatnonzero(targets != IGNORE)
    trained = torch.from_numpy(np.stack([positions, targets[positions]])).to(logits.device, non_blocking=True)
    at_once = max(_LOGITS_AT_ONCE.get(logits.device.type, _LOGITS_AT_ONCE_ON_A_GPU) // logits.shape[1], 1)
    losses = [
        torch.nn.functional.cross_entropy(logits[at].float(), labels, reduction="none", label_smoothing=smoothing)
        for at, labels in trained.split(at_once, dim=1)
    ]
    return TokenLosses(torch.cat(losses), torch.ones(len(positions), dtype=torch.bool, device=logits.device))
