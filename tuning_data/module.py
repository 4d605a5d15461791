"""`DataModule`: the wiring from a recipe to a trainer."""

import os
from collections.abc import Mapping
from typing import Any, Self

from tuning_data.adapters import loaders
from tuning_data.adapters.media_check import MediaCheck
from tuning_data.adapters.metric_names import refuse_unknown_metric
from tuning_data.adapters.serving import NEEDS_THE_MODEL, Serving
from tuning_data.adapters.stock_trainers import refuse_other_model, refuse_unsupported, trainer_of
from tuning_data.adapters.trainer_kwargs import trainer_kwargs
from tuning_data.config import DataConfig
from tuning_data.pipeline import Pipeline
from tuning_data.preparation import Preparation, refuse_without_training_data
from tuning_data.report import Report


class DataModule:
    """Turns a recipe's data into what a stock trainer, or a plain Accelerate loop, needs.

    >>> from transformers import AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> data = DataModule({"datasets": ["recipes/data/support.jsonl"], "eval_size": 4}, tokenizer)
    >>> len(data.train_dataset), len(data.eval_dataset)
    (28, 4)

    `config` is a `DataConfig`, a mapping of its keys, or the path of a recipe. The constructor checks it and reads no
    data. The tokenizer is never changed: one that lacks what the recipe's `tokenizer` section names is refused, and
    `apply_tokenizer` adds it. Rows with images, audio or video need the model's `processor` too.
    """

    def __init__(
        self, config: DataConfig | Mapping[str, Any] | str | os.PathLike[str], tokenizer: Any, processor: Any = None
    ) -> None:
        self._preparation = Preparation(config, tokenizer, processor)
        self.config = self._preparation.settled.config
        self._serving: Serving | None = None

    def prepare(self) -> Self:
        """Build or find the data. Every rank may call it: one process builds while the rest wait.

        Whatever needs the data does this by itself, so call it only to choose when the work is done.

        >>> data = DataModule("recipes/sft.yaml", tokenizer).prepare()
        >>> data.report.datasets["support"].rows_read
        32
        """
        self._served()
        return self

    @property
    def train_dataset(self) -> Any:
        """A `datasets.Dataset`; with `streaming`, a `datasets.IterableDataset` of one pass; or None.

        In stage sft, a row has `input_ids`, and `labels` that are -100 where a token is not trained.

        >>> rows = [{"instruction": "Is there a dark theme?", "output": "Yes, there is."}]
        >>> row = DataModule({"datasets": [rows]}, tokenizer).train_dataset[0]
        >>> tokenizer.decode([label for label in row["labels"] if label != -100])
        'Yes, there is.<|im_end|>'
        """
        return self._served().train_dataset

    @property
    def eval_dataset(self) -> Any:
        """None, one `datasets.Dataset`, or a dict of them by name.

        >>> files = ["recipes/data/support.jsonl", "recipes/data/manual.jsonl"]
        >>> data = DataModule({"datasets": files, "eval_size": 2}, tokenizer)
        >>> {name: len(rows) for name, rows in data.eval_dataset.items()}
        {'support': 2, 'manual': 2}
        """
        return self._served().eval_dataset

    @property
    def collator(self) -> Any:
        """Makes a batch from a list of rows. `trainer_kwargs` gives one that is suited to the model too.

        >>> data = DataModule({"datasets": ["recipes/data/support.jsonl"]}, tokenizer)
        >>> batch = data.collator([data.train_dataset[0], data.train_dataset[1]])
        >>> list(batch), len(batch["input_ids"])
        (['input_ids', 'attention_mask', 'labels'], 2)
        """
        return self._served_without_a_model().collator

    @property
    def report(self) -> Report:
        """What became of each dataset's rows. It prints as a table, and has `to_dict`.

        >>> rows = [{"text": "A note."}, {"text": "A note."}, {"text": "A tag."}]
        >>> report = DataModule({"datasets": [{"name": "notes", "path": rows}], "deduplicate": True}, tokenizer).report
        >>> report.datasets["notes"].rows_kept, report.datasets["notes"].dropped
        (2, {'duplicate': 1})
        >>> report.to_dict()["train_rows"]
        2
        """
        return self._served().report

    def trainer_kwargs(self, model: Any, args: Any) -> dict[str, Any]:
        """The arguments of the stage's trainer. The few settings that this changes in `args` are logged.

        >>> from trl import SFTConfig, SFTTrainer
        >>> data = DataModule({"datasets": ["recipes/data/support.jsonl"]}, tokenizer)
        >>> trainer = SFTTrainer(**data.trainer_kwargs(model, SFTConfig("out", bf16=False)))
        >>> len(trainer.train_dataset)
        32

        They include `callbacks`. To add your own, append to that list, or call `trainer.add_callback`.
        """
        model_config = getattr(model, "config", None)
        pipeline = pipeline_in_force(self, model_config)
        refuse_other_model(pipeline, model_config)
        refuse_unsupported(pipeline, args)
        refuse_unknown_metric(args, trainer_of(pipeline.task, args), pipeline.evaluation_names, may_have_others=True)
        media = check_media(self, model, args)
        return trainer_kwargs(self._served(), model, args, media)

    def train_dataloader(
        self, batch_size: int, *, rank: int | None = None, world_size: int | None = None, **options: Any
    ) -> Any:
        """Shuffled anew each epoch, to be passed through `accelerator.prepare`. `options` go to the `DataLoader`.

        >>> data = DataModule({"datasets": ["recipes/data/support.jsonl"]}, tokenizer)
        >>> [len(batch["input_ids"]) for batch in data.train_dataloader(batch_size=12)]
        [12, 12, 8]

        The accelerator says which share of the batches is this process's. A loop that lays out its ranks itself gives
        its data-parallel `rank` and `world_size` instead.
        """
        refuse_without_training_data(self._preparation.settled)
        loaders.check_batch_size(self.config, batch_size)
        replica = loaders.given_replica(rank, world_size)
        return loaders.train_dataloader(self._served_without_a_model(), batch_size, replica, **options)

    def eval_dataloader(self, batch_size: int, **options: Any) -> Any:
        """None, one dataloader, or a dict of them by name.

        >>> data = DataModule({"datasets": ["recipes/data/support.jsonl"], "eval_size": 4}, tokenizer)
        >>> [len(batch["input_ids"]) for batch in data.eval_dataloader(batch_size=3)]
        [3, 1]
        """
        return loaders.eval_dataloader(self._served_without_a_model(), batch_size, **options)

    def _served(self) -> Serving:
        if self._serving is None:
            self._serving = Serving(self._preparation.pipeline(), self._preparation.run())
        return self._serving

    def _served_without_a_model(self) -> Serving:
        serving, warn = self._served(), self._preparation.warn
        if serving.pipeline.config.share_prefixes:
            warning = "`share_prefixes` needs `trainer_kwargs`, which sets up the model. Other batches share nothing"
            is_larger = serving.task.planner.groups_by_prefix
            warn(f"{warning}{', so their rows may far exceed `max_length`' if is_larger else ''}.")
        if serving.packs_need_the_model:
            warn(f"Packed documents each get a row of the batch, as {NEEDS_THE_MODEL}.")
        if serving.pipeline.config.track:
            warn("`track` needs `trainer_kwargs`, and has no effect on a loop of your own.")
        return serving


def pipeline_in_force(data: DataModule, model_config: Any = None) -> Pipeline:
    """What the module will run, settled for good before any data is read. This is for our own commands too.

    If the model is of another kind than was guessed, whatever has been prepared is let go.
    """
    pipeline = data._preparation.pipeline(model_config)
    if data._serving and data._serving.pipeline is not pipeline:
        data._serving = None
    return pipeline


def check_media(data: DataModule, model: Any, args: Any) -> MediaCheck:
    """Rule out the media that this model cannot be trained on, before rows are read if they have not been.

    This is for our own commands too, whose model has no weights yet.
    """
    task = pipeline_in_force(data).task
    media = data._serving.possible_media if data._serving else task.taken_media
    check = MediaCheck(task, [] if task.config.share_prefixes else media, model, args)
    task.refused_by_model = check.refusals
    task.refuse_media(task.named_media)
    return check


def serving_of(data: DataModule, *, to_train: bool = True) -> Serving:
    """For our own commands. Without `to_train`, the module serves its evaluation sets alone from now on."""
    if not to_train:
        data._serving = Serving(data._preparation.pipeline(), data._preparation.run(to_train=False))
    return data._served()
