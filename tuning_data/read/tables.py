"""Rows that come with types: Parquet, Arrow, Megatron's files, `datasets` objects and Python lists."""

import io
import pickle
import re
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, chain, islice
from typing import Any

import pyarrow as pa

from tuning_data.config import DatasetConfig
from tuning_data.read import shards
from tuning_data.read.files import File, seekable_copy
from tuning_data.read.json_files import parse_json
from tuning_data.read.oversized import stand_in
from tuning_data.read.parquet_batches import batches_of_copy, batches_of_group, read_footer
from tuning_data.read.shards import MAX_ROW_BYTES, Part, Record, Shard, hand_over
from tuning_data.store.mapped_shards import MappedShard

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
        return [Part(file.name, partial(_read_parquet, file), file)]
    footer, counts = read_footer(file)  # the parts share it, and so it is pickled once
    return [
        Part(file.name, partial(_read_row_group, file, footer, group, first_row), file, file.is_local, rows)
        for group, (rows, first_row) in enumerate(zip(counts, accumulate(counts, initial=1)))
    ]


def arrow_parts(file: File, config: DatasetConfig) -> list[Part]:
    return [Part(file.name, partial(_read_arrow, file), file)]


def object_parts(rows: Any, source: str) -> list[Part]:
    """The parts of a `datasets.Dataset`, a `datasets.IterableDataset` or a list."""
    if not hasattr(rows, "__len__"):
        if re.search(r"\b(Audio|Video)\(", repr(getattr(rows, "features", None))):
            rows = rows.decode(False)  # we take the files as they are, and it would need torchcodec
        return [Part(source, partial(_read_objects, rows, source, 0, None))]
    read = _read_objects if isinstance(rows, list) else _read_dataset
    starts = range(0, len(rows), _PART_ROWS)
    return [
        Part(source, partial(read, rows, source, start, start + _PART_ROWS), rows=min(_PART_ROWS, len(rows) - start))
        for start in starts
    ]


def megatron_parts(prefix: str) -> list[Part]:
    """For streams and handlers. Indexed data maps the `.bin` instead."""
    return [
        Part(prefix, partial(_read_documents, mapped), rows=len(mapped.edges) - 1)
        for mapped in MappedShard.all_of(prefix, tokens=shards.SHARD_BYTES)
    ]


def _read_documents(mapped: MappedShard) -> Iterator[Shard]:
    ids = mapped.ids()
    rows = [{"input_ids": ids[document]} for document in range(len(ids))]
    yield Shard(PythonRows(), _pickled(rows), mapped.prefix, first_row=mapped.first_document + 1)


def _read_parquet(file: File) -> Iterator[Shard]:
    return _arrow_shards(batches_of_copy(file, _BATCH_ROWS), file.name, 1)


def _read_row_group(file: File, footer: bytes, group: int, first_row: int) -> Iterator[Shard]:
    return _arrow_shards(batches_of_group(file, footer, group, _BATCH_ROWS), file.name, first_row)


def _read_arrow(file: File) -> Iterator[Shard]:
    return _arrow_shards(_batches_of_arrow(file), file.name, 1)


def _batches_of_arrow(file: File) -> Iterator[pa.RecordBatch]:
    with file.open() as stream:
        if not b"ARROW1".startswith(stream.peek(6)[:6]):  # type: ignore[attr-defined]
            yield from pa.ipc.open_stream(stream)
            stream.read(1)  # a decompressor compares its checksum at the end
            return
        with nullcontext(stream) if file.is_seekable else seekable_copy(stream) as seekable:
            reader = pa.ipc.open_file(seekable)
            yield from map(reader.get_batch, range(reader.num_record_batches))


def _read_dataset(dataset: Any, source: str, start: int, stop: int) -> Iterator[Shard]:
    if dataset.format["type"] == "custom":  # its transform is part of what the caller passed
        yield from _read_objects(dataset.select(range(start, min(stop, len(dataset)))), source, start, None)
        return
    arrow = dataset.with_format("arrow")
    firsts = range(start, min(stop, len(dataset)), _BATCH_ROWS)
    batches = chain.from_iterable(hand_over(arrow[row : row + _BATCH_ROWS].to_batches()) for row in firsts)
    yield from _arrow_shards(batches, source, start + 1)


def _arrow_shards(batches: Iterable[pa.RecordBatch], source: str, first_row: int) -> Iterator[Shard]:
    pieces = chain.from_iterable(map(hand_over, map(_small_pieces, batches)))
    while True:
        held, is_oversized_next = _next_pieces(pieces)
        ready = [Shard(ArrowBatch(), _as_stream(held), source, first_row=first_row)] if held else []
        first_row += sum(map(len, held))
        del held
        if is_oversized_next:
            ready.append(stand_in(source, first_row=first_row))
            first_row += 1
        if not ready:
            return
        yield from hand_over(ready)


def _next_pieces(pieces: Iterator[pa.RecordBatch]) -> tuple[list[pa.RecordBatch], bool]:
    """Those of one shard, and whether an oversized row ended it."""
    held: list[pa.RecordBatch] = []
    size = 0
    for piece in pieces:
        if piece.nbytes > MAX_ROW_BYTES:
            return held, True
        held.append(piece)
        if (size := size + piece.nbytes) >= shards.SHARD_BYTES:
            break
    return held, False


def _small_pieces(batch: pa.RecordBatch) -> list[pa.RecordBatch]:
    if batch.nbytes > shards.SHARD_BYTES and len(batch) > 1:
        return _small_pieces(batch[: len(batch) // 2]) + _small_pieces(batch[len(batch) // 2 :])
    return [batch] if len(batch) else []


def _as_stream(pieces: list[pa.RecordBatch]) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, pieces[0].schema.remove_metadata()) as writer:
        writer.write_batch(pa.concat_batches(pieces))
    return sink.getvalue().to_pybytes()


def _read_objects(rows: Any, source: str, start: int, stop: int | None) -> Iterator[Shard]:
    remaining = iter(rows[start:stop] if isinstance(rows, list) else rows)
    while batch := list(islice(remaining, 4 * _BATCH_ROWS)):
        ready = [Shard(PythonRows(), _pickled(batch), source, first_row=start + 1)]
        start += len(batch)
        del batch
        yield ready.pop()


def _pickled(rows: list[Any]) -> bytes:
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer)
    pickler.fast = True  # without the memo, equal rows give equal bytes, whichever objects they share
    pickler.dump(rows)
    return buffer.getvalue()
