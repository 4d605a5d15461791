"""The one route from rows to tokens. The cache, streams, Ray and the `megatron` command all call `ShardEncoder`."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import msgspec
import numpy as np
import xxhash

from tuning_data.config.dataset import BY_ROW
from tuning_data.encode.examples import Examples, RecordEncoder
from tuning_data.encode.tokenizer.sentencepiece_model import SentencePieceEncoder
from tuning_data.encode.tokenizer.texts import Text, TextEncoder, Tokens
from tuning_data.errors import BadRow, Dropped, FastPathLost
from tuning_data.plan.select import KeyFilter
from tuning_data.read.bad_rows import rejected_entry
from tuning_data.read.benchmarks import Benchmarks
from tuning_data.read.groups import Groups
from tuning_data.read.rows import ReadRow, RowReader
from tuning_data.read.shards import Codec, Record, Shard
from tuning_data.report import BAD_ROW, CONTAMINATED, NOTHING_TO_TRAIN
from tuning_data.store.block import EncodedShard, RowFlag, TokenBlock
from tuning_data.store.ragged import Ragged, offsets_of
from tuning_data.store.stamps import Stamp

_UNSPELT = "with text that the tokenizer cannot spell, and so replaces by its unknown token; `inspect` shows where"

_to_json = msgspec.json.Encoder(
    enc_hook=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)
).encode


@dataclass
class ShardEncoder:
    """Takes each row of a shard through three steps: `read` it as records, make `examples` of each, and tokenize.

    A row that a step refuses is noted under its reason, and the others go on.
    """

    read: RowReader
    examples: RecordEncoder
    texts: TextEncoder | SentencePieceEncoder
    benchmarks: Benchmarks | None = None  # rows that quote them are only flagged: they may yet be held out

    def warm_up(self) -> None:
        """Load what forked workers should share."""
        self.texts.warm_up()
        if self.benchmarks:
            self.benchmarks.warm_up()

    def encode(
        self, shards: Sequence[Shard], rows: Sequence[range] = (), wanted: KeyFilter | None = None
    ) -> EncodedShard:
        """Encode shards as one: all of them, or the given rows of each, and only the rows that are `wanted`.

        Source rows count from the first given, and lines from the first of their own shard.
        """
        raw_rows: list[tuple[int, Any]] = []
        codecs: list[Codec] = []
        for shard, own in zip_longest(shards, rows):
            raw_rows += shard.rows[own.start : own.stop : own.step] if own else shard.rows
            codecs += [shard.codec] * (len(raw_rows) - len(codecs))
        while True:
            with suppress(FastPathLost):  # each is lost only once
                return self._encode(raw_rows, codecs, wanted)

    def _encode(self, raw_rows: list[tuple[int, Any]], codecs: list[Codec], wanted: KeyFilter | None) -> EncodedShard:
        draft = _ShardDraft(self.examples, wanted, self.benchmarks)
        self.examples.start_shard()
        draft.add([raw for _, raw in raw_rows], codecs, self.read)
        tokens = self.examples.finish(self.texts.encode(draft.sequences))
        return draft.finished(tokens, np.array([line for line, _ in raw_rows], np.int32))


class _ShardDraft:
    """What has become of a shard's rows so far. Their sequences are tokenized together, at the end."""

    def __init__(self, encoder: RecordEncoder, wanted: KeyFilter | None, benchmarks: Benchmarks | None) -> None:
        self._encoder, self._wanted, self._benchmarks = encoder, wanted, benchmarks
        self.sequences: list[Text | Tokens] = []
        self._family_sizes: dict[int, int] = {}  # of the source rows that gave several rows
        self._keys: list[int] = []  # these three have an item for each row
        self._flags: list[int] = []
        self._counts: list[int] = []  # of its sequences
        self._groups: dict[int, Groups] = {}  # any other row is a group by itself
        self._extras: dict[int, bytes] = {}
        self._rejections: dict[str, list[int]] = {}
        self._bad_rows: list[bytes] = []
        self._kept: list[tuple[int, Record, Codec, Any]] = []  # to be searched for quotes, all at once
        self._stamps: dict[str, Stamp | None] = {}
        self._notes: dict[str, list[int]] = {}

    def add(self, raw_rows: list[Any], codecs: list[Codec], read: RowReader) -> None:
        """The rows that are made of one source row are a group, which has the first one's key."""
        identity, wanted, benchmarks, row = self._encoder.identity, self._wanted, self._benchmarks, 0
        outcomes: Iterable[Sequence[Any]] = map(read.outcomes, codecs, raw_rows)
        if self._encoder.reads_files and not wanted:
            outcomes = list(outcomes)
            self._look_ahead([each.record for made in outcomes for each in made if isinstance(each, ReadRow)])
        for source, (raw, made) in enumerate(zip(raw_rows, outcomes)):
            family, first = 0, row
            if has_siblings := len(made) > 1:
                self._family_sizes[source] = len(made)
            for outcome in made:
                key = flags = count = 0
                try:
                    if not isinstance(outcome, ReadRow):
                        raise outcome
                    key, groups = xxhash.xxh3_64_intdigest(_json(identity(outcome.record))), outcome.groups
                    if has_siblings:
                        flags, groups = RowFlag.HAS_SIBLINGS, groups | {BY_ROW: (family := family or key)}
                    if groups:
                        self._groups[row] = groups
                    if not wanted or wanted(key, groups):
                        examples = self._add_examples(row, outcome)
                        flags, count = flags | examples.flags, len(examples.sequences)
                        if benchmarks:
                            self._kept.append((row, outcome.record, codecs[source], raw))
                except Dropped as reason:
                    self._rejections.setdefault(str(reason), []).append(row)
                except BadRow as error:
                    which = f"in row {row - first + 1} of the {len(made)} that handlers made of it, " * has_siblings
                    self._rejections.setdefault(BAD_ROW, []).append(row)
                    self._bad_rows.append(rejected_entry(f"{which}{error}", codecs[source], raw))
                self._keys.append(key)
                self._flags.append(flags)
                self._counts.append(count)
                row += 1

    def _look_ahead(self, records: list[Record]) -> None:
        for record in records:
            self._stamped_files(record)
        self._encoder.look_ahead(records)

    def _stamped_files(self, record: Record) -> Sequence[str]:
        """Before they are read; and also those of a bad row, which a new file may mend."""
        for path in (files := self._encoder.files_of(record)):
            if path not in self._stamps:
                self._stamps[path] = Stamp.if_there(path)
        return files

    def _add_examples(self, row: int, read: ReadRow) -> Examples:
        encoder, stamps = self._encoder, self._stamps
        files = self._stamped_files(read.record) if encoder.reads_files else ()
        try:
            examples = encoder.encode(read.record)
        except BadRow as error:
            if getattr(error.__cause__, "errno", None) and all(map(stamps.get, files)):
                stamps |= dict.fromkeys(files)  # the fault is the disk's, so the next start tries again
            raise
        if not examples.sequences:
            raise Dropped(NOTHING_TO_TRAIN)
        if examples.extras:
            first = len(self.sequences) // encoder.sequences_per_example
            self._extras.update(enumerate(list(map(_json, examples.extras)), first))
        self.sequences += examples.sequences
        if read.notes or examples.notes:
            unread = (str(note) for note in read.notes if isinstance(note, str) or not encoder.reads(note))
            for note in (*dict.fromkeys(unread), *examples.notes):
                self._notes.setdefault(note, []).append(row)
        return examples

    def _quotes(self) -> dict[int, bytes]:
        """An entry for each row that quotes a benchmark, in their order."""
        matches = self._benchmarks.matches([record for _, record, _, _ in self._kept]) if self._benchmarks else {}
        return {
            row: rejected_entry(CONTAMINATED, codec, raw, *matches[at])
            for at, (row, _, codec, raw) in enumerate(self._kept)
            if at in matches
        }

    def finished(self, tokens: TokenBlock, source_lines: np.ndarray) -> EncodedShard:
        sides, unknown_id = self._encoder.sequences_per_example, self._encoder.unknown_id
        family_sizes = np.ones(len(source_lines), int)
        family_sizes[list(self._family_sizes)] = list(self._family_sizes.values())
        sources = np.repeat(np.arange(len(source_lines), dtype=np.int32), family_sizes)
        flags = np.array(self._flags, RowFlag.DTYPE)
        flags[list(quotes := self._quotes())] |= RowFlag.QUOTES_A_BENCHMARK
        example_rows = np.repeat(np.arange(len(sources), dtype=np.int32), np.array(self._counts, int) // sides)
        sizes = np.zeros(len(example_rows), np.int64)
        sizes[list(self._extras)] = list(map(len, self._extras.values()))
        if unknown_id is not None and len(unknown := np.flatnonzero(tokens.ids.values == unknown_id)):
            owners = np.searchsorted(tokens.ids.offsets, unknown, "right") - 1
            self._notes[_UNSPELT] = np.unique(example_rows[owners // sides]).tolist()
        groups = {
            split_by: np.array(
                [self._groups.get(row, {}).get(split_by, key) for row, key in enumerate(self._keys)], "u8"
            )
            for split_by in sorted({split_by for own in self._groups.values() for split_by in own})
        }
        return EncodedShard(
            tokens=tokens,
            example_rows=example_rows,
            example_extras=Ragged(np.frombuffer(b"".join(self._extras.values()), np.uint8), offsets_of(sizes)),
            row_lines=source_lines[sources],
            row_keys=np.array(self._keys, np.uint64),
            row_flags=flags,
            rejections={reason: np.array(own, np.int32) for reason, own in self._rejections.items()},
            bad_rows=Ragged.of_bytes(self._bad_rows),
            notes=self._notes,
            file_stamps=msgspec.json.encode(self._stamps),
            row_sources=sources if self._family_sizes else None,
            row_groups=groups,
            quotes=Ragged.of_bytes(list(quotes.values())),
            slow_paths=self._slow_paths(np.repeat(example_rows, sides)),
        )

    def _slow_paths(self, sequence_rows: np.ndarray) -> dict[str, list[int]]:
        rows: dict[str, dict[int, None]] = {}
        for row, sequence in zip(sequence_rows.tolist(), self.sequences):
            for reason in sequence.slow_paths:
                rows.setdefault(reason, {})[row] = None
        return {reason: list(own) for reason, own in rows.items()}


def _json(value: Any) -> bytes:
    try:
        return _to_json(value)
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise BadRow(
            f"the text holds {half}, which is half of a character. Remove it, or restore its other half."
        ) from None
    except (TypeError, ValueError, OverflowError) as error:
        raise BadRow(f"a value cannot be written as JSON: {error}.") from None
