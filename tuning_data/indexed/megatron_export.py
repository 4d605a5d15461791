"""Text to Megatron's `.bin` and `.idx`, in order and in flat memory. Rows take the usual route, and are not cached."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tuning_data.encode.examples import Examples, RecordEncoder
from tuning_data.encode.tokenizer.sentencepiece_model import SentencePieceEncoder
from tuning_data.encode.tokenizer.texts import Text, TextEncoder
from tuning_data.errors import BadRow, ConfigError, DataError, show
from tuning_data.indexed.workers import run_in_order
from tuning_data.read.bad_rows import BadRows
from tuning_data.read.columns import as_text, find_column
from tuning_data.read.rows import RowReader
from tuning_data.read.shards import Part, Record, Shard
from tuning_data.report import DatasetReport
from tuning_data.store.block import EncodedShard, TokenBlock
from tuning_data.store.megatron import dtype_for, writer
from tuning_data.store.ragged import Ragged
from tuning_data.store.token_store import HeldShard
from tuning_data.tasks.shard_encoder import ShardEncoder


@dataclass
class DocumentTokenizer:
    """An encoder of texts, and the ids that it puts around every document."""

    texts: TextEncoder | SentencePieceEncoder
    largest_id: int
    eos: int | None
    opening: Sequence[int] = ()
    closing: Sequence[int] = ()

    @classmethod
    def of_tokenizer(cls, tokenizer: Any) -> "DocumentTokenizer":
        texts = TextEncoder(tokenizer)
        largest = max(len(tokenizer) - 1, *texts.reference.added_tokens.values(), 0)
        return cls(texts, largest, tokenizer.eos_token_id, *texts.reference.frame)

    @classmethod
    def of_sentencepiece(cls, model: Path, *, bos: bool) -> "DocumentTokenizer":
        texts = SentencePieceEncoder(model)
        bos_id, eos_id = texts.pieces.bos_id(), texts.pieces.eos_id()
        if bos and bos_id < 0:
            raise ConfigError(
                f"{model} has no BOS token to put before each document. To add none, pass --tokenizer-type "
                "GPTSentencePieceTokenizer."
            )
        return cls(texts, len(texts.pieces) - 1, eos_id if eos_id >= 0 else None, [bos_id] * bos)


@dataclass
class Written:
    """The counts are by column."""

    bad_rows: BadRows
    documents: Counter[str] = field(default_factory=Counter)
    tokens: Counter[str] = field(default_factory=Counter)
    without_text: Counter[str] = field(default_factory=Counter)
    report: DatasetReport = field(default_factory=DatasetReport)  # for its `slow_paths`


class _ColumnsEncoder(RecordEncoder):
    """An example has a sequence for each column that is written. One for a column without text has no trained span."""

    def __init__(self, columns: list[str], tokenizer: DocumentTokenizer, append_eod: bool) -> None:
        self._columns, self._tokenizer, self._append_eod = columns, tokenizer, append_eod
        self.sequences_per_example = len(columns)

    def identity(self, record: Record) -> None:
        """Nothing is split or deduplicated, so no row need be hashed."""

    def encode(self, record: Record) -> Examples:
        texts = (_text(record, column) for column in self._columns)
        return Examples([Text(text, None if text else ()) for text in texts])

    def finish(self, block: TokenBlock) -> TokenBlock:
        tokenizer, ids, everywhere = self._tokenizer, block.ids, np.ones(len(block), bool)
        if tokenizer.opening or tokenizer.closing:
            ids = ids.framed(tokenizer.opening, everywhere, tokenizer.closing, everywhere)
        if self._append_eod:
            ids = ids.framed((), everywhere, [tokenizer.eos or 0], ~ids.ends_with(tokenizer.eos))
        return TokenBlock(ids, block.spans)


@dataclass
class _Encode:
    """The workers' job."""

    encoder: ShardEncoder

    def warm_up(self) -> None:
        self.encoder.texts.warm_up()

    def __call__(self, shard: Shard) -> EncodedShard:
        return self.encoder.encode([shard])


def write_pairs(
    parts: Sequence[Part],
    tokenizer: DocumentTokenizer,
    prefixes: dict[str, str],
    *,
    append_eod: bool,
    max_documents: int | None,
    workers: int,
    progress: Callable[[int], None],
) -> Written:
    """Write each column of `prefixes` to its own pair of files."""
    if append_eod and tokenizer.eos is None:
        raise ConfigError("--append-eod needs an EOS token, and the tokenizer has none.")
    encoder = ShardEncoder(RowReader(), _ColumnsEncoder(list(prefixes), tokenizer, append_eod), tokenizer.texts)
    written, shards = Written(BadRows("skip")), (shard for part in parts for shard in part.shards())
    with ExitStack() as stack:
        dtype = dtype_for(tokenizer.largest_id)
        writers = {column: stack.enter_context(writer(prefix, dtype)) for column, prefix in prefixes.items()}
        results = run_in_order(_Encode(encoder), shards, lambda shard: len(shard.payload), count=workers)
        for shard, encoded in stack.enter_context(closing(results)):
            has_text = encoded.tokens.spans.lengths.reshape(-1, len(prefixes)) > 0
            rows = len(encoded.row_lines)
            if max_documents:
                so_far = np.cumsum(has_text, axis=0) + [written.documents[column] for column in prefixes]
                if len(full := np.flatnonzero(so_far.max(axis=1) >= max_documents)):
                    has_text, rows = has_text[: full[0] + 1], int(encoded.example_rows[full[0]]) + 1
            written.bad_rows.check(HeldShard(encoded), shard.place, rows)
            slow_paths = {reason: bisect_left(own, rows) for reason, own in encoded.slow_paths.items()}
            written.report.add(DatasetReport(rows_read=rows, slow_paths=slow_paths))
            for at, column in enumerate(prefixes):
                documents = _taken(encoded.tokens.ids, np.flatnonzero(has_text[:, at]) * len(prefixes) + at)
                writers[column].add(documents)
                written.documents[column] += len(documents)
                written.tokens[column] += len(documents.values)
                written.without_text[column] += len(has_text) - len(documents)
            progress(max(written.documents.values()))
            if max(written.documents.values()) == max_documents:
                break
        if empty := next((column for column in prefixes if not written.documents[column]), None):
            cause = _columns_in(parts) or "".join(written.bad_rows.messages[:1])
            raise DataError(
                f"No row has text in `{empty}`, so nothing was written. {cause} Check --text-field and --input-format."
            )
    return written


def _taken(ids: Ragged, sequences: np.ndarray) -> Ragged:
    return ids if len(sequences) == len(ids) else ids.take(sequences)


def _text(record: Record, column: str) -> str:
    value = record.get(column if column in record else find_column(record, column) or column)
    text = "" if value is None else as_text(value, f"`{column}`")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRow(f"`{column}` holds half of a character (a lone surrogate).") from None
    return text


def _columns_in(parts: Sequence[Part]) -> str:
    """A sentence about the first row that can be read, if there is one."""
    for shard in (shard for part in parts for shard in part.shards()):
        for _, raw in shard.rows:
            with suppress(BadRow):
                return f"The columns are {show(list(shard.codec.parse(raw)))}."
    return ""
