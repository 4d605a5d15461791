"""Each dataset's mean loss since the last log entry."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tuning_data.adapters.distributed import from_all_ranks
from tuning_data.adapters.tracking.contents import Contents, label_checksum
from tuning_data.adapters.tracking.token_losses import TokenLosses, token_losses

_WAITING_BATCHES = 256  # whose sums may stay on the device, since fetching them waits for it
_OTHER_TOKENS = (
    "the model is trained on other tokens than the rows have. "
    "Context parallelism, prompt tuning, or a collator or trainer of your own that changes the batch can cause that"
)


class DatasetLosses:
    """Sums each forward pass by piece on the device, and by dataset once those sums are fetched.

    Rows that do not name their dataset count for `unnamed`, if that is given.
    """

    def __init__(self, trainer: Any, unnamed: str | None, warn: Callable[[str], None]) -> None:
        self._args, self._has_own_loss = trainer.args, trainer.compute_loss_func is not None
        self._unnamed, self._warn = unnamed, warn
        self._waiting: list[tuple[list[Any], np.ndarray, torch.Tensor]] = []
        self._losses: dict[str, float] = {}
        self._tokens = Counter[str]()
        self._fault: str | None = None

    def note(self, contents: Contents, labels: Any, output: Any) -> None:
        """The `labels` that the model was given, if any. `output` is None for a forward pass that was not seen."""
        datasets = [each.origins[0].dataset or self._unnamed for each in contents.held]
        if None in datasets:
            self._fault = "the rows do not say which dataset they are from"
        elif self._has_own_loss:
            self._fault = "`compute_loss_func` gives no loss for each token"
        elif contents.targets is None or contents.owners is None:
            self._fault = _OTHER_TOKENS
        elif (found := token_losses(output, contents.targets, self._args)) is None:
            self._fault = (
                "the model's output keeps neither logits nor a loss for each token, as with Liger's loss, or without "
                "`labels`"
            )
        else:
            counts = np.bincount(contents.owners, minlength=len(datasets))
            sums = _sums_by_piece(found, contents.owners, len(datasets))
            if labels is not None:  # with other labels than the batch had, the count is made wrong
                sums[-1] -= (label_checksum(labels) != contents.label_checksum).to(sums.device) * (sums[-1] + 1)
            self._waiting.append((datasets, counts, sums))
            if getattr(output, "aux_loss", None) is not None:
                self._warn("The logged `loss` includes the router's auxiliary loss, and `loss/<dataset>` does not.")
            if len(self._waiting) >= _WAITING_BATCHES:
                self._fetch()

    def take(self) -> dict[str, float]:
        """The keys for a log entry. Every rank must call this."""
        self._fetch()
        ranks = from_all_ranks((self._losses, self._tokens, self._fault))
        self._losses, self._tokens, self._fault = {}, Counter(), None
        if fault := next((fault for _, _, fault in ranks if fault), None):
            self._warn(f"`track` logs no `loss/<dataset>`, as {fault}.")
            return {}
        tokens = sum((own for _, own, _ in ranks), Counter[str]())
        return {f"loss/{name}": sum(own.get(name, 0) for own, _, _ in ranks) / tokens[name] for name in sorted(tokens)}

    def _fetch(self) -> None:
        fetched = iter(torch.cat([sums for *_, sums in self._waiting]).tolist() if self._waiting else ())
        for datasets, counts, _ in self._waiting:
            for dataset, count, loss in zip(datasets, counts.tolist(), fetched):
                self._losses[dataset] = self._losses.get(dataset, 0) + loss
                self._tokens[dataset] += count
            if next(fetched) != counts.sum():
                self._fault = _OTHER_TOKENS
        self._waiting.clear()


def _sums_by_piece(found: TokenLosses, owners: np.ndarray, pieces: int) -> torch.Tensor:
    """And last, how many positions were trained. The n-th of those is `owners[n]`'s, however the model lays them out.

    No shape here depends on a value on the device, so nothing waits for it.
    """
    losses, is_trained = found
    by_rank = torch.from_numpy(np.append(pieces, owners)).to(losses.device, non_blocking=True)
    ranks = (is_trained.cumsum(0) * is_trained).clamp(max=len(owners))
    sums = losses.new_zeros(pieces + 1, dtype=torch.float32).index_add_(0, by_rank[ranks], losses.float())
    sums[pieces] = is_trained.sum()
    return sums
