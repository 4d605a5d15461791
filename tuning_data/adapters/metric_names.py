"""The names of a trainer's metrics when it has several evaluation sets."""

import logging
from typing import Any

from transformers import TrainerCallback

from tuning_data.errors import show

logger = logging.getLogger(__name__)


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
                "The best model is chosen by the last evaluation set alone. To choose another, write it like %s.",
                show(self._prefixes[0] + metric),
            )

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        for prefix in (each for each in self._prefixes if f"{each}steps_per_second" in metrics):
            unnamed = [name for name in metrics if name.startswith("eval_") and not name.startswith(prefix)]
            metrics |= {prefix + name.removeprefix("eval_"): metrics[name] for name in unnamed}
