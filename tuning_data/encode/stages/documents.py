"""Plain text, all of which is trained."""

import re
from functools import cached_property

from tuning_data.encode.pretokenized import documents
from tuning_data.encode.stages.base import Dropped, Examples, StageEncoder
from tuning_data.encode.turns import any_of
from tuning_data.errors import BadRow, show
from tuning_data.read.shards import Record
from tuning_data.store.block import Trait


class Documents(StageEncoder):
    _is_opened = True  # with what the tokenizer puts before a text

    def encode(self, record: Record) -> Examples:
        if "input_ids" in record:
            return Examples([*documents(record, self._vocabulary_size)], traits=Trait.DOCUMENT)
        text = record["text"].rstrip()
        if not text:
            raise Dropped("empty text")
        text = text if text.endswith(self._eos) else record["text"]
        return Examples([self._closed(text, opened=self._is_opened)], traits=Trait.DOCUMENT)


class DocumentsToDenoise(Documents):
    _is_opened = False

    def encode(self, record: Record) -> Examples:
        if typed := self._numbered_tokens.search(record.get("text", "")):
            raise BadRow(f"the text holds {show(typed[0])}, which would be taken for a sentinel. Remove it.")
        return super().encode(record)

    @cached_property
    def _numbered_tokens(self) -> re.Pattern[str]:
        return re.compile(any_of(token for token in self._reference.added_tokens if re.search(r"\d", token)))
