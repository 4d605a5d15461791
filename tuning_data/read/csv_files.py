"""CSV and TSV as spreadsheets save them. Every cell stays a string."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO

from tuning_data.config import DatasetConfig
from tuning_data.errors import BadRow, DataError, show
from tuning_data.read.column_names import known_names
from tuning_data.read.columns import plain_name
from tuning_data.read.files import File
from tuning_data.read.gathering import Rows, gather_shards, unpack_rows
from tuning_data.read.oversized import TOO_LARGE, OversizedRow, pieces_of_line, whole_row
from tuning_data.read.shards import ENCODING_REMEDY, MAX_ROW_BYTES, Part, Record, Shard, hand_over

DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 30
# The `csv` module takes many bytes for each character, so it is given no more than this before a row is measured.
_LONG_ROW_CHARS = 1 << 20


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


@dataclass
class _Header:
    line: int
    delimiter: str
    names: list[str]
    is_spaced: bool  # as in `a, b`


def csv_parts(file: File, config: DatasetConfig) -> list[Part]:
    return [Part(file.name, partial(_read, file, config), file)]


def _read(file: File, config: DatasetConfig) -> Iterator[Shard]:
    csv.field_size_limit(max(csv.field_size_limit(), 3 * MAX_ROW_BYTES))  # ours is the limit that counts
    # Line breaks within cells become "\n" too, so that a file gives the same tokens from any system.
    with file.open_text(config.encoding) as stream:
        head, whole_lines = _read_head(stream, file)
        if any(map(str.strip, head)):
            header = _find_header(head[:whole_lines], file, config)
            del head[: header.line]
            pieces = chain(hand_over(head), iter(partial(stream.readline, _LONG_ROW_CHARS), ""))
            yield from gather_shards(CsvRows(), file.name, _Table(pieces, header, file.name, config.quoted).rows)


def _read_head(stream: IO[str], file: File) -> tuple[list[str], int]:
    """The lines among which the header lies, and how many of them are whole: the last may be cut."""
    head: list[str] = []
    size = 0
    while len(head) < _HEADER_SEARCH_LINES and size < _LONG_ROW_CHARS and (line := stream.readline(_LONG_ROW_CHARS)):
        size += len(line)
        if len(line) == _LONG_ROW_CHARS and line[-1] != "\n":
            if any(map(str.strip, head)):
                return [*head, line], len(head)
            try:
                line = whole_row(chain([line], pieces_of_line(stream)), MAX_ROW_BYTES).decode()
            except OversizedRow:
                raise DataError(f"{file.name}:{len(head) + 1}: where the header should be, {TOO_LARGE}") from None
        head.append(line)
    return head, len(head)


def _find_header(head: list[str], file: File, config: DatasetConfig) -> _Header:
    """The first line and delimiter that give columns we look for, else the first that give the most columns."""
    if "\0" in head[0]:
        raise DataError(f"{file.name} is not {config.encoding} text. {ENCODING_REMEDY}")
    declared = re.fullmatch(r'"?sep=(.)"?\n', head[0], re.IGNORECASE)
    usual = DELIMITERS if file.suffix == "csv" else "\t" + DELIMITERS
    delimiters = config.delimiter or (declared[1] if declared else usual)
    candidates = [
        _Header(number, delimiter, _names(line, delimiter), _is_spaced(line, delimiter))
        for number, line in enumerate(head, 1)
        for delimiter in delimiters
        if line.strip() and not (declared and number == 1)
    ]
    if not candidates:
        raise DataError(f"{file.name} has no header. Add a line that names the columns.")
    wanted = known_names(config)

    def known(header: _Header) -> int:
        return len({plain_name(name) for name in header.names} & wanted)

    def width(header: _Header) -> int:
        return sum(map(bool, header.names))

    best = max(candidates, key=lambda header: min(known(header), 2))
    # A cell such as "text" further down is no header, unless only a title stands above it.
    above = (header for header in candidates if header.line < best.line and header.delimiter == best.delimiter)
    is_under_title = all(width(header) < max(width(best), 2) for header in above)
    if not known(best) or not (is_under_title or (known(best) > 1 and not config.handlers)):
        widest = next((header for header in candidates if width(header) > 1), candidates[0])
        best = max((header for header in candidates if header.line == widest.line), key=width)
    names = [plain_name(name) for name in best.names if name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise DataError(f"{file.name}:{best.line}: the header names {show(repeated[0])} twice. Rename one column.")
    return best


def _names(line: str, delimiter: str) -> list[str]:
    names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    while names and not names[-1]:
        names.pop()
    return names


def _is_spaced(line: str, delimiter: str) -> bool:
    return delimiter in line and line.count(delimiter) == line.count(f"{delimiter} ")


class _Table:
    """Finds the rows below the header. `pieces` are lines, or the parts of a long one."""

    def __init__(self, pieces: Iterator[str], header: _Header, source: str, quoted: bool) -> None:
        self._pieces, self._names, self._source = pieces, header.names, source
        self._names_size = sum(map(len, header.names))
        self._line = header.line + 1
        self._reader = partial(
            csv.reader,
            delimiter=header.delimiter,
            skipinitialspace=header.is_spaced,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            strict=True,
        )

    def rows(self) -> Rows:
        line = self._line
        taken: list[str] = []
        try:
            for cells in self._reader(self._lines(taken)):
                self._line += len(taken)
                taken.clear()
                if any(map(str.strip, cells)):
                    yield line, [self._names, cells], sum(map(len, cells)) + self._names_size
                line = self._line
        except csv.Error as error:
            raise self._error(line, error) from None

    def _lines(self, taken: list[str]) -> Iterator[str]:
        """What the `csv` module reads. `taken` gets the lines of the present row, and is emptied after each row."""
        size = 0
        for piece in self._pieces:
            size = size + len(piece) if taken else len(piece)
            taken.append(piece)
            if size < _LONG_ROW_CHARS:
                yield piece
            else:
                pieces = self._pieces_of_row(chain([*taken], self._pieces))
                taken.clear()
                # Only what is in the cells counts, and each may have two quotes, a delimiter and a space besides.
                limit = MAX_ROW_BYTES - self._names_size + 4 * len(self._names)
                yield whole_row(pieces, limit, self._line, _unescaped_length).decode()[size - len(piece) :]

    def _pieces_of_row(self, pieces: Iterable[str]) -> Iterator[str]:
        line = self._line
        opening = ""  # puts the `csv` module in the state in which the last piece left it
        try:
            for piece in pieces:
                self._line += piece[-1] == "\n"
                yield piece
                if opening == '"' and '"' not in piece:
                    continue
                text = opening + piece
                if self._ends_within_quotes(text):
                    opening = '"'
                elif piece[-1] == "\n":
                    return
                else:  # a quote means something at the start of a cell and after another, but not in a plain cell
                    opening = "" if self._ends_within_quotes(text + '"') else "x"
            if opening == '"':
                raise csv.Error("unexpected end of data")
        except csv.Error as error:
            raise self._error(line, error) from None

    def _ends_within_quotes(self, text: str) -> bool:
        if '"' not in text[:-1]:  # then only its end matters
            text = text[len(text[:-1].rstrip(" ")[:-1]) :]
        reader = self._reader([text, '"'])
        next(reader)
        return reader.line_num > 1

    def _error(self, line: int, error: csv.Error) -> DataError:
        return DataError(
            f"{self._source}:{line}: cannot read the row: {error}. "
            'Close each quoted cell, and write a double quote within one as ""; or set `quoted: false`.'
        )


def _unescaped_length(piece: str) -> int:
    return len(piece) - piece.count('""')
