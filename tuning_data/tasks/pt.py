"""Stage pt: pretraining on plain text, all of which is trained."""

from tuning_data.encode.dataset_encoder import DatasetEncoder
from tuning_data.encode.examples import Examples
from tuning_data.encode.pretokenized import documents
from tuning_data.errors import Dropped
from tuning_data.plan.pieces import Plan
from tuning_data.plan.planner import CutRule, Packing
from tuning_data.read.formats import RecordReader
from tuning_data.read.shards import Record
from tuning_data.store.block import RowFlag
from tuning_data.store.rows import Rows
from tuning_data.store.token_store import TokenStore
from tuning_data.tasks.columns import CausalRows
from tuning_data.tasks.task import Task


class DocumentEncoder(DatasetEncoder):
    """A document is its text and one EOS, or the ids that the row gives."""

    _is_opened = True  # with what the tokenizer puts before a text

    def encode(self, record: Record) -> Examples:
        if "input_ids" in record:
            return Examples([*documents(record, self._vocabulary_size)], flags=RowFlag.DOCUMENT)
        text = record["text"].rstrip()
        if not text:
            raise Dropped("empty text")
        text = text if text.endswith(self._eos) else record["text"]
        return Examples([self._closed(text, opened=self._is_opened)], flags=RowFlag.DOCUMENT)


class Pretraining(Task):
    """Rows are `input_ids` and `labels`, and `seq_lengths` when they are packed."""

    records = RecordReader.document
    encoder: type[DatasetEncoder] = DocumentEncoder
    cut_rule = CutRule(keeps="whole replies", first_trained=1)
    trainers = "sft", "trainer"
    is_causal_lm = True

    @property
    def packing(self) -> Packing:
        return self.config.pack_documents if self.config.packs else None

    def rows(self, store: TokenStore, plan: Plan) -> Rows:
        bos_id, isolated = self.tokenizer.bos_token_id, self.config.isolate_documents
        packed = bool(self.packing) or self.planner.groups_by_prefix
        return CausalRows(store, plan, bos_id, packed=packed, isolated=isolated)

    @property
    def collator(self) -> str:
        return "PackedCollator" if self.packing and self.config.isolate_documents else "PaddedCollator"

    def warnings(self) -> list[str]:
        lacks_bos = self.config.bos_every_row and self.tokenizer.bos_token_id is None
        return ["`bos_every_row` has no effect, as the tokenizer has no BOS token."] if lacks_bos else []


TASK = Pretraining
