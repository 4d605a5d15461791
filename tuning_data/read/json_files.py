"""JSON Lines, JSON arrays and objects written one after another, told apart by content and not by name."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

import msgspec

from tuning_data.config import DatasetConfig
from tuning_data.errors import BadRow, DataError, show
from tuning_data.read import oversized, shards
from tuning_data.read.files import File
from tuning_data.read.gathering import Rows, gather_shards, unpack_rows
from tuning_data.read.lines import BOM, line_parts, split_lines
from tuning_data.read.oversized import read_text, whole_row
from tuning_data.read.shards import ENCODING_REMEDY, MAX_ROW_BYTES, Part, Record, Shard

MAX_DEPTH = 64
TOO_DEEP = f"a value is nested more than {MAX_DEPTH} levels deep. Flatten it."

_decode = msgspec.json.Decoder().decode
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_BRACKET_OR_STRING = re.compile(r'"[^"]*"?|[][{}]')
_DEPTH_STEPS = {"[": 1, "{": 1, "]": -1, "}": -1}
_find_end = json.JSONDecoder(parse_int=str).raw_decode


def parse_json(text: bytes | str, what: str = "the row") -> Any:
    try:
        return _decode(text)
    except (ValueError, RecursionError):
        pass
    # The standard parser also reads the NaN that Python writes, and explains faults better.
    try:
        return json.loads(text.removeprefix(BOM).decode() if isinstance(text, bytes) else text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except UnicodeDecodeError:
        raise BadRow(f"{what} is not UTF-8. {ENCODING_REMEDY}") from None
    except json.JSONDecodeError as error:
        raise BadRow(f"{what} is not valid JSON: {_fault(error)}") from None
    except ValueError as error:
        raise BadRow(f"{what} is not usable JSON: {error}") from None


def check_depth(value: Any, levels: int = MAX_DEPTH) -> None:
    if not levels:
        raise BadRow(TOO_DEEP)
    for item in value if isinstance(value, list) else value.values():
        if type(item) is dict or type(item) is list:
            check_depth(item, levels - 1)


def _fault(error: json.JSONDecodeError) -> str:
    near = error.doc[max(0, error.pos - 20) : error.pos + 20]
    remedy = ENCODING_REMEDY if "\0" in near else "Fix it there."
    return f"{error.msg.removesuffix(' at').lower()} near {show(near)}. {remedy}"


class JsonLines:
    stored_name = "JsonLines"
    split = staticmethod(split_lines)

    def parse(self, raw: bytes | str) -> Record:
        row = parse_json(raw)
        if type(row) is not dict:
            raise BadRow(f"a row must be a JSON object with named columns, not {show(row)}.")
        return row


class JsonValues(JsonLines):
    stored_name = "JsonValues"
    split = staticmethod(unpack_rows)


def json_parts(file: File, config: DatasetConfig) -> list[Part]:
    with file.open() as stream:
        head = stream.read(4096).decode(config.encoding, "replace").lstrip("\ufeff \t\r\n")
    if "\0" in head[:8]:
        raise DataError(f"{file.name} is not {config.encoding} text. {ENCODING_REMEDY}")
    first_line = head.splitlines()[0].strip() if head else ""
    is_indented = first_line.endswith(("{", "[", ",")) and (first_line == "{" or file.suffix == "json")
    if head.startswith("[") or is_indented:
        return [Part(file.name, partial(_read_values, file, config.encoding), file)]
    return line_parts(file, JsonLines(), config.encoding)


def _read_values(file: File, encoding: str) -> Iterator[Shard]:
    with file.open_text(encoding) as stream:
        yield from gather_shards(JsonValues(), file.name, _Scanner(stream, file.name).rows, number_rows=True)


class _Scanner:
    """Finds a JSON file's rows while holding little more than one of them."""

    def __init__(self, stream: IO[str], source: str) -> None:
        self._stream = stream
        self._source = source
        self._text = ""
        self._position = 0
        self._line = 1
        self._is_at_end = self._is_in_array = self._needs_comma = False

    def rows(self) -> Rows:
        self._read_ahead(shards.SHARD_BYTES)  # no more than the shard will take
        try:
            while self._find_row():
                yield self._value()
        finally:
            self._text, self._position = self._text[self._position :], 0

    def _find_row(self) -> bool:
        char = self._peek()
        if self._needs_comma and char != "]":
            if char != ",":
                found = show(char) if char else "the end of the file"
                raise self._error(f"expected ',' or ']' after a row, but found {found}. Fix it there.")
            self._position += 1
            char = self._peek()
        while char == ("]" if self._is_in_array else "["):
            self._is_in_array = not self._is_in_array
            self._position += 1
            char = self._peek()
        self._needs_comma = self._is_in_array
        return self._is_in_array or bool(char)

    def _value(self, *, is_whole: bool = False) -> tuple[int, str, int]:
        line, start = self._line, self._position
        try:
            end = _find_end(self._text, start)[1]
        except RecursionError:
            raise self._error(TOO_DEEP) from None
        except json.JSONDecodeError as error:
            may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
            if is_whole or self._is_at_end or not may_be_cut:
                self._take(error.pos)
                raise self._error(f"not valid JSON: {_fault(error)}") from None
        else:
            return line, self._take(end), end - start
        row = whole_row(self._pieces_of_value(), MAX_ROW_BYTES, line).decode()
        self._text, self._position, self._line = row + self._text[self._position :], 0, line
        return self._value(is_whole=True)

    def _pieces_of_value(self) -> Iterator[str]:
        """Of a long string, array or object. Its end is found by its quotes and brackets alone."""
        line, depth = self._line, 0
        opening = ""  # the quote and the backslash that are still open from the last piece
        while self._position < len(self._text) or self._read_ahead(oversized.PIECE_SIZE):
            start, stop = self._position - len(opening), min(self._position + oversized.PIECE_SIZE, len(self._text))
            masked = (opening + self._text[self._position : stop]).replace("\\\\", "__").replace('\\"', "__")
            opening = ""
            for match in _BRACKET_OR_STRING.finditer(masked):
                token = match[0]
                depth += _DEPTH_STEPS.get(token, 0)
                if token.count('"') == 1:
                    opening = '"\\' if token[-1] == "\\" else '"'
                elif not depth:
                    yield self._take(start + match.end())
                    return
            yield self._take(stop)
        raise DataError(f"{self._source}:{line}: the row runs to the end of the file. Close its quotes and brackets.")

    def _peek(self) -> str:
        """The next character that is no space. A row of usual length that starts there is then at hand."""
        while True:
            end = _SPACE.match(self._text, self._position).end()  # type: ignore[union-attr]
            self._line += self._text.count("\n", self._position, end)
            self._position = end
            if len(self._text) - end >= oversized.PIECE_SIZE // 2 or not self._read_ahead(oversized.PIECE_SIZE):
                return self._text[self._position : self._position + 1]

    def _take(self, end: int) -> str:
        taken, self._position = self._text[self._position : end], end
        self._line += taken.count("\n")
        return taken

    def _read_ahead(self, size: int) -> bool:
        """Have `size` unread characters at hand. Tells whether any came."""
        missing = size - (len(self._text) - self._position)
        if self._is_at_end or missing <= 0:
            return False
        more = read_text(self._stream, missing)
        self._text, self._position, self._is_at_end = self._text[self._position :] + more, 0, len(more) < missing
        return bool(more)

    def _error(self, message: str) -> DataError:
        return DataError(f"{self._source}:{self._line}: {message}")
