"""Changes rendered rows to the processor's own text."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tuning_data.encode.chat.encoder import Rendered
from tuning_data.encode.media.known_sizes import KnownSizes
from tuning_data.encode.media.replacements import Replacement, Replacer, apply, starts_of
from tuning_data.encode.tokenizer.reference import ReferenceTokenizer
from tuning_data.errors import BadRow, FastPathLost
from tuning_data.media import AUDIO, MEDIA, Medium
from tuning_data.media.processor import MediaProcessor
from tuning_data.read.shards import Record

_FIRST_CHECKS, _CHECK_EVERY = 4, 256  # rows
_MAX_THREADS = 8

File = tuple[Medium, str]  # with its reference


class MediaExpander:
    """Measures a row's files, and gives each placeholder the replacement for its size."""

    def __init__(self, processor: Any, reference: ReferenceTokenizer) -> None:
        self._processor = MediaProcessor(processor)
        self.placeholders, self._replacer = self._processor.placeholders, Replacer(self._processor, reference)
        filled = reference.tokenizer.convert_ids_to_tokens(self._processor.token_ids)
        self._filled_tokens = [token for token in filled if token in reference.added_tokens]
        self._sizes: dict[File, Any] = {}  # or else the `BadRow`
        # None once sizes have proved too little.
        self._known: KnownSizes | None = KnownSizes(
            self._processor, self._replacer, lambda text: reference.ids([text])[0]
        )
        self._rows = 0

    def look_ahead(self, records: Iterable[Record]) -> None:
        """Measure their files in threads. A shard of paths names thousands, and decoders free the interpreter."""
        files = list(dict.fromkeys(file for record in records for file in _files(record)))
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
            self._sizes = dict(zip(files, pool.map(self._size_or_fault, files)))

    def forget_files(self) -> None:
        self._sizes = {}

    def expand(self, row: Rendered, record: Record) -> Record:
        """Returns the references that the row shows, and for each, how many replies come before it."""
        shown = self._shown(row, record)
        if not shown:
            return {}
        replacements = self._replacements(row.text, shown)
        row.slow_paths += self._slow_paths
        before: dict[str, list[int]] = {column: [] for column in shown}
        for start, each in zip(
            apply(replacements, starts_of(replacements, row.text) or [], row), replacements, strict=True
        ):
            if any(first <= start < stop for first, stop in zip(row.spans[::2], row.spans[1::2])):
                raise BadRow(
                    f"{each.medium.singular} lies in text that would be trained. Train the assistant's replies only."
                )
            # A row is cut only after a reply or within the first, so this count tells whether it stays.
            before[each.medium.column].append(sum(stop <= start for stop in row.spans[1::2]))
        return shown | {"replies_before": before}

    @property
    def _slow_paths(self) -> tuple[str, ...]:
        name = self._processor.name
        if self._known is None:
            return (f"processed slowly, since {name} goes by more than the sizes of media, and is run on every row",)
        return (f"processed slowly, since {name} miscounts tokens, and is run for each size",) * self._known.miscounts

    def _shown(self, row: Rendered, record: Record) -> Record:
        shown = {}
        for medium, placeholder in self.placeholders.items():
            references, count = record.get(medium.column, ()), row.text.count(placeholder)
            if references and (count > len(references) if row.is_prefix else count != len(references)):
                raise BadRow(
                    f"the chat template shows {count} {medium.plural}, and the row has {len(references)}. "
                    f"Check `chat_template`, and that no message has {placeholder} typed in it."
                )
            if references and count:
                shown[medium.column] = references[:count]
        expected = [self.placeholders[medium] for medium in self.placeholders if medium.column in shown]
        for token in self._filled_tokens:
            if token in row.text and token not in expected:
                raise BadRow(f"the text holds {token}, which the model would fill with media that the row lacks.")
        return shown

    def _replacements(self, text: str, shown: Record) -> list[Replacement]:
        sizes = tuple((file[0], self._size(file)) for file in _files(shown))
        if self._known is None:
            return self._replacer.for_media(text, self._processor.load(shown))
        found = self._known.get(sizes)
        if not (found and starts_of(found, text)) and (found := self._replacer.for_blanks(text, sizes)):
            self._known.add(sizes, found)
        is_check_due = self._rows < _FIRST_CHECKS or self._rows % _CHECK_EVERY == 0
        if (is_check_due or not found) and found != self._replacer.for_media(text, self._processor.load(shown)):
            self._known = None
            raise FastPathLost
        self._rows += 1
        return found or []

    def _size(self, file: File) -> Any:
        size = self._sizes.get(file) or self._size_or_fault(file)
        if isinstance(size, BadRow):
            raise size
        if file[0] == AUDIO:
            self._replacer.refuse_if_cut(file[1], size)
        return size

    def _size_or_fault(self, file: File) -> Any:
        try:
            return file[0].measure(file[1], self._processor.processor)
        except BadRow as error:
            return error


def _files(record: Record) -> list[File]:
    return [(medium, reference) for medium in MEDIA for reference in record.get(medium.column, ())]
