"""The names of a trainer's metrics, which depend on how many evaluation sets it has."""

import logging
from difflib import get_close_matches
from typing import Any

from transformers import TrainerCallback

from tuning_data.adapters.stock_trainers import StockTrainer
from tuning_data.errors import ConfigError, show

logger = logging.getLogger(__name__)

_ONLY_AT_THE_END = "perplexity", "accuracy", "tokens", "token_loss", "good_loss", "bad_loss"  # our own figures
_OF_SPEED = "runtime", "samples_per_second", "steps_per_second"


class MetricNamesCallback(TrainerCallback):
    """TRL names its own metrics alike for every set, so `evaluate` would return only the last set's.

    This adds each under its set's name too: `eval_news_accuracy` beside `eval_accuracy`.
    """

    def __init__(self, sets: list[str]) -> None:
        self._prefixes = tuple(f"eval_{name}_" for name in sets)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        metric = (args.metric_for_best_model or "").removeprefix("eval_")
        if metric and not f"eval_{metric}".startswith(self._prefixes) and args.process_index == 0:
            logger.warning(
                "The best model is chosen by the last evaluation set alone. To choose by another set, put its name "
                "in `metric_for_best_model`, as in %s.",
                show(self._prefixes[0] + metric),
            )

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        for prefix in (each for each in self._prefixes if f"{each}steps_per_second" in metrics):
            names = list(metrics)  # TRL adds its own after the trainer's speed
            unnamed = [name for name in names[names.index(f"{prefix}steps_per_second") + 1 :] if name != "epoch"]
            metrics |= {prefix + name.removeprefix("eval_"): metrics[name] for name in unnamed}


def refuse_unknown_metric(args: Any, trainer: StockTrainer, sets: list[str], *, may_have_others: bool) -> None:
    """The trainer would miss it only after its first evaluation. With several sets, it names each metric after one.

    `may_have_others` is for a trainer that the user may give a `compute_metrics`.
    """
    if not (sets and args.metric_for_best_model and args.eval_strategy != "no"):
        return
    metric, usual = args.metric_for_best_model.removeprefix("eval_"), ["loss", *filter(None, [trainer.judging_metric])]
    prefixes = tuple(f"{name}_" for name in sets) if len(sets) > 1 else ("",)
    choices = f"Choose from: {', '.join(f'eval_{prefix}{name}' for prefix in prefixes for name in usual)}."
    if len(sets) == 1 and metric in (f"{sets[0]}_{name}" for name in usual):
        raise ConfigError(
            f"With one evaluation set, `metric_for_best_model` must not include the set's name. {choices}"
        )
    # TRL gives its own metrics without a name too, so those work, for the last set.
    if not metric.startswith(prefixes) and (metric.endswith("loss") or not trainer.is_of_trl):
        raise ConfigError(
            "There are several evaluation sets, so `metric_for_best_model` must say which one chooses the best model. "
            f"{choices} Or set `merge_eval: true`."
        )
    own = min((metric.removeprefix(prefix) for prefix in prefixes), key=len)
    is_doubtful = not trainer.is_of_trl or own in _ONLY_AT_THE_END or get_close_matches(own, usual, cutoff=0.8)
    if is_doubtful and own not in (*usual, *_OF_SPEED) and not may_have_others:
        raise ConfigError(f"metric_for_best_model: {trainer.name} does not measure {show(own)} as it trains. {choices}")
