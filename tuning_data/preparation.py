"""`Preparation`: from a recipe to prepared rows. It loads no trainer, so `tuning-data prepare` starts quickly."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from tuning_data.compat import is_of_another_tool, load_recipe
from tuning_data.config import DataConfig
from tuning_data.errors import ConfigError
from tuning_data.indexed.prepare import Prepared, prepare_evaluation, prepare_indexed
from tuning_data.pipeline import Pipeline
from tuning_data.ranks import is_main_process
from tuning_data.settle import for_model, settle, warnings_of, with_saved_folder
from tuning_data.stream.held_out import stream_evaluation
from tuning_data.stream.prepare import prepare_stream
from tuning_data.vocabulary import check_applied, check_kind, named_tokens

logger = logging.getLogger(__name__)


class Preparation:
    """Takes a recipe through the steps of `settle.py`, and gives each warning once. It reads no data until `run`."""

    def __init__(
        self, config: DataConfig | Mapping[str, Any] | str | os.PathLike[str], tokenizer: Any, processor: Any = None
    ) -> None:
        check_kind(tokenizer)
        recipe = load_recipe(config)
        # Most configs of other tools name a pad token. It changes no row, so they open without it.
        ignored = {"pad_token": None} if is_of_another_tool(config) else {}
        check_applied(recipe.tokenizer.with_keys(**ignored), tokenizer)
        self._named_tokens = named_tokens(recipe, tokenizer)
        self.settled = settle(recipe.data, tokenizer, processor)
        self._in_force: Pipeline | None = None
        self._warned: set[str] = set()
        self.warn(*warnings_of(self.settled))

    def pipeline(self, model_config: Any = None) -> Pipeline:
        """What will be run. It is the same at each call, unless the model is of another kind than was guessed."""
        if (suited := for_model(self.settled, model_config)) is not self.settled:
            self.settled, self._in_force = suited, None
        if self._in_force is None:
            self._in_force = with_saved_folder(self.settled)
            self._in_force.named_tokens = self._named_tokens
            self.warn(*warnings_of(self._in_force))
        return self._in_force

    def run(self, *, to_train: bool = True) -> Prepared[Any]:
        """Build or find the data. Without `to_train`, only the evaluation sets."""
        pipeline = self.pipeline()
        if not (to_train and _has_training_data(pipeline)):
            return _evaluation_sets(pipeline)
        data = prepare_stream(pipeline) if pipeline.config.streaming else prepare_indexed(pipeline)
        if any(entry.chat_template for entry in pipeline.training):
            pipeline.turn_tokens  # noqa: B018 - for its warning, which a plain loop needs too
        return data

    def warn(self, *warnings: str) -> None:
        for warning in warnings:
            if warning not in self._warned and is_main_process():
                logger.warning("%s", warning)
            self._warned.add(warning)


def refuse_without_training_data(pipeline: Pipeline) -> None:
    if not _has_training_data(pipeline):
        raise ConfigError(
            "The recipe has only `eval_datasets`. Give `datasets` to train on, or run `tuning-data evaluate`."
        )


def _has_training_data(pipeline: Pipeline) -> bool:
    return bool(pipeline.config.datasets or pipeline.config.tokenized_path)


def _evaluation_sets(pipeline: Pipeline) -> Prepared[None]:
    if pipeline.config.tokenized_path:
        return prepare_indexed(pipeline).with_train(None)
    if pipeline.config.streaming and pipeline.training:  # a stream holds out other rows
        return stream_evaluation(pipeline)[0]
    return prepare_evaluation(pipeline)
