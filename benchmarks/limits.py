"""The memory that files at and beyond the limits take. Each function writes its input to the present folder."""

import gzip
import random
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from transformers import AutoTokenizer

from benchmarks.measure import peak_megabytes, restart_peak
from tuning_data import DataError, DataModule

_MIB = 1 << 20


def endless_csv_line(tokenizer: str, mebibytes: int = 2048) -> dict[str, float]:
    """Up to the refusal of a `.csv.gz` whose second line never ends."""
    Path("endless.csv.gz").write_bytes(gzip.compress(b"text\n") + gzip.compress(b"a" * _MIB) * mebibytes)

    def refuse(data: DataModule) -> None:
        try:
            data.prepare()
        except DataError as error:
            if "64 MiB" not in str(error):
                raise
        else:
            raise SystemExit("The endless line was not refused.")

    return _measured(refuse, tokenizer, {"path": "endless.csv.gz"})


def large_parquet_gz(tokenizer: str, mebibytes: int = 1024) -> dict[str, float]:
    """Most of the file is a column that is not trained, so that reading counts and tokenizing does not."""
    noise = random.Random(0).randbytes(4096)
    table = pa.table({"text": ["A short row."] * 256, "padding": [noise] * 256})
    with (
        gzip.open("large.parquet.gz", "wb", compresslevel=1) as file,
        pq.ParquetWriter(file, table.schema, compression="none", use_dictionary=False) as writer,
    ):
        for _ in range(mebibytes // 16):
            writer.write_table(pa.concat_tables([table] * 16))
    return _measured(DataModule.prepare, tokenizer, {"path": "large.parquet.gz"})


def skipped_huge_row(tokenizer: str, mebibytes: int = 512) -> dict[str, float]:
    """A `.jsonl.gz` has the row between two that are kept."""
    opening, closing = b'{"text": "before"}\n{"text": "', b'"}\n{"text": "after"}\n'
    content = gzip.compress(opening) + gzip.compress(b"a" * _MIB) * mebibytes + gzip.compress(closing)
    Path("huge.jsonl.gz").write_bytes(content)

    def skip(data: DataModule) -> None:
        report = data.prepare().report.datasets["huge"]
        if (report.rows_kept, len(report.bad_rows)) != (2, 1):
            raise SystemExit(f"Expected two rows and a bad one: {report}")

    return _measured(skip, tokenizer, {"path": "huge.jsonl.gz", "on_bad_row": "skip"})


def _measured(work: Callable[[DataModule], object], tokenizer: str, dataset: dict[str, str]) -> dict[str, float]:
    """`added` is the peak in MB above what the process held after it had prepared a small dataset."""
    own, keys = AutoTokenizer.from_pretrained(tokenizer), {"stage": "pt", "cache_dir": "cache", "packing": False}
    DataModule({"datasets": [[{"text": "A short row."}]], **keys}, own).prepare()
    data = DataModule({"datasets": [dataset], **keys}, own)
    before, started = restart_peak(), time.perf_counter()
    work(data)
    return {"added": peak_megabytes() - before, "seconds": time.perf_counter() - started}
