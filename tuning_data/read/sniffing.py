"""A file that is named `.txt` may hold JSON or a table, which must not be trained line by line, syntax and all."""

import csv
import json
import logging
import re
from itertools import islice

from tuning_data.config import DatasetConfig, FileType
from tuning_data.ranks import is_main_process
from tuning_data.read.column_names import known_names
from tuning_data.read.columns import plain_name
from tuning_data.read.csv_files import DELIMITERS
from tuning_data.read.files import File

logger = logging.getLogger(__name__)

_OPENS_AN_ARRAY_OF_ROWS = re.compile(r'(\[\s*)+\{\s*"(?:[^"\\]|\\.)*"\s*:')
_OPENS_A_ROW = re.compile(r'\{\s*"(?:[^"\\]|\\.)*"\s*:')
_KEY = re.compile(r'"([^"\\]*)"\s*:')
# Other JSON and other tables have columns of these names too.
_EVERYDAY_NAMES = {"system", "label", "history", "margin", "tools", "image", "images", "video", "audio", "documents"}
_HEAD_BYTES = 65536
_ROWS_COMPARED = 3


def type_by_content(file: File, config: DatasetConfig) -> FileType:
    """Of a file whose name says text."""
    if config.document or file.suffix not in ("txt", "text"):
        return "text"
    with file.open() as stream:
        content = stream.read(_HEAD_BYTES)
    head, is_whole = content.decode(config.encoding, "replace").lstrip("\ufeff \t\r\n"), len(content) < _HEAD_BYTES
    wanted = {plain_name(config.columns.get("text") or "text")} if config.format == "text" else known_names(config)
    kind: FileType = "text"
    if _is_json(head, is_whole, wanted - _EVERYDAY_NAMES):
        kind = "json"
    elif _is_table(head, wanted):
        kind = "csv"
    if kind != "text" and is_main_process():
        logger.warning("Reading %s as %s, which it holds. For plain text, set `file_type: text`.", file.name, kind)
    return kind


def _is_json(head: str, is_whole: bool, wanted: set[str]) -> bool:
    """Any array of objects is. Objects on lines of their own may be a log, unless we know one of their keys."""
    is_array = _OPENS_AN_ARRAY_OF_ROWS.match(head)
    if not (is_array or (_OPENS_A_ROW.match(head) and wanted & set(map(plain_name, _KEY.findall(head))))):
        return False
    try:
        end = json.JSONDecoder(parse_int=str).raw_decode(head)[1]
    except (ValueError, RecursionError):  # the head ends within it, or the reader will say what is wrong
        return bool(is_array) or not is_whole
    return head[end:].partition("\n")[0].strip()[:1] in ("", "{", "[")


def _is_table(head: str, wanted: set[str]) -> bool:
    """Its header has mostly names that we know, and the next rows have as many cells."""
    lines = [line for line in head.splitlines(keepends=True) if not re.fullmatch(r"sep=.\s*", line)]
    for delimiter in DELIMITERS:
        try:
            header, *rows = islice(filter(None, csv.reader(lines, delimiter=delimiter)), 1 + _ROWS_COMPARED)
        except (ValueError, csv.Error):  # there is no line, or it is no table's
            continue
        names = set(map(plain_name, header)) - {""}
        if len(names & wanted) >= max(2, len(names) / 2) and {len(row) for row in rows} == {len(header)}:
            return True
    return False
