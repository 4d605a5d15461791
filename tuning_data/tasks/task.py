"""What a kind of training consists of. Code outside this package asks the task, and never which stage it is."""

from abc import ABC, abstractmethod
from functools import cached_property
from importlib import import_module
from typing import Any, ClassVar

from tuning_data.config import DataConfig, DatasetConfig
from tuning_data.config.stages import STAGES, TASKS, task_for
from tuning_data.encode.dataset_encoder import DatasetEncoder
from tuning_data.encode.tokenizer.texts import TextEncoder
from tuning_data.plan.pieces import Plan
from tuning_data.plan.planner import CommonPrefixes, CutRule, Packing, RowPlanner
from tuning_data.read.formats import ImageSupport, RecordKind, RecordReader
from tuning_data.read.groups import Grouping
from tuning_data.read.handlers import Handler
from tuning_data.read.rows import RowReader
from tuning_data.store.rows import Rows
from tuning_data.store.token_store import TokenStore
from tuning_data.tasks.shard_encoder import ShardEncoder
from tuning_data.tasks.text_columns import TextRows


class Task(ABC):
    """One kind of training, for one recipe and tokenizer. Its parts are listed in the order that a row meets them."""

    records: ClassVar[RecordKind]  # what a row must hold
    encoder: type[DatasetEncoder]  # which of its text is trained
    cut_rule = CutRule()  # what becomes of one that is too long
    common_prefixes: CommonPrefixes = None

    @property
    def packing(self) -> Packing:
        return None

    @abstractmethod
    def rows(self, store: TokenStore, plan: Plan) -> Rows:
        """The columns that the planned rows are served as."""

    @property
    @abstractmethod
    def collator(self) -> str | None:
        """The name of a class in `tuning_data.collators`. None where the trainer has its own."""

    def collator_options(self, pad_token_id: int) -> dict[str, Any]:
        return {"pad_token_id": pad_token_id}

    trainers: tuple[str, ...]  # as `adapters/stock_trainers.py` names them. The first is the default

    sides: tuple[str, ...] = ("",)  # what `inspect` calls an example's sequences
    is_causal_lm = False  # its rows have a label for each id, so `SFTTrainer` could cut them and go on
    teaches_replies = False  # a decoder-only model learns to write replies, and so must stop at their end token
    has_noise = False  # the collator draws noise, and needs a `noise_key` for each row

    def __init__(self, name: str, config: DataConfig, tokenizer: Any, processor: Any) -> None:
        self.name, self.support = name, TASKS[name]
        self.config, self.tokenizer, self.processor = config, tokenizer, processor

    @property
    def serves_text(self) -> bool:
        return self.collator is None

    @property
    def joins_documents(self) -> bool:
        """Whether packing changes what a token is predicted from, by cutting documents or letting them mingle."""
        return self.planner.packing == "join" or (bool(self.planner.packing) and not self.config.isolate_documents)

    @property
    def target_sample(self) -> list[int]:
        """The ids of a fixed target, where the tokenizer encodes this task's targets unlike other texts."""
        return []

    def check(self) -> None:  # noqa: B027 - it is optional
        """Refuse what the table of options cannot know of. No data has been read yet."""

    @property
    def why_no_images(self) -> str | None:
        """Set where an option rules images out. Only the data tells if it has any, so the first is refused."""
        return None

    def warnings(self) -> list[str]:
        """About options that have less effect than they seem to."""
        return []

    @cached_property
    def planner(self) -> RowPlanner:
        bos_id = self.tokenizer.bos_token_id
        return RowPlanner(self.config, self.cut_rule, self.packing, bos_id, common_prefixes=self.common_prefixes)

    @classmethod
    def serving_keys(cls) -> set[str]:
        """Keys that are tagged as affecting the plan, and that change none of this task's rows."""
        return set() if cls.common_prefixes == "of rows" else {"share_prefixes"}

    def shard_encoder(
        self,
        entry: DatasetConfig,
        texts: TextEncoder,
        template: Any,
        handlers: list[Handler],
        grouping: Grouping | None,
    ) -> ShardEncoder:
        """The route from one dataset's rows to tokens."""
        entry = entry.model_copy(update={"path": entry.paths, "handlers": []})  # rows and code stay behind
        kinds = {stage: task_class(task_for(stage, encoder_decoder=False)).records for stage in STAGES}
        kinds[self.config.stage] = type(self).records
        images = ImageSupport(self.processor is not None, self.why_no_images)
        records = RecordReader(entry, self.config.stage, kinds, handlers, images, grouping.columns if grouping else ())
        reader = RowReader(handlers, texts.reference.tokenizer, records.record_of, grouping)
        return ShardEncoder(reader, self.encoder(texts, template, entry, self.processor), texts)


class TextTask(Task):
    """A task whose trainer tokenizes for itself. Rows are still encoded, to find bad ones and to count lengths."""

    collator = None
    teaches_replies = True

    def rows(self, store: TokenStore, plan: Plan) -> Rows:
        return TextRows(store, plan)


def task_class(name: str) -> type[Task]:
    return import_module(f"{__package__}.{name}").TASK
