"""The one route from rows to tokens. The cache, a stream, a process pool and Ray all call `ShardEncoder.encode`."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import xxhash

from tuning_data.config import DatasetConfig, Stage
from tuning_data.encode.images import images_unchanged, processor_digest
from tuning_data.encode.stages import encoder_of
from tuning_data.encode.stages.base import Dropped
from tuning_data.encode.template import RendererDisagrees
from tuning_data.encode.texts import Text, TextEncoder, Tokens
from tuning_data.errors import BadRow, ConfigError
from tuning_data.hashing import digest
from tuning_data.read.formats import RecordReader
from tuning_data.read.handlers import Handler
from tuning_data.read.shards import Record, Shard
from tuning_data.report import BAD_ROW, NOTHING_TO_TRAIN
from tuning_data.store.block import EncodedShard, Rejection
from tuning_data.store.cache import CACHE_VERSION
from tuning_data.store.ragged import Ragged, offsets_of

# Every other option is part of the cache key. These say where rows come from, or only plan over their tokens.
_NOT_IN_KEY = {
    *("path", "name", "subset", "split", "revision", "data_dir", "data_files", "token", "hub", "trust_remote_code"),
    *("file_type", "encoding", "delimiter", "quoted", "document"),  # a shard's own digest reflects them
    *("weight", "max_samples", "num_samples", "repeats", "subsample", "subsample_by", "eval_size", "deduplicate"),
    *("max_length", "overflow", "on_bad_row"),
    *("chat_template", "handlers"),  # their content is in the key instead
}
_to_json = msgspec.json.Encoder(
    enc_hook=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)
).encode


class ShardEncoder:
    def __init__(
        self,
        texts: TextEncoder,
        template: Any,
        handlers: list[Handler],
        config: DatasetConfig,
        stage: Stage,
        encoder_decoder: bool,
        processor: Any,
    ) -> None:
        self.texts = texts
        self.template = template
        self.handlers = handlers
        self.config = config.model_copy(update={"path": config.paths, "handlers": []})  # rows and code stay behind
        self.stage = encoder_of(stage, encoder_decoder=encoder_decoder)(
            texts.reference, template, self.config, processor
        )
        self._processor = processor
        self._reader = RecordReader(self.config, stage, takes_images=processor is not None)
        self._purpose = stage, encoder_decoder

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardEncoder, (self.texts, self.template, self.handlers, self.config, *self._purpose, self._processor)

    @cached_property
    def digest(self) -> str:
        """Of all that decides a shard's tokens, besides the shard."""
        options = {key: getattr(self.config, key) for key in DatasetConfig.model_fields if key not in _NOT_IN_KEY}
        handlers = [handler.digest() for handler in self.handlers]
        reference = self.texts.reference
        used = repr(self.template) + repr([handler.arguments for handler in self.handlers])
        tokens = {name: token for name, token in reference.tokenizer.special_tokens_map.items() if name in used}
        tokenizer = reference.digest, tokens, processor_digest(self._processor)
        return digest(CACHE_VERSION, self._purpose, options, handlers, tokenizer, self.template, self._today())

    def is_current(self, cached: Callable[[], EncodedShard]) -> bool:
        """Images are files of their own, which a shard's digest does not cover."""
        return self._processor is None or images_unchanged(cached())

    def _today(self) -> str:
        try:
            return self.stage.chats.sample() if "strftime_now" in repr(self.template) else ""
        except (BadRow, ConfigError):
            return ""

    def encode(
        self, shard: Shard, rows: slice = slice(None), wanted: Callable[[int], bool] | None = None
    ) -> EncodedShard:
        """Encode the given rows, and of those only the ones whose key is `wanted`. Rows count from the first given."""
        try:
            return self._encode(shard, rows, wanted)
        except RendererDisagrees:
            return self._encode(shard, rows, wanted)

    def _encode(self, shard: Shard, rows: slice, wanted: Callable[[int], bool] | None) -> EncodedShard:
        raw_rows = shard.rows[rows]
        keys, traits = [0] * len(raw_rows), [0] * len(raw_rows)
        sequences: list[Text | Tokens] = []
        counts = [0] * len(raw_rows)
        records: dict[int, bytes] = {}
        rejections = []
        stage, parse = self.stage, shard.codec.parse
        stage.start_shard()
        for row, (_, raw) in enumerate(raw_rows):
            try:
                record, remarks = self._reader.read(self._handled(parse(raw)) if self.handlers else parse(raw))
                keys[row] = xxhash.xxh3_64_intdigest(_json(stage.identity(record)))
                if wanted and not wanted(keys[row]):
                    continue
                examples = stage.encode(record)
                if not examples.sequences:
                    raise Dropped(NOTHING_TO_TRAIN)
                if examples.records:
                    records.update(enumerate(list(map(_json, examples.records)), len(sequences) // stage.width))
            except Dropped as reason:
                rejections.append(Rejection(row, str(reason)))
            except BadRow as error:
                message = str(error).encode(errors="backslashreplace").decode()
                rejections.append(Rejection(row, BAD_ROW, message))
            else:
                sequences += examples.sequences
                counts[row], traits[row] = len(examples.sequences), examples.traits | remarks
        example_rows = np.repeat(np.arange(len(raw_rows), dtype=np.int32), np.array(counts, int) // stage.width)
        sizes = np.zeros(len(example_rows), np.int64)
        sizes[list(records)] = list(map(len, records.values()))
        return EncodedShard(
            stage.finish(self.texts.encode(sequences)),
            example_rows,
            Ragged(np.frombuffer(b"".join(records.values()), np.uint8), offsets_of(sizes)),
            np.array([line for line, _ in raw_rows], np.int32),
            np.array(keys, np.uint64),
            np.array(traits, np.uint8),
            rejections,
        )

    def _handled(self, row: Record) -> Record:
        for handler in self.handlers:
            if (handled := handler(row, self.texts.reference.tokenizer)) is None:
                raise Dropped(f"handler {handler.name}")
            row = handled
        return row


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
