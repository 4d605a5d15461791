"""A file that is named `.txt` may hold JSON or a table, which must not be trained line by line, syntax and all."""

import re

from tuning_data.config import DatasetConfig, FileType
from tuning_data.read.column_names import known_names
from tuning_data.read.columns import plain_name
from tuning_data.read.csv_files import DELIMITERS
from tuning_data.read.files import File

_OPENS_A_ROW = re.compile(r'(\[\s*)?\{\s*"(?:[^"\\]|\\.)*"\s*:')
_KEY = re.compile(r'"([^"\\]*)"\s*:')
_HEAD_BYTES = 16384


def type_by_content(file: File, config: DatasetConfig) -> FileType:
    """Of a file whose name says text. Only rows with columns that we read count, as a text may well start with JSON."""
    if config.document or file.suffix not in ("txt", "text"):
        return "text"
    with file.open() as stream:
        head = stream.read(_HEAD_BYTES).decode(config.encoding, "replace").lstrip("\ufeff \t\r\n")
    wanted = known_names(config)
    if _OPENS_A_ROW.match(head):
        return "json" if wanted & set(map(plain_name, _KEY.findall(head))) else "text"
    first_line = next(iter(head.splitlines()), "")
    for delimiter in DELIMITERS:
        names = {plain_name(cell.strip('" ')) for cell in first_line.split(delimiter)} - {""}
        if len(names & wanted) >= max(2, len(names) / 2):
            return "csv"
    return "text"
