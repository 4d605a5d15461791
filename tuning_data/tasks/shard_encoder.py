"""The one route from rows to tokens. The cache, streams, Ray and the `megatron` command all call `ShardEncoder`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import msgspec
import numpy as np
import xxhash

from tuning_data.encode.chat.renderer import RendererDisagrees
from tuning_data.encode.examples import RecordEncoder
from tuning_data.encode.tokenizer.sentencepiece_model import SentencePieceEncoder
from tuning_data.encode.tokenizer.texts import Text, TextEncoder, Tokens
from tuning_data.errors import BadRow, Dropped
from tuning_data.read.bad_rows import bad_row_entry
from tuning_data.read.notes import Note
from tuning_data.read.shards import Codec, Record, Shard
from tuning_data.report import BAD_ROW, NOTHING_TO_TRAIN
from tuning_data.store.block import EncodedShard, RowFlag
from tuning_data.store.ragged import Ragged, offsets_of
from tuning_data.store.stamps import Stamp

_UNSPELT = "with text that the tokenizer cannot spell, and so replaces by its unknown token; `inspect` shows where"

_to_json = msgspec.json.Encoder(
    enc_hook=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)
).encode


@dataclass
class ShardEncoder:
    """Takes each row of a shard through three steps: `read` it as a record, make `examples` of that, and tokenize.

    A row that a step refuses is noted under its reason, and the others go on.
    """

    read: Callable[[Record], tuple[Record, list[Note]]]
    examples: RecordEncoder
    texts: TextEncoder | SentencePieceEncoder

    def encode(
        self, shards: Sequence[Shard], rows: Sequence[range] = (), wanted: Callable[[int], bool] | None = None
    ) -> EncodedShard:
        """Encode shards as one: all of them, or the given rows of each, and only rows whose key is `wanted`.

        Rows count from the first given, and lines from the first of their own shard.
        """
        raw_rows: list[tuple[int, Any]] = []
        codecs: list[Codec] = []
        for shard, own in zip_longest(shards, rows):
            raw_rows += shard.rows[own.start : own.stop : own.step] if own else shard.rows
            codecs += [shard.codec] * (len(raw_rows) - len(codecs))
        try:
            return self._encode(raw_rows, codecs, wanted)
        except RendererDisagrees:
            return self._encode(raw_rows, codecs, wanted)

    def _encode(
        self, raw_rows: list[tuple[int, Any]], codecs: list[Codec], wanted: Callable[[int], bool] | None
    ) -> EncodedShard:
        read, encoder, sides = self.read, self.examples, self.examples.sequences_per_example
        keys, flags, counts = [0] * len(raw_rows), [0] * len(raw_rows), [0] * len(raw_rows)
        sequences: list[Text | Tokens] = []
        extras: dict[int, bytes] = {}
        rejections: dict[str, list[int]] = {}
        bad_rows, bad_row_ends = bytearray(), [0]
        stamps: dict[str, Stamp | None] = {}
        notes: dict[str, list[int]] = {}
        encoder.start_shard()
        for row, (_, raw) in enumerate(raw_rows):
            files: Sequence[str] = ()
            try:
                record, notes_of_reading = read(codecs[row].parse(raw))
                keys[row] = xxhash.xxh3_64_intdigest(_json(encoder.identity(record)))
                if wanted and not wanted(keys[row]):
                    continue
                for path in (files := encoder.files_of(record)):  # also of a bad row, which a new file may mend
                    if path not in stamps:
                        stamps[path] = Stamp.if_there(path)
                examples = encoder.encode(record)
                if not examples.sequences:
                    raise Dropped(NOTHING_TO_TRAIN)
                if examples.extras:
                    extras.update(enumerate(list(map(_json, examples.extras)), len(sequences) // sides))
            except Dropped as reason:
                rejections.setdefault(str(reason), []).append(row)
            except BadRow as error:
                rejections.setdefault(BAD_ROW, []).append(row)
                bad_rows += bad_row_entry(error, codecs[row], raw)
                bad_row_ends.append(len(bad_rows))
                if getattr(error.__cause__, "errno", None) and all(map(stamps.get, files)):
                    stamps |= dict.fromkeys(files)  # the fault is the disk's, so the next start tries again
            else:
                sequences += examples.sequences
                counts[row], flags[row] = len(examples.sequences), examples.flags
                if notes_of_reading or examples.notes:
                    unread = (
                        str(note) for note in notes_of_reading if isinstance(note, str) or not encoder.reads(note)
                    )
                    for note in (*dict.fromkeys(unread), *examples.notes):
                        notes.setdefault(note, []).append(row)
        example_rows = np.repeat(np.arange(len(raw_rows), dtype=np.int32), np.array(counts, int) // sides)
        sizes = np.zeros(len(example_rows), np.int64)
        sizes[list(extras)] = list(map(len, extras.values()))
        tokens = encoder.finish(self.texts.encode(sequences))
        if encoder.unknown_id is not None and len(unknown := np.flatnonzero(tokens.ids.values == encoder.unknown_id)):
            owners = np.searchsorted(tokens.ids.offsets, unknown, "right") - 1
            notes[_UNSPELT] = np.unique(example_rows[owners // sides]).tolist()
        return EncodedShard(
            tokens=tokens,
            example_rows=example_rows,
            example_extras=Ragged(np.frombuffer(b"".join(extras.values()), np.uint8), offsets_of(sizes)),
            row_lines=np.array([line for line, _ in raw_rows], np.int32),
            row_keys=np.array(keys, np.uint64),
            row_flags=np.array(flags, RowFlag.DTYPE),
            rejections={reason: np.array(own, np.int32) for reason, own in rejections.items()},
            bad_rows=Ragged(np.frombuffer(bad_rows, np.uint8), np.array(bad_row_ends)),
            notes=notes,
            file_stamps=msgspec.json.encode(stamps),
        )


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
