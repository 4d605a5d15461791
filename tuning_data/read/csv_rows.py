"""Finding the rows below a CSV file's header.

The `csv` module takes many bytes for each character, so it is given a long row only once that has been measured.
"""

import csv
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO

from tuning_data.errors import DataError
from tuning_data.read import oversized
from tuning_data.read.gathering import Rows
from tuning_data.read.oversized import whole_row
from tuning_data.read.shards import MAX_ROW_BYTES

LONG_ROW_CHARS = 1 << 20


@dataclass
class Header:
    line: int
    delimiter: str
    names: list[str]
    is_spaced: bool  # as in `a, b`


class CsvScanner:
    """`unread` is what has been taken from the stream already, from the line below the header."""

    def __init__(self, unread: str, stream: IO[str], header: Header, source: str, quoted: bool) -> None:
        self._unread, self._stream, self._names, self._source = unread, stream, header.names, source
        self._names_size = sum(map(len, header.names))
        self._block = io.StringIO()  # the lines that the `csv` module is reading
        self._unread_line = self._row_line = self._reader_line = header.line + 1
        self._reader = partial(
            csv.reader,
            delimiter=header.delimiter,
            skipinitialspace=header.is_spaced,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            strict=True,
        )

    def rows(self) -> Rows:
        self._row_line = self._reader_line = self._unread_line
        reader = self._reader(chain.from_iterable(self._blocks_of_lines()))
        try:
            for cells in reader:
                line, self._row_line = self._row_line, self._reader_line + reader.line_num
                if any(map(str.strip, cells)):
                    yield line, [self._names, cells], sum(map(len, cells)) + self._names_size
        except csv.Error as error:
            raise self._error(error) from None
        finally:
            unused, self._block = self._block.read(), io.StringIO()
            self._unread, self._unread_line = unused + self._unread, self._unread_line - unused.count("\n")

    def _blocks_of_lines(self) -> Iterator[Iterable[str]]:
        """In turns, many short lines and one of any length. Before that one, the row that it is in is measured."""
        begun = ""  # the lines of that row which were given already
        while text := self._unread or self._stream.read(oversized.PIECE_SIZE):
            end, count = text.rfind("\n") + 1, text.count("\n")
            block, self._unread = text[:end], text[end:]
            self._block, self._unread_line = io.StringIO(block), self._unread_line + count
            yield self._block
            open_lines = self._unread_line - self._row_line
            begun = begun + block if open_lines > count else _last_lines(block, open_lines)
            line, self._unread = self._unread + self._stream.readline(LONG_ROW_CHARS), ""
            if len(begun) + len(line) >= LONG_ROW_CHARS:
                line = self._long_row(begun + line)[len(begun) :]
                self._reader_line += line.count("\n") - 1  # the `csv` module counts it as one line
                yield [line]
            elif line:
                self._unread_line += 1
                yield [line]
            begun += line

    def _long_row(self, start: str) -> str:
        # Only what is in the cells counts, and each may have two quotes, a delimiter and a space besides.
        limit = MAX_ROW_BYTES - self._names_size + 4 * len(self._names)
        self._unread_line = self._row_line
        return whole_row(self._pieces_of_row(start), limit, self._row_line, _unescaped_length).decode()

    def _pieces_of_row(self, piece: str) -> Iterator[str]:
        opening = ""  # puts the `csv` module in the state in which the last piece left it
        try:
            while piece:
                self._unread_line += piece.count("\n")
                yield piece
                if opening != '"' or '"' in piece:
                    if self._ends_within_quotes(opening + piece):
                        opening = '"'
                    elif piece[-1] == "\n":
                        return
                    else:  # a quote has a meaning at a cell's start and after another, but none within a plain cell
                        opening = "" if self._ends_within_quotes(opening + piece + '"') else "x"
                piece = self._stream.readline(oversized.PIECE_SIZE)
            if opening == '"':
                raise csv.Error("unexpected end of data")
        except csv.Error as error:
            raise self._error(error) from None

    def _ends_within_quotes(self, text: str) -> bool:
        if '"' not in text[:-1]:  # then only its end matters
            text = text[len(text[:-1].rstrip(" ")[:-1]) :]
        reader = self._reader([text, '"'])
        next(reader)
        return reader.line_num > 1

    def _error(self, error: csv.Error) -> DataError:
        return DataError(
            f"{self._source}:{self._row_line}: cannot read the row: {error}. "
            'Close each quoted cell, and write a double quote within one as ""; or set `quoted: false`.'
        )


def _last_lines(text: str, count: int) -> str:
    return "\n".join(text.rsplit("\n", count + 1)[-count - 1 :])


def _unescaped_length(piece: str) -> int:
    return len(piece) - piece.count('""')
