"""`DataModule`: the wiring from a recipe to a trainer."""

import copy
import os
from collections.abc import Mapping
from typing import Any, Self

from tuning_data.build.indexed import prepare_indexed
from tuning_data.build.setup import Setup
from tuning_data.build.stream import open_stream
from tuning_data.compat import load_recipe
from tuning_data.compat.registry import with_registry_names
from tuning_data.compat.saved_folders import with_foreign_folder
from tuning_data.config import DataConfig
from tuning_data.errors import ConfigError, show
from tuning_data.hashing import digest
from tuning_data.report import Report
from tuning_data.serve.prepared import Prepared
from tuning_data.serve.rows import Rows
from tuning_data.serve.stream import StoredWindows, Stream


class DataModule:
    """Turns a recipe's data into what a stock trainer, or a plain Accelerate loop, needs.

    `config` is a `DataConfig`, a mapping of its keys, or the path of a recipe. The constructor checks it and reads no
    data. The tokenizer is never changed.
    """

    def __init__(
        self, config: DataConfig | Mapping[str, Any] | str | os.PathLike[str], tokenizer: Any, processor: Any = None
    ) -> None:
        if not hasattr(tokenizer, "added_tokens_decoder"):
            raise ConfigError(
                f"Pass a Transformers tokenizer, as from `AutoTokenizer.from_pretrained`, not {show(tokenizer)}."
            )
        self.config = with_registry_names(config if isinstance(config, DataConfig) else load_recipe(config).data)
        self._setup = Setup(self.config, tokenizer, processor)
        self._result: Prepared | None = None
        self._chat_template: str | None = None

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
        self._suit(model)
        return self._prepared.trainer_kwargs(model, args) | {"processing_class": self._processing_class()}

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
        train: Rows | Stream
        if config.streaming and not config.tokenized_path:
            windows, evaluation, report = open_stream(setup)
            config, self._chat_template = setup.settled_config, setup.chat_template
            sources = [supply.fingerprint for supply in windows.supplies]
            train = Stream(windows, digest(setup.digest(), sources), config.stage == "ul2")
        else:
            indexed = prepare_indexed(setup)
            train, evaluation, report, config = indexed.train, indexed.evaluation, indexed.report, indexed.config
            self._chat_template = indexed.chat_template
            if config.streaming:
                train = Stream(
                    StoredWindows(train, config.seed),
                    digest(config.seed, train.lengths.astype("<i8").tobytes()),
                    config.stage == "ul2",
                )
        if not isinstance(train, Stream) and "images" in train.features and setup.processor is None:
            raise ConfigError(
                "The rows have images. Pass the model's processor, as in `DataModule(..., processor=processor)`."
            )
        return Prepared(
            config, train, evaluation, report, self._pad_token_id, setup.own_collator(config, self._pad_token_id)
        )

    def _suit(self, model: Any) -> None:
        """The model, once known, settles whether rows are laid out for an encoder and a decoder."""
        wanted = getattr(getattr(model, "config", None), "is_encoder_decoder", None)
        setup = self._setup
        if (
            wanted is not None
            and setup.config.encoder_decoder is None
            and setup.config.datasets
            and wanted != setup.encoder_decoder
        ):
            self._setup = Setup(self.config.with_keys(encoder_decoder=wanted), setup.tokenizer, setup.processor)
            self._result = None
        if wanted is not None and wanted != bool(self._prepared.config.encoder_decoder):
            kinds = ("a decoder-only", "an encoder-decoder")
            raise ConfigError(
                f"The rows are laid out for {kinds[not wanted]} model, and this is {kinds[wanted]} one. "
                f"Set `encoder_decoder: {str(wanted).lower()}`."
            )

    @property
    def _pad_token_id(self) -> int:
        """Any id would do, since padding is masked by position."""
        tokenizer = self._setup.tokenizer
        return next(index for index in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if index is not None)

    def _processing_class(self) -> Any:
        """A copy, wherever it must gain a template or a pad token, or the trainer would change it."""
        original = self._setup.processor or self._setup.tokenizer
        changes_it = self._prepared.config.stage in ("rm", "dpo", "kto", "prompt")
        if not (self._chat_template or changes_it or self._setup.tokenizer.pad_token_id is None):
            return original
        processing_class = copy.deepcopy(original)
        processing_class.chat_template = self._chat_template or original.chat_template
        getattr(processing_class, "tokenizer", processing_class).pad_token_id = self._pad_token_id
        return processing_class
