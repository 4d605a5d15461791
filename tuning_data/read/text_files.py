"""Plain text: a document on each line, in each paragraph, or in each file."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import IO

from tuning_data.config import DatasetConfig
from tuning_data.errors import BadRow
from tuning_data.read import oversized
from tuning_data.read.files import File
from tuning_data.read.gathering import Rows, gather_shards, unpack_rows
from tuning_data.read.lines import line_parts, split_lines
from tuning_data.read.oversized import whole_row
from tuning_data.read.shards import ENCODING_REMEDY, MAX_ROW_BYTES, Part, Record, Shard


class TextLines:
    """The codec of text files that have a document on each line."""

    stored_name = "TextLines"
    split = staticmethod(split_lines)

    def parse(self, raw: bytes | str) -> Record:
        try:
            text = raw.decode() if isinstance(raw, bytes) else raw
        except UnicodeDecodeError:
            raise BadRow(f"the line is not UTF-8. {ENCODING_REMEDY}") from None
        if "\0" in text:
            raise BadRow(f"the text holds zero bytes, as UTF-16 and binary files do. {ENCODING_REMEDY}")
        return {"text": text}


class TextDocuments(TextLines):
    stored_name = "TextDocuments"
    split = staticmethod(unpack_rows)


def text_parts(file: File, config: DatasetConfig) -> list[Part]:
    document = config.document or ("file" if file.suffix in ("md", "rst") else "line")
    if document == "line":
        return line_parts(file, TextLines(), config.encoding)
    return [Part(file.name, partial(_read_documents, file, config.encoding, document == "paragraph"), file)]


def _read_documents(file: File, encoding: str, by_paragraph: bool) -> Iterator[Shard]:
    with file.open_text(encoding) as stream:
        whole_file = map(_whole_file, [stream])
        rows = _Paragraphs(stream).rows if by_paragraph else lambda: whole_file
        yield from gather_shards(TextDocuments(), file.name, rows)


def _whole_file(stream: IO[str]) -> tuple[int, str, int]:
    text = whole_row(iter(partial(stream.read, oversized.PIECE_SIZE), ""), MAX_ROW_BYTES).decode()
    return 1, text, len(text)


class _Paragraphs:
    """Finds the runs of lines between blank lines."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._line = 1
        self._is_at_end = False

    def rows(self) -> Rows:
        readline, size = self._stream.readline, oversized.PIECE_SIZE
        while not self._is_at_end:
            line, text = self._line, ""
            while 0 < len(piece := readline(size)) < size - len(text) and not piece.isspace():
                text += piece
            self._line += text.count("\n")
            if piece == "\n":  # the usual end of a short paragraph
                self._line += 1
            else:
                pieces = chain([text], self._pieces_to_blank_line(piece))
                text = whole_row(pieces, MAX_ROW_BYTES + len("\n"), line).decode()
            if text := text.removesuffix("\n"):
                yield line, text, len(text)

    def _pieces_to_blank_line(self, piece: str) -> Iterator[str]:
        starts_line = True
        while piece:
            if starts_line and piece.isspace():
                if piece[-1] != "\n":  # text may yet follow
                    piece += self._stream.readline(MAX_ROW_BYTES)
                if piece.isspace():
                    self._line += piece[-1] == "\n"
                    return
            starts_line = piece[-1] == "\n"
            self._line += starts_line
            yield piece
            piece = self._stream.readline(oversized.PIECE_SIZE)
        self._is_at_end = True
