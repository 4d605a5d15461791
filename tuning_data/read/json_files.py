"""JSON Lines, JSON arrays and objects written one after another, told apart by content and not by name."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

import msgspec

from tuning_data.config import DatasetConfig
from tuning_data.errors import BadRow, DataError, show
from tuning_data.read import shards
from tuning_data.read.files import File
from tuning_data.read.lines import BOM, line_parts, split_lines
from tuning_data.read.shards import (
    ENCODING_REMEDY,
    MAX_ROW_BYTES,
    Part,
    Record,
    Shard,
    gather_shards,
    too_large,
    unpack_rows,
)

MAX_DEPTH = 64
TOO_DEEP = f"a value is nested more than {MAX_DEPTH} levels deep. Flatten it."

_decode = msgspec.json.Decoder().decode
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")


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
        yield from gather_shards(JsonValues(), file.name, _Scanner(stream, file.name).rows(), number_rows=True)


class _Scanner:
    """Finds a JSON file's rows while holding little more than one of them."""

    def __init__(self, stream: IO[str], source: str) -> None:
        self._stream = stream
        self._source = source
        self._text = ""
        self._position = 0
        self._line = 1
        self._decoder = json.JSONDecoder(parse_int=str)

    def rows(self) -> Iterator[tuple[int, str, int]]:
        while self._peek():
            if not self._take("["):
                yield self._value()
                continue
            while not self._take("]"):
                yield self._value()
                if not self._take(",") and self._peek() != "]":
                    found = show(self._peek()) if self._peek() else "the end of the file"
                    raise self._error(f"expected ',' or ']' after a row, but found {found}. Fix it there.")

    def _value(self) -> tuple[int, str, int]:
        self._peek()
        while True:
            try:
                end = self._decoder.raw_decode(self._text, self._position)[1]
            except RecursionError:
                raise self._error(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if may_be_cut and self._read_more():
                    continue
                self._advance(error.pos)
                raise self._error(f"not valid JSON: {_fault(error)}") from None
            row = self._line, self._text[self._position : end], end - self._position
            self._advance(end)
            return row

    def _peek(self) -> str:
        while True:
            self._advance(_SPACE.match(self._text, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _take(self, char: str) -> bool:
        found = self._peek() == char
        self._position += found
        return found

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        unread = self._text[self._position :]
        if len(unread) > MAX_ROW_BYTES:
            raise too_large(f"{self._source}:{self._line}")
        if more := self._stream.read(max(shards.SHARD_BYTES, len(unread))):
            self._text, self._position = unread + more, 0
        return bool(more)

    def _error(self, message: str) -> DataError:
        return DataError(f"{self._source}:{self._line}: {message}")
