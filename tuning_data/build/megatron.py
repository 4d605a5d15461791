"""Text to Megatron's `.bin` and `.idx`, in order and in flat memory."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tuning_data.build.workers import run_in_order
from tuning_data.encode.backends import Backend, CheckedEncoder, from_gigatoken
from tuning_data.encode.texts import TextEncoder
from tuning_data.errors import BadRow, ConfigError, DataError, printable, show
from tuning_data.read.columns import as_text, find_column
from tuning_data.read.shards import Part, Shard
from tuning_data.report import BAD_ROWS_SHOWN
from tuning_data.store.megatron import dtype_for, writer
from tuning_data.store.ragged import Ragged


@dataclass
class Vocabulary:
    """An encoder, and the ids that go around every document."""

    encode: CheckedEncoder
    largest_id: int
    eos: int | None
    opening: Sequence[int] = ()
    closing: Sequence[int] = ()

    @classmethod
    def of_tokenizer(cls, tokenizer: Any) -> "Vocabulary":
        texts = TextEncoder(tokenizer)
        largest = max(len(tokenizer) - 1, *texts.reference.added_tokens.values(), 0)
        return cls(texts.ids, largest, tokenizer.eos_token_id, *texts.reference.frame)

    @classmethod
    def of_sentencepiece(cls, model: Path, *, bos: bool) -> "Vocabulary":
        from sentencepiece import SentencePieceProcessor

        try:
            pieces = SentencePieceProcessor(model_file=str(model))
        except (OSError, RuntimeError) as error:
            raise ConfigError(
                f"{model} is not a SentencePiece model ({error}). "
                "For a Hugging Face tokenizer, pass --tokenizer-type HuggingFaceTokenizer."
            ) from None
        if bos and pieces.bos_id() < 0:
            raise ConfigError(f"{model} has no BOS. Pass --tokenizer-type GPTSentencePieceTokenizer.")
        reserved = [
            pieces.id_to_piece(at) for at in range(len(pieces)) if pieces.is_control(at) or pieces.is_unknown(at)
        ]
        typed = re.compile("|".join(map(re.escape, reserved)))

        def load() -> Backend:
            fast = from_gigatoken(model)

            def encode(texts: list[str]) -> Ragged:
                if any(map(typed.search, texts)):
                    raise ValueError("SentencePiece reads a typed control piece as text")
                return fast(texts)

            return encode

        encode = CheckedEncoder([load], lambda texts: Ragged.of(pieces.encode(texts)), reserved)
        return cls(encode, len(pieces) - 1, pieces.eos_id() if pieces.eos_id() >= 0 else None, [pieces.bos_id()] * bos)


@dataclass
class Summary:
    documents: Counter[str] = field(default_factory=Counter)
    tokens: Counter[str] = field(default_factory=Counter)
    without_text: Counter[str] = field(default_factory=Counter)
    bad_lines: int = 0
    first_bad_lines: list[str] = field(default_factory=list)


@dataclass
class _Encoded:
    documents: dict[str, Ragged]
    rows: dict[str, list[int]]  # that the documents came from
    faults: list[tuple[int, int, str]]  # row, line, cause
    row_count: int
    columns: list[str]


@dataclass
class _Encoding:
    vocabulary: Vocabulary
    keys: list[str]
    append_eod: bool

    def warm_up(self) -> None:
        self.vocabulary.encode.load()

    def __call__(self, shard: Shard) -> _Encoded:
        texts: dict[str, dict[int, str]] = {key: {} for key in self.keys}
        faults, record = [], {}
        for row, (line, raw) in enumerate(shard.rows):
            try:
                record = shard.codec.parse(raw)
                found = {key: _text(record, key) for key in self.keys}
            except BadRow as error:
                faults.append((row, line, str(error)))
                continue
            for key, text in found.items():
                if text:
                    texts[key][row] = text
        documents = {key: self._documents(list(own.values())) for key, own in texts.items()}
        return _Encoded(
            documents, {key: list(own) for key, own in texts.items()}, faults, len(shard.rows), list(record)
        )

    def _documents(self, texts: list[str]) -> Ragged:
        vocabulary, everywhere = self.vocabulary, np.ones(len(texts), bool)
        ids = vocabulary.encode(texts)
        if vocabulary.opening or vocabulary.closing:
            ids = ids.framed(vocabulary.opening, everywhere, vocabulary.closing, everywhere)
        return (
            ids.framed((), everywhere, [vocabulary.eos or 0], ~ids.ends_with(vocabulary.eos))
            if self.append_eod
            else ids
        )


def _text(record: dict[str, Any], key: str) -> str:
    value = record.get(key if key in record else find_column(record, key) or key)
    text = "" if value is None else as_text(value, f"`{key}`")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRow(f"`{key}` holds half of a character (a lone surrogate).") from None
    return text


def write_pairs(
    parts: Iterable[Part],
    vocabulary: Vocabulary,
    prefixes: dict[str, str],
    *,
    append_eod: bool,
    max_documents: int | None,
    workers: int,
    progress: Callable[[int], None],
) -> Summary:
    """Write each column of `prefixes` to its own pair of files."""
    if append_eod and vocabulary.eos is None:
        raise ConfigError("--append-eod needs an EOS token, and the tokenizer has none.")
    summary, columns = Summary(), list[str]()
    shards = (shard for part in parts for shard in part.shards())
    job = _Encoding(vocabulary, list(prefixes), append_eod)
    with ExitStack() as stack:
        writers = {
            key: stack.enter_context(writer(prefix, dtype_for(vocabulary.largest_id)))
            for key, prefix in prefixes.items()
        }
        results = run_in_order(job, shards, lambda shard: len(shard.payload), count=workers)
        for shard, encoded in stack.enter_context(closing(results)):
            columns = encoded.columns or columns
            wanted = max_documents and max_documents - max(summary.documents.values(), default=0)
            stop = min(
                (rows[wanted - 1] + 1 for rows in encoded.rows.values() if wanted and len(rows) >= wanted),
                default=encoded.row_count,
            )
            faults = [fault for fault in encoded.faults if fault[0] < stop]
            for key, documents in encoded.documents.items():
                count = int(np.searchsorted(encoded.rows[key], stop))
                writers[key].add(Ragged(documents.values[: documents.offsets[count]], documents.offsets[: count + 1]))
                summary.documents[key] += count
                summary.tokens[key] += int(documents.offsets[count])
                summary.without_text[key] += stop - count - len(faults)
            summary.bad_lines += len(faults)
            for row, line, cause in faults[: BAD_ROWS_SHOWN - len(summary.first_bad_lines)]:
                summary.first_bad_lines.append(printable(f"{shard.place(row, line)}: {cause}"))
            progress(max(summary.documents.values()))
            if max(summary.documents.values()) == max_documents:
                break
        for key in prefixes:
            if not summary.documents[key]:
                cause = f"The columns are {show(columns)}." if columns else "".join(summary.first_bad_lines[:1])
                raise DataError(
                    f"No row has text in `{key}`, so nothing was written. "
                    f"{cause} Check --text-field and --input-format."
                )
    return summary
