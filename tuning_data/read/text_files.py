"""Plain text: a document on each line, in each paragraph, or in each file."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby

from tuning_data.config import DatasetConfig
from tuning_data.errors import BadRow
from tuning_data.read.files import File
from tuning_data.read.lines import line_parts, split_lines
from tuning_data.read.shards import ENCODING_REMEDY, MAX_ROW_BYTES, Part, Record, Shard, gather_shards, unpack_rows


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
        if by_paragraph:
            documents = _paragraphs(iter(partial(stream.readline, MAX_ROW_BYTES + 1), ""))
        else:
            documents = iter([(1, stream.read(MAX_ROW_BYTES + 1))])
        yield from gather_shards(TextDocuments(), file.name, ((line, text, len(text)) for line, text in documents))


def _paragraphs(lines: Iterator[str]) -> Iterator[tuple[int, str]]:
    for is_blank, group in groupby(enumerate(lines, 1), key=lambda numbered: numbered[1].isspace()):
        if is_blank:
            continue
        first_line, text = 0, ""
        for number, line in group:
            first_line, text = first_line or number, text + line
            if len(text) > MAX_ROW_BYTES:
                break
        yield first_line, text.removesuffix("\n")
