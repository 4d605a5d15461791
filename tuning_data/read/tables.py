"""Rows that come with types: Parquet, Arrow, Megatron's files, `datasets` objects and Python lists."""

import io
import pickle
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from tuning_data.config import DatasetConfig
from tuning_data.read import shards
from tuning_data.read.files import File
from tuning_data.read.json_files import parse_json
from tuning_data.read.shards import MAX_ROW_BYTES, Part, Record, Shard, too_large
from tuning_data.store.megatron import MappedShard

_BATCH_ROWS = 256
_PART_ROWS = 16384
_FREE_FORM = "tools", "functions", "toolConfig", "tool_calls", "function_call", "function_calls", "content", "parts"
_ALTERED = rf"arrow\.json|\b({'|'.join(_FREE_FORM)}): .*struct"


class ArrowBatch:
    """The codec of Parquet, Arrow and `datasets` rows. The payload is an Arrow stream."""

    stored_name = "ArrowRows"

    def split(self, payload: bytes) -> list[tuple[int, Any]]:
        table = pa.ipc.open_stream(payload).read_all()
        altered = [column for column in table.schema if re.search(_ALTERED, f"{column.name}: {column.type}")]
        return [(0, (row, altered)) for row in table.to_pylist()]

    def parse(self, raw: tuple[Record, list[pa.Field]]) -> Record:
        row, altered = raw
        return row | {column.name: _as_written(row[column.name], column) for column in altered}


def _as_written(value: Any, field: pa.Field, is_free_form: bool = False) -> Any:
    """Undo what Arrow does to values of mixed shape.

    `datasets` stores them as JSON text. Other writers give each row the keys of all rows, with null for those it lacks.
    """
    kind, is_free_form = field.type, is_free_form or field.name in _FREE_FORM
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return parse_json(value)
    if pa.types.is_struct(kind):
        present = [child for child in kind if not (is_free_form and value[child.name] is None)]
        return {child.name: _as_written(value[child.name], child, is_free_form) for child in present}
    if isinstance(value, list) and not pa.types.is_map(kind):
        return [_as_written(item, kind.value_field, is_free_form) for item in value]
    return value


class PythonRows:
    """The payload is pickled by `_pickled` from the caller's own objects, and never comes from a file."""

    stored_name = "PythonRows"

    def split(self, payload: bytes) -> list[tuple[int, Any]]:
        return [(0, row) for row in pickle.loads(payload)]

    def parse(self, raw: Any) -> Record:
        return dict(raw)


def parquet_parts(file: File, config: DatasetConfig) -> list[Part]:
    if not file.is_seekable:
        return [Part(file.name, partial(_read_parquet, file, None, 1), file)]
    with file.open() as stream:
        metadata = pq.read_metadata(stream)
    parts, first_row = [], 1
    for group in range(metadata.num_row_groups):
        parts.append(Part(file.name, partial(_read_parquet, file, [group], first_row), file))
        first_row += metadata.row_group(group).num_rows
    return parts


def arrow_parts(file: File, config: DatasetConfig) -> list[Part]:
    return [Part(file.name, partial(_read_arrow, file), file)]


def object_parts(rows: Any, source: str) -> list[Part]:
    """The parts of a `datasets.Dataset`, a `datasets.IterableDataset` or a list."""
    if not hasattr(rows, "__len__"):
        return [Part(source, partial(_read_objects, rows, source, 0, None))]
    read = _read_objects if isinstance(rows, list) else _read_dataset
    starts = range(0, len(rows), _PART_ROWS)
    return [Part(source, partial(read, rows, source, start, start + _PART_ROWS)) for start in starts]


def megatron_parts(prefix: str) -> list[Part]:
    """For streams and handlers. Indexed data maps the `.bin` instead."""
    return [
        Part(prefix, partial(_read_documents, mapped))
        for mapped in MappedShard.all_of(prefix, tokens=shards.SHARD_BYTES)
    ]


def _read_documents(mapped: MappedShard) -> Iterator[Shard]:
    ids = mapped.ids()
    rows = [{"input_ids": ids[document]} for document in range(len(ids))]
    yield Shard(PythonRows(), _pickled(rows), mapped.prefix, first_row=mapped.first_document + 1)


@contextmanager
def _open_seekable(file: File) -> Iterator[IO[bytes]]:
    with file.open() as stream:
        yield stream if file.is_seekable else io.BytesIO(stream.read())


def _read_parquet(file: File, groups: list[int] | None, first_row: int) -> Iterator[Shard]:
    with _open_seekable(file) as stream:
        batches = pq.ParquetFile(stream).iter_batches(_BATCH_ROWS, row_groups=groups, use_threads=False)
        yield from _arrow_shards(batches, file.name, first_row)


def _read_arrow(file: File) -> Iterator[Shard]:
    with _open_seekable(file) as stream:
        has_footer = stream.read(6) == b"ARROW1"
        stream.seek(0)
        if has_footer:
            reader = pa.ipc.open_file(stream)
            batches: Iterable[pa.RecordBatch] = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(stream)
        yield from _arrow_shards(batches, file.name, 1)


def _read_dataset(dataset: Any, source: str, start: int, stop: int) -> Iterator[Shard]:
    if dataset.format["type"] == "custom":  # its transform is part of what the caller passed
        yield from _read_objects(dataset.select(range(start, min(stop, len(dataset)))), source, start, None)
        return
    arrow = dataset.with_format("arrow")
    tables = (arrow[row : row + _BATCH_ROWS] for row in range(start, min(stop, len(dataset)), _BATCH_ROWS))
    yield from _arrow_shards((batch for table in tables for batch in table.to_batches()), source, start + 1)


def _arrow_shards(batches: Iterable[pa.RecordBatch], source: str, first_row: int) -> Iterator[Shard]:
    pieces = (piece for batch in batches for piece in _small_pieces(batch))
    while True:
        held: list[pa.RecordBatch] = []
        size = 0
        for piece in pieces:
            if piece.nbytes > MAX_ROW_BYTES:
                raise too_large(f"{source}, row {first_row + sum(map(len, held))}")
            held.append(piece)
            size += piece.nbytes
            if size >= shards.SHARD_BYTES:
                break
        if not held:
            return
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, held[0].schema.remove_metadata()) as writer:
            writer.write_batch(pa.concat_batches(held))
        yield Shard(ArrowBatch(), sink.getvalue().to_pybytes(), source, first_row=first_row)
        first_row += sum(map(len, held))


def _small_pieces(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    if batch.nbytes > shards.SHARD_BYTES and len(batch) > 1:
        yield from _small_pieces(batch[: len(batch) // 2])
        yield from _small_pieces(batch[len(batch) // 2 :])
    elif len(batch):
        yield batch


def _read_objects(rows: Any, source: str, start: int, stop: int | None) -> Iterator[Shard]:
    remaining = iter(rows[start:stop] if isinstance(rows, list) else rows)
    while batch := list(islice(remaining, 4 * _BATCH_ROWS)):
        yield Shard(PythonRows(), _pickled(batch), source, first_row=start + 1)
        start += len(batch)


def _pickled(rows: list[Any]) -> bytes:
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.fast = True  # without the memo, equal rows give equal bytes, whichever objects they share
    pickler.dump(rows)
    return buffer.getvalue()
