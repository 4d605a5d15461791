"""CSV and TSV as spreadsheets save them. Every cell stays a string."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO

from tuning_data.config import DatasetConfig
from tuning_data.errors import BadRow, DataError, show
from tuning_data.read.column_names import known_names
from tuning_data.read.columns import plain_name
from tuning_data.read.csv_rows import LONG_ROW_CHARS, CsvScanner, Header
from tuning_data.read.files import File
from tuning_data.read.gathering import gather_shards, unpack_rows
from tuning_data.read.oversized import TOO_LARGE, OversizedRow, pieces_of_line, whole_row
from tuning_data.read.shards import ENCODING_REMEDY, MAX_ROW_BYTES, Part, Record, Shard

DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 30


class CsvRows:
    """The codec of CSV files. Each raw row is the header's names and the row's cells."""

    stored_name = "CsvRows"
    split = staticmethod(unpack_rows)

    def parse(self, raw: list[list[str]]) -> Record:
        names, cells = raw
        if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            raise BadRow(
                f"the row has {len(cells)} cells, but the header has {len(names)}. "
                "Put double quotes around a cell that holds the delimiter or a line break."
            )
        if cells[0] == names[0] and len(names) > 1 and list(map(str.strip, cells[: len(names)])) == names:
            raise BadRow("the header is repeated here. Remove this line.")
        return {name: cell for name, cell in zip(names, cells) if name}


def csv_parts(file: File, config: DatasetConfig) -> list[Part]:
    return [Part(file.name, partial(_read, file, config), file)]


def _read(file: File, config: DatasetConfig) -> Iterator[Shard]:
    csv.field_size_limit(max(csv.field_size_limit(), 3 * MAX_ROW_BYTES))  # ours is the limit that counts
    # Line breaks within cells become "\n" too, so that a file gives the same tokens from any system.
    with file.open_text(config.encoding) as stream:
        head, cut_line = _read_head(stream, file)
        if any(map(str.strip, head)) or sum(map(len, head)) >= LONG_ROW_CHARS:
            header = _find_header(head, file, config)
            scanner = CsvScanner("".join(head[header.line :]) + cut_line, stream, header, file.name, config.quoted)
            del head, cut_line
            yield from gather_shards(CsvRows(), file.name, scanner.rows)


def _read_head(stream: IO[str], file: File) -> tuple[list[str], str]:
    """The lines among which the header lies, and the start of a long line if one ends them."""
    head: list[str] = []
    size, most_lines = 0, _HEADER_SEARCH_LINES
    while len(head) < most_lines and size < LONG_ROW_CHARS and (line := stream.readline(LONG_ROW_CHARS)):
        size += len(line)
        if len(line) == LONG_ROW_CHARS and line[-1] != "\n":
            if any(map(str.strip, head)):
                return head, line
            try:
                line = whole_row(chain([line], pieces_of_line(stream)), MAX_ROW_BYTES).decode()
            except OversizedRow:
                raise DataError(f"{file.name}:{len(head) + 1}: where the header should be, {TOO_LARGE}") from None
        head.append(line)
        if len(head) == most_lines and not any(map(str.strip, head)):
            most_lines *= 2
    return head, ""


def _find_header(head: list[str], file: File, config: DatasetConfig) -> Header:
    """The first line and delimiter that give columns we look for, else the first that give the most columns."""
    if "\0" in head[0]:
        raise DataError(f"{file.name} is not {config.encoding} text. {ENCODING_REMEDY}")
    declared = re.fullmatch(r'"?sep=(.)"?\n', head[0], re.IGNORECASE)
    usual = DELIMITERS if file.suffix == "csv" else "\t" + DELIMITERS
    delimiters = config.delimiter or (declared[1] if declared else usual)
    text = "".join(head)
    absent = [delimiter for delimiter in delimiters if delimiter not in text][1:]  # they all read as the first does
    candidates = [
        Header(number, delimiter, _names(line, delimiter), _is_spaced(line, delimiter))
        for number, line in enumerate(head, 1)
        for delimiter in delimiters
        if delimiter not in absent and line.strip() and not (declared and number == 1)
    ]
    if not candidates:
        raise DataError(f"{file.name} has no header. Add a line that names the columns.")
    wanted = known_names(config)

    def known(header: Header) -> int:
        return len(wanted.intersection(map(plain_name, header.names)))

    def width(header: Header) -> int:
        return sum(map(bool, header.names))

    best = max(candidates, key=lambda header: min(known(header), 2))
    # A cell such as "text" further down is no header, unless only a title stands above it.
    above = (header for header in candidates if header.line < best.line and header.delimiter == best.delimiter)
    is_under_title = all(width(header) < max(width(best), 2) for header in above)
    if not known(best) or not (is_under_title or (known(best) > 1 and not config.handlers)):
        widest = next((header for header in candidates if width(header) > 1), candidates[0])
        best = max((header for header in candidates if header.line == widest.line), key=width)
    names = Counter(plain_name(name) for name in best.names if name)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise DataError(f"{file.name}:{best.line}: the header names {show(repeated[0])} twice. Rename one column.")
    return best


def _names(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    names = list(map(str.strip, cells))
    while names and not names[-1]:
        names.pop()
    return names


def _is_spaced(line: str, delimiter: str) -> bool:
    return delimiter in line and line.count(delimiter) == line.count(f"{delimiter} ")
