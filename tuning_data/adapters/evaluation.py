"""Exact figures for an evaluation set. A trainer's own are means of batches' means, which vary with the batches."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from tuning_data.adapters.distributed import from_all_ranks
from tuning_data.adapters.stock_trainers import StockTrainer
from tuning_data.store.block import IGNORE

Figures = dict[str, float]
Batch = dict[str, Any]


def exact_figures(
    trainer: Any, stock: StockTrainer, dataset: Any, collator: Any, *, without_reference: bool = False
) -> Figures:
    """`dataset` is as the trainer holds it. Every rank must call this, and gets the same figures."""
    trainer.evaluation_loop([], "Evaluation")  # with no batches, it only moves, casts or shards the model
    summed = partial(_summed, trainer, dataset, collator)
    if stock.scores == "pairs":
        # One pair at a time, as some losses are no mean over pairs, and padding could tip a near tie.
        return _pair_figures(summed(1, partial(_pair_sums, trainer, without_reference)))
    if stock.generates:
        samples = trainer.num_generations_eval
        prompts = max(trainer.args.per_device_eval_batch_size // samples, 1)
        totals = summed(prompts, partial(_reward_sums, trainer, samples))
        return {"reward": totals["reward"] / totals["prompts"], "prompts": round(totals["prompts"])}
    sums = partial(_judged_sums if stock.scores == "judged replies" else _token_sums, trainer, stock)
    return _token_figures(summed(trainer.args.per_device_eval_batch_size, sums))


def rank_batches(rows: int, batch_size: int, replica: int, replicas: int) -> list[tuple[range, float]]:
    """The batches that one replica of the model runs, each with the weight that makes every row count once.

    All replicas must take the same steps. So they share out batches in rounds of one size, and all run the rest.
    """
    batches = [range(first, min(first + batch_size, rows)) for first in range(0, rows, batch_size)]
    in_rounds = rows // (batch_size * replicas) * replicas
    own, left = batches[replica:in_rounds:replicas], batches[in_rounds:]
    return [(batch, 1) for batch in own] + [(batch, 1 / replicas) for batch in left]


def _summed(
    trainer: Any, dataset: Any, collator: Any, batch_size: int, sums_of: Callable[[Batch], Mapping[str, float]]
) -> Figures:
    args, ranks_per_replica = trainer.args, trainer.get_tp_size()
    replica, replicas = args.process_index // ranks_per_replica, args.world_size // ranks_per_replica
    batches, weights = zip(*rank_batches(len(dataset), batch_size, replica, replicas))
    loader = DataLoader(
        dataset,
        batch_sampler=[list(batch) for batch in batches],
        collate_fn=collator,
        num_workers=args.dataloader_num_workers,
        multiprocessing_context=args.dataloader_multiprocessing_context,
    )
    # The batches are shared out already, so this only moves them to the device.
    loader = prepare_data_loader(loader, args.device, num_processes=1, process_index=0, put_on_device=True)
    is_quiet = args.disable_tqdm or args.process_index > 0
    sums = Counter[str]()
    with torch.no_grad(), trainer.compute_loss_context_manager():
        for batch, weight in zip(tqdm(loader, "Exact figures", leave=False, disable=is_quiet), weights, strict=True):
            sums.update({name: value * weight / ranks_per_replica for name, value in sums_of(batch).items()})
    ranks = from_all_ranks(sums)
    return {name: sum(own[name] for own in ranks) for name in sums}


def _token_sums(trainer: Any, stock: StockTrainer, batch: Batch) -> Figures:
    losses, is_trained = _token_losses(trainer.model, stock, batch)
    return {"loss": losses.sum().item(), "tokens": is_trained.sum().item()}


def _judged_sums(trainer: Any, stock: StockTrainer, batch: Batch) -> Figures:
    labels = batch["input_ids"].masked_fill(batch["completion_mask"] == 0, IGNORE)
    of_trainer = "KL_", "ref_", "completion_mask", "label"  # the rest is the model's, with any images
    inputs = {name: own for name, own in batch.items() if not name.startswith(of_trainer)}
    losses, is_trained = _token_losses(trainer.model, stock, inputs | {"labels": labels})
    is_good = batch["label"].to(losses.device).bool()
    sums: Figures = {"rows": len(is_good)}
    for prefix, rows in {"": slice(None), "good_": is_good, "bad_": ~is_good}.items():
        sums |= {f"{prefix}loss": losses[rows].sum().item(), f"{prefix}tokens": is_trained[rows].sum().item()}
    return sums


def _token_losses(model: Any, stock: StockTrainer, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """Each position's cross-entropy, which is 0 where it is not trained; and where it is."""
    if stock.is_of_trl:  # TRL's head never holds all logits at once, so whatever could be trained can be evaluated
        output = model(**batch, fused_lm_head=True)
        return -output.log_probs.cpu().double(), output.label_mask.cpu()
    logits = model(**batch | {"use_cache": False}).logits
    labels = batch["labels"].to(logits.device)
    if not model.config.is_encoder_decoder:
        logits, labels = logits[:, :-1], labels[:, 1:]
    losses = [torch.nn.functional.cross_entropy(*line, reduction="none") for line in zip(logits.float(), labels)]
    return torch.stack(losses).cpu().double(), (labels != IGNORE).cpu()


def _token_figures(sums: Figures) -> Figures:
    loss = sums["loss"] / sums["tokens"]
    figures = {"loss": loss, "perplexity": _perplexity(loss), "tokens": round(sums["tokens"])}
    if "rows" in sums:
        sides = [side for side in ("good", "bad") if sums[f"{side}_tokens"]]
        figures |= {f"{side}_loss": sums[f"{side}_loss"] / sums[f"{side}_tokens"] for side in sides}
        figures["rows"] = round(sums["rows"])
    return figures


def _pair_sums(trainer: Any, without_reference: bool, batch: Batch) -> Figures:
    """The trainer judges the pair, so its kind of loss and its margins apply."""
    if without_reference:
        trainer.precompute_ref_logps = True  # so that it reads these, which it cannot compute early for images
        batch |= dict.fromkeys(("ref_chosen_logps", "ref_rejected_logps"), torch.zeros(1, device=trainer.args.device))
    loss, *_ = trainer.prediction_step(trainer.model, batch, prediction_loss_only=True)
    noted = _take_noted_metrics(trainer)
    sums = {
        "loss": loss.item(),
        "right": noted["accuracy" if "accuracy" in noted else "rewards/accuracies"],
        "pairs": 1,
    }
    if "completion_mask" in batch and trainer.args.ld_alpha is None:  # which would discount some tokens
        sums |= {"chosen_loss": -noted["logps/chosen"], "tokens": batch["completion_mask"][0, 1:].sum().item()}
    return sums


def _reward_sums(trainer: Any, samples: int, prompts: Any) -> Figures:
    """The trainer writes and scores a reply for each row that it is given."""
    trainer.prediction_step(trainer.model, [dict(row) for row in prompts for _ in range(samples)], True)
    return {"reward": _take_noted_metrics(trainer)["reward"] * len(prompts), "prompts": len(prompts)}


def _take_noted_metrics(trainer: Any) -> Figures:
    """What TRL noted of the last step for its next log entry: each value's mean over the ranks."""
    noted = (trainer._stored_metrics if hasattr(trainer, "store_metrics") else trainer._metrics)["eval"]
    last = {name.removeprefix("eval_"): values[-1] for name, values in noted.items() if values}
    noted.clear()
    return last


def _pair_figures(sums: Figures) -> Figures:
    pairs = round(sums["pairs"])
    figures = {"loss": sums["loss"] / pairs, "accuracy": round(sums["right"]) / pairs, "pairs": pairs}
    if sums.get("tokens"):
        figures |= {"perplexity": _perplexity(sums["chosen_loss"] / sums["tokens"]), "tokens": round(sums["tokens"])}
    return figures


def _perplexity(loss: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(loss))
