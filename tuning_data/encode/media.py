"""Conversations with media: the processor says what text stands for each, and the trained spans move with it.

Nearly every processor goes by size alone. So it is run once for each size, on a blank, and its answer is kept. Some
rows also go through it with their real media, which shows whether that holds.
"""

import logging
import os
from collections.abc import Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from tuning_data.encode.chat.encoder import Rendered
from tuning_data.encode.tokenizer.reference import ReferenceTokenizer
from tuning_data.errors import BadRow, ConfigError, FastPathLost
from tuning_data.media import AUDIO, MEDIA, Medium
from tuning_data.media.processor import OF_TEXT, TOKEN_TYPES, Loaded, MediaProcessor
from tuning_data.media.references import name_of
from tuning_data.read.shards import Record

logger = logging.getLogger(__name__)

_FIRST_CHECKS, _CHECK_EVERY = 4, 256  # rows
_MAX_SIZES = 20_000
_MAX_THREADS = 8
_ENDING_SECONDS = 0.1  # so much of a sound's end may be lost to the processor's frames


class Replacement(NamedTuple):
    """`old` is a placeholder, with any of the template's text around it that the processor replaces too."""

    medium: Medium
    old: str
    new: str


class MediaExpander:
    """Changes rendered rows to the processor's own text."""

    def __init__(self, processor: Any, reference: ReferenceTokenizer) -> None:
        self._processor, self._reference = MediaProcessor(processor), reference
        self._name, self.placeholders = type(processor).__name__, self._processor.placeholders
        filled = processor.tokenizer.convert_ids_to_tokens(self._processor.token_ids)
        self._filled_tokens = [token for token in filled if token in reference.added_tokens]
        self._sizes: dict[tuple[Medium, str], Any] = {}  # or else the `BadRow`
        self._replacements: dict[Hashable, list[Replacement]] | None = {}  # None once sizes have proved too little
        self._rows = 0
        self._checked_media: set[Medium] = set()
        self._longest_heard = 0  # in samples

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
        replacements = self._replacements_for(row.text, shown)
        starts = _starts(row.text, replacements)
        assert starts is not None
        _replace(row, starts, replacements)
        before: dict[str, list[int]] = {column: [] for column in shown}
        for start, each in zip(_moved(starts, starts, replacements), replacements):
            if any(first <= start < stop for first, stop in zip(row.spans[::2], row.spans[1::2])):
                raise BadRow(
                    f"{each.medium.singular} lies in text that would be trained. Train the assistant's replies only."
                )
            # A row is cut only after a reply or within the first, so this count tells whether it stays.
            before[each.medium.column].append(sum(stop <= start for stop in row.spans[1::2]))
        return shown | {"replies_before": before}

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

    def _replacements_for(self, text: str, shown: Record) -> list[Replacement]:
        sizes = tuple((file[0], self._size(file)) for file in _files(shown))
        if self._replacements is None:
            return self._ask(text, self._processor.load(shown))
        known = self._replacements.get(sizes)
        if known is None or _starts(text, known) is None:
            known = self._ask_with_blanks(text, sizes)
        if known is None or self._rows < _FIRST_CHECKS or self._rows % _CHECK_EVERY == 0:
            if (real := self._ask(text, self._processor.load(shown))) != known:
                self._replacements = None
                logger.warning("%s goes by more than sizes, so it is run on every row, which is slower.", self._name)
                raise FastPathLost
            known = real
        self._rows += 1
        if len(self._replacements) >= _MAX_SIZES:
            self._replacements.clear()
        self._replacements[sizes] = known
        return known

    def _ask_with_blanks(self, text: str, sizes: tuple[tuple[Medium, Any], ...]) -> list[Replacement] | None:
        blanks: dict[Medium, list[Any]] = {}
        for medium, size in sizes:
            blanks.setdefault(medium, []).append(medium.blank(size, self._processor.processor))
        try:
            return self._ask(text, blanks, quick=True)
        except (BadRow, TypeError):
            return None  # the real media tell whose fault it is

    def _ask(self, text: str, loaded: Loaded, *, quick: bool = False) -> list[Replacement]:
        try:
            output = self._processor([text], [loaded], quick=quick, return_text_replacement_offsets=True)
        except (ValueError, RuntimeError, IndexError) as error:
            what = " and ".join(medium.plural for medium in loaded)
            raise BadRow(f"the processor refuses the row's {what}: {str(error).rstrip('.')}.") from None
        if not output.get("text_replacement_offsets"):
            kind = next(iter(loaded)).kind
            raise ConfigError(f"{self._name} does not tell where it puts {kind} tokens, so replies cannot be located.")
        by_kind = {medium.kind: medium for medium in MEDIA}
        replacements = [
            Replacement(by_kind[each["type"]], each["text"], each["replacement"])
            for each in output["text_replacement_offsets"][0]
        ]
        if any(each.medium == AUDIO and not each.new for each in replacements):
            raise BadRow("the row's audio is too short for the processor to give it a token. Remove it.")
        if not quick:
            self._check(text, replacements, output, loaded)
        return replacements

    def _check(self, text: str, replacements: list[Replacement], output: Any, loaded: Loaded) -> None:
        """Whether we can make all that the processor makes of the text."""
        ids, row = np.asarray(output["input_ids"][0]), Rendered(text, [], (), 0)
        if (starts := _starts(text, replacements)) is not None:
            _replace(row, starts, replacements)
        if starts is None or not np.array_equal(self._reference.ids([row.text])[0], ids):
            kind = next(iter(loaded)).kind
            raise ConfigError(f"{self._name} changes more than the {kind} marks, so replies cannot be located.")
        if self._checked_media >= loaded.keys():
            return
        # The collator has only ids, so it gives the processor the media without the text around them.
        bare = self._processor.tensors([loaded])
        differing = [name for name in bare.keys() - OF_TEXT if not _are_equal(bare[name], output.get(name))]
        for name in (name for name in TOKEN_TYPES if name in output and output[name].any()):
            if output[name].tolist() != self._processor.processor.create_mm_token_type_ids([ids]):
                differing.append(name)
        if differing:
            raise ConfigError(
                f"{self._name} makes `{differing[0]}` from a row's text, which is gone once it is tokenized."
            )
        self._checked_media |= loaded.keys()

    def _size(self, file: tuple[Medium, str]) -> Any:
        size = self._sizes.get(file) or self._size_or_fault(file)
        if isinstance(size, BadRow):
            raise size
        if file[0] == AUDIO:
            self._refuse_if_cut(file[1], size)
        return size

    def _size_or_fault(self, file: tuple[Medium, str]) -> Any:
        try:
            return file[0].measure(file[1], self._processor.processor)
        except BadRow as error:
            return error

    def _refuse_if_cut(self, reference: str, samples: int) -> None:
        """Processors cut long sound without a word. If this one does, a noise at the end changes nothing."""
        processor = self._processor.processor
        ending = int(_ENDING_SECONDS * (rate := AUDIO.rate(processor)))
        if samples <= max(self._longest_heard, 10 * ending):
            return
        silent, noisy = (AUDIO.blank(samples, processor) for _ in range(2))
        noisy[-ending:] = AUDIO.noise(np.random.default_rng(0), 1, processor)[:ending]
        try:
            first, second = (self._processor.tensors([{AUDIO: [clip]}]) for clip in (silent, noisy))
        except ValueError:
            return  # it refuses the row too
        if all(_are_equal(first[name], second[name]) for name in first):
            raise BadRow(
                f"the audio {name_of(reference)} lasts {samples / rate:.1f} seconds, and the processor would leave "
                "out its end. Cut it into shorter clips."
            )
        self._longest_heard = samples


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    return bool(first.equal(second) if hasattr(first, "equal") else np.array_equal(first, second))


def _files(record: Record) -> list[tuple[Medium, str]]:
    return [(medium, reference) for medium in MEDIA for reference in record.get(medium.column, ())]


def _starts(text: str, replacements: list[Replacement]) -> list[int] | None:
    """Where each is in the text. None if the text has other placeholders, or has them in another order."""
    starts, end = [], 0
    for each in replacements:
        if (start := text.find(each.old, end)) < 0:
            return None
        starts.append(start)
        end = start + len(each.old)
    return starts


def _moved(positions: Iterable[int], starts: list[int], replacements: list[Replacement]) -> list[int]:
    growths = [(start + len(each.old), len(each.new) - len(each.old)) for start, each in zip(starts, replacements)]
    return [position + sum(growth for end, growth in growths if end <= position) for position in positions]


def _replace(row: Rendered, starts: list[int], replacements: list[Replacement]) -> None:
    row.spans, row.typed = (_moved(positions, starts, replacements) for positions in (row.spans, row.typed))
    for start, each in reversed(list(zip(starts, replacements))):
        row.text = row.text[:start] + each.new + row.text[start + len(each.old) :]
