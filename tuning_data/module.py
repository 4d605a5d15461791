"""`DataModule`: the wiring from a recipe to a trainer."""

import os
from collections.abc import Mapping
from functools import cache, partial
from typing import Any, Self

from tuning_data.build.indexed import prepare_indexed
from tuning_data.build.setup import Setup
from tuning_data.build.streamed import prepare_stream
from tuning_data.compat import is_of_another_tool, load_recipe
from tuning_data.compat.registry import with_registry_names
from tuning_data.compat.saved_folders import with_foreign_folder
from tuning_data.config import DataConfig
from tuning_data.report import Report
from tuning_data.serve.prepared import Prepared
from tuning_data.vocabulary import check_applied, check_kind, named_tokens


class DataModule:
    """Turns a recipe's data into what a stock trainer, or a plain Accelerate loop, needs.

    `config` is a `DataConfig`, a mapping of its keys, or the path of a recipe. The constructor checks it and reads no
    data. The tokenizer is never changed: one that lacks what the recipe's `tokenizer` section names is refused, and
    `apply_tokenizer` adds it.
    """

    def __init__(
        self, config: DataConfig | Mapping[str, Any] | str | os.PathLike[str], tokenizer: Any, processor: Any = None
    ) -> None:
        check_kind(tokenizer)
        recipe = load_recipe(config)
        # Most configs of other tools name a pad token. It changes no row, so they open without it.
        ignored = {"pad_token": None} if is_of_another_tool(config) else {}
        check_applied(recipe.tokenizer.with_keys(**ignored), tokenizer)
        self._named_tokens = named_tokens(recipe, tokenizer)
        self.config = with_registry_names(recipe.data)
        self._setup = Setup(self.config, tokenizer, processor)
        self._result: Prepared | None = None

    def prepare(self) -> Self:
        """Build or find the data. Every rank may call it: one process builds while the rest wait."""
        if self._result is None:
            self._result = self._prepare()
        return self

    @property
    def train_dataset(self) -> Any:
        """A `datasets.Dataset`; with `streaming`, a `datasets.IterableDataset` of one pass."""
        return self._prepared.train_dataset

    @property
    def eval_dataset(self) -> Any:
        """None, one `datasets.Dataset`, or a dict of them by name."""
        return self._prepared.eval_dataset

    @property
    def collator(self) -> Any:
        return self._prepared.collator

    @property
    def report(self) -> Report:
        return self._prepared.report

    def trainer_kwargs(self, model: Any, args: Any) -> dict[str, Any]:
        """The arguments of the stage's trainer. The few settings that this changes in `args` are logged."""
        suited = self._setup.suited_to(getattr(model, "config", None))
        if suited is not self._setup:
            self._setup, self._result = suited, None
        return self._prepared.trainer_kwargs(model, args)

    def train_dataloader(self, batch_size: int, **options: Any) -> Any:
        """Shuffled anew each epoch, to be passed through `accelerator.prepare`. `options` go to the `DataLoader`."""
        return self._prepared.train_dataloader(batch_size, **options)

    def eval_dataloader(self, batch_size: int, **options: Any) -> Any:
        """None, one dataloader, or a dict of them by name."""
        return self._prepared.eval_dataloader(batch_size, **options)

    @property
    def _prepared(self) -> Prepared:
        self.prepare()
        assert self._result is not None
        return self._result

    def _prepare(self) -> Prepared:
        setup, config = self._setup, with_foreign_folder(self._setup.config)
        setup = setup if config is setup.config else Setup(config, setup.tokenizer, setup.processor)
        built = prepare_stream(setup) if config.streaming else prepare_indexed(setup)
        turn_tokens = cache(partial(setup.turn_tokens, built.chat_template))
        if any(entry.chat_template for entry in setup.training):
            turn_tokens()  # for its warning, which a plain loop needs too
        return Prepared(built, setup.tokenizer, setup.processor, turn_tokens, self._named_tokens)
