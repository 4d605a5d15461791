"""What a kind of training consists of. Code outside this package asks the task, and never which stage it is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from importlib import import_module
from typing import Any, ClassVar

from tuning_data.config import DataConfig, DatasetConfig
from tuning_data.config.stages import STAGES, TASKS, task_for
from tuning_data.encode.dataset_encoder import DatasetEncoder
from tuning_data.encode.tokenizer.texts import TextEncoder
from tuning_data.errors import ConfigError
from tuning_data.media import MEDIA, Medium
from tuning_data.media.processor import MediaProcessor
from tuning_data.plan.pieces import Plan
from tuning_data.plan.planner import CommonPrefixes, CutRule, Packing, RowPlanner
from tuning_data.read.formats import RecordKind, RecordReader
from tuning_data.read.groups import Grouping
from tuning_data.read.handlers import Handler
from tuning_data.read.media import MediaSupport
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
        self.refused_by_model: dict[Medium, str] = {}  # `adapters/media_check.py` finds these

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

    def check(self) -> None:
        """Refuse what the table of options cannot know of. No data has been read yet."""
        self.refuse_media(self.named_media)

    @cached_property
    def taken_media(self) -> list[Medium]:
        """Those that both its trainers and the processor take."""
        return [each for each in MediaProcessor(self.processor).placeholders if each.column in self.support.media]

    @property
    def named_media(self) -> list[Medium]:
        """Those that the recipe says its rows have. Of any others, only the rows tell."""
        return [each for each in MEDIA if any(entry.columns.get(each.column) for entry in self.config.datasets)]

    @property
    def media_refusals(self) -> dict[Medium, str]:
        """Why the options or the model rule a medium out. The first row that has it is refused."""
        if not self.config.share_prefixes:
            return self.refused_by_model
        reason = (
            "Rows with {} cannot share prefixes, as different files have the same token ids. Remove `share_prefixes`."
        )
        return {each: reason.format(each.plural) for each in MEDIA if each.column in self.support.media}

    def refuse_media(self, present: Iterable[Medium]) -> None:
        if reason := next(filter(None, map(self.media_refusals.get, present)), None):
            raise ConfigError(reason)

    def media_in(self, store: TokenStore) -> list[Medium]:
        """Rows that came from the cache have not been past the reader, so they are refused here."""
        self.refuse_media(present := [medium for medium in MEDIA if store.row_flags & medium.flag])
        return present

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
        taken = None if self.processor is None else list(MediaProcessor(self.processor).placeholders)
        media = MediaSupport(self.support, taken, self.media_refusals, places_unmarked=self.serves_text)
        records = RecordReader(entry, self.config.stage, kinds, handlers, media, grouping.columns if grouping else ())
        reader = RowReader(handlers, texts.reference.tokenizer, records.record_of, grouping)
        return ShardEncoder(reader, self.encoder(texts, template, entry, self.processor), texts)


class TextTask(Task):
    """A task whose trainer tokenizes for itself. Rows are still encoded, to find bad ones and to count lengths."""

    collator = None
    teaches_replies = True

    def rows(self, store: TokenStore, plan: Plan) -> Rows:
        return TextRows(store, plan, has_images=bool(self.media_in(store)))


def task_class(name: str) -> type[Task]:
    return import_module(f"{__package__}.{name}").TASK
