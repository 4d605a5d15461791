"""A Parquet file's rows, read page by page, so that no large row group is held or downloaded whole."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tuning_data.read.files import File, seekable_copy
from tuning_data.read.raw_reader import SeekableReader
from tuning_data.read.shards import hand_over

# Each column has a buffer. Filling it from a remote file takes a request.
_LOCAL_BUFFER_BYTES, _REMOTE_BUFFER_BYTES = 32 << 10, 1 << 20
_ONE_REQUEST_BYTES = 4 << 20


def read_footer(file: File) -> tuple[bytes, list[int]]:
    """The footer, which stays as bytes since it is several times larger when parsed, and each group's count of rows."""
    with file.open() as stream:
        metadata = pq.read_metadata(stream)
    metadata.write_metadata_file(footer := pa.BufferOutputStream())
    return footer.getvalue().to_pybytes(), [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]


def batches_of_group(file: File, footer: bytes, group: int, rows: int) -> Iterator[pa.RecordBatch]:
    metadata = _parsed(footer)
    buffer_size = _LOCAL_BUFFER_BYTES if file.is_local else _REMOTE_BUFFER_BYTES
    wanted = _bytes_of(metadata.row_group(group))
    with file.open(wanted) if file.is_local or len(wanted) <= _ONE_REQUEST_BYTES else _ExactReader(file) as stream:
        reader = pq.ParquetFile(stream, metadata=metadata, buffer_size=buffer_size, pre_buffer=False)
        batches = reader.iter_batches(rows, row_groups=[group], use_threads=False)
        yield from islice(batches, max(metadata.row_group(group).num_rows - 1, 0) // rows)
        last = list(batches)
    del stream, reader, batches  # many a group is one shard, and nothing need wait with that
    yield from hand_over(last)


def batches_of_copy(file: File, rows: int) -> Iterator[pa.RecordBatch]:
    """Of a file that can only be read from its start."""
    with file.open() as stream, seekable_copy(stream) as copy:
        reader = pq.ParquetFile(copy, buffer_size=_LOCAL_BUFFER_BYTES, pre_buffer=False)
        file.rows = reader.metadata.num_rows
        yield from reader.iter_batches(rows, use_threads=False)


@lru_cache(maxsize=8)
def _parsed(footer: bytes) -> pq.FileMetaData:
    return pq.read_metadata(pa.BufferReader(footer))


def _bytes_of(group: pq.RowGroupMetaData) -> range:
    columns = [group.column(number) for number in range(group.num_columns)]
    starts = [column.dictionary_page_offset or column.data_page_offset for column in columns]
    stops = [start + column.total_compressed_size for start, column in zip(starts, columns)]
    return range(min(starts, default=0), max(stops, default=0))


class _ExactReader(SeekableReader):
    """Asks for just the bytes of each read. Columns are read in turns, so whatever was read ahead would be lost."""

    def __init__(self, file: File) -> None:
        super().__init__(file.size(), 0)
        self._file = file

    def read_here(self, buffer: Any) -> int:
        with self._file.open(range(self.position, self.position + len(buffer))) as stream:
            data = stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
