"""Asking a processor what text it puts in the place of a row's placeholders."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tuning_data.encode.chat.encoder import Rendered
from tuning_data.encode.tokenizer.reference import ReferenceTokenizer
from tuning_data.errors import BadRow, ConfigError
from tuning_data.media import AUDIO, MEDIA, Medium
from tuning_data.media.processor import OF_TEXT, TOKEN_TYPES, Loaded, MediaProcessor
from tuning_data.media.references import name_of

_BY_KIND = {medium.kind: medium for medium in MEDIA}
_REFUSALS = ValueError, RuntimeError, IndexError  # as processors raise them
_ENDING_SECONDS = 0.1  # so much of a sound's end may be lost to the processor's frames

Sizes = tuple[tuple[Medium, Any], ...]  # of a row's media


class Replacement(NamedTuple):
    """`old` is a placeholder, with any of the template's text around it that the processor replaces too."""

    medium: Medium
    old: str
    new: str


class Replacer:
    """Runs the processor, and refuses one whose output we could not make again from ids and files."""

    def __init__(self, processor: MediaProcessor, reference: ReferenceTokenizer) -> None:
        self._processor, self._reference = processor, reference
        self._checked: set[Medium] = set()
        self._longest_heard = 0  # in samples

    def for_media(self, text: str, loaded: Loaded) -> list[Replacement]:
        """Raises `BadRow`."""
        try:
            output, replacements = self._run(text, loaded, quick=False)
        except BadRow as error:
            self._refuse_if_it_takes_none(loaded, str(error))
            raise
        row, ids = Rendered(text, [], (), 0), np.asarray(output["input_ids"][0])
        if starts := starts_of(replacements, text):
            apply(replacements, starts, row)
        if not (starts and np.array_equal(self._reference.ids([row.text])[0], ids)):
            raise self._refusal(f"changes more than the {next(iter(loaded)).kind} marks, so replies cannot be located")
        if not self._checked >= loaded.keys():
            self._check_features(output, loaded)
        return replacements

    def for_blanks(self, text: str, sizes: Sizes) -> list[Replacement] | None:
        """None if the processor refuses them. The real media then tell whose fault that is."""
        blanks: dict[Medium, list[Any]] = {}
        for medium, size in sizes:
            blanks.setdefault(medium, []).append(medium.blank(size, self._processor.processor))
        try:
            return self._run(text, blanks, quick=True)[1]
        except (BadRow, TypeError):
            return None

    def refuse_if_cut(self, reference: str, samples: int) -> None:
        """Processors cut long sound without a word. If this one does, a noise at the end changes nothing."""
        processor = self._processor.processor
        ending = int(_ENDING_SECONDS * (rate := AUDIO.rate(processor)))
        if samples <= max(self._longest_heard, rate):
            return
        silent, noisy = (AUDIO.blank(samples, processor) for _ in range(2))
        noisy[-ending:] = AUDIO.noise(np.random.default_rng(0), 1, processor)[:ending]
        with _as_bad_row([AUDIO]):
            first, second = (self._processor.tensors([{AUDIO: [clip]}]) for clip in (silent, noisy))
        if all(_are_equal(first[name], second[name]) for name in first):
            raise BadRow(
                f"the audio {name_of(reference)} lasts {samples / rate:.1f} seconds, and the processor would leave "
                "out its end. Cut it into shorter clips."
            )
        self._longest_heard = samples

    def _run(self, text: str, loaded: Loaded, *, quick: bool) -> tuple[Any, list[Replacement]]:
        with _as_bad_row(loaded):
            output = self._processor([text], [loaded], quick=quick, return_text_replacement_offsets=True)
        if not output.get("text_replacement_offsets"):
            kind = next(iter(loaded)).kind
            raise self._refusal(f"does not tell where it puts {kind} tokens, so replies cannot be located")
        replacements = [
            Replacement(_BY_KIND[each["type"]], each["text"], each["replacement"])
            for each in output["text_replacement_offsets"][0]
        ]
        if empty := next((each.medium for each in replacements if not each.new), None):
            raise BadRow(f"{empty.singular} is too short for the processor to give it a token. Remove it.")
        return output, replacements

    def _refuse_if_it_takes_none(self, media: Iterable[Medium], fault: str) -> None:
        """If it says the same of any other file, the fault is not the row's, and skipping would drop them all."""
        for medium in media:
            try:
                self._processor.noise(medium)
            except _REFUSALS as error:
                if (cause := str(error).rstrip(".")) in fault:
                    raise self._refusal(f"takes no {medium.plural} beside a rendered text ({cause})") from None

    def _check_features(self, output: Any, loaded: Loaded) -> None:
        """The collator has only ids, so it gives the processor the media without the text around them."""
        bare = self._processor.tensors([loaded])
        differing = [name for name in bare.keys() - OF_TEXT if not _are_equal(bare[name], output.get(name))]
        for name in TOKEN_TYPES:
            if name in output and output[name].any() and not output[name].equal(self._types_of(output, name)):
                differing.append(name)
        if differing:
            raise self._refusal(f"makes `{differing[0]}` from a row's text, which is gone once it is tokenized")
        self._checked |= loaded.keys()

    def _types_of(self, output: Any, name: str) -> Any:
        return output[name].new_tensor(self._processor.processor.create_mm_token_type_ids(output["input_ids"]))

    def _refusal(self, reason: str) -> ConfigError:
        return ConfigError(f"{self._processor.name} {reason}.")


def starts_of(replacements: list[Replacement], text: str) -> list[int] | None:
    """None if the text has other placeholders, or has them in another order."""
    starts, end = [], 0
    for each in replacements:
        if (start := text.find(each.old, end)) < 0:
            return None
        starts.append(start)
        end = start + len(each.old)
    return starts


def apply(replacements: list[Replacement], starts: list[int], row: Rendered) -> list[int]:
    """The row's spans move with its text. Returns where the replacements now start."""
    growths = [(start + len(each.old), len(each.new) - len(each.old)) for start, each in zip(starts, replacements)]

    def moved(positions: Iterable[int]) -> list[int]:
        return [position + sum(growth for end, growth in growths if end <= position) for position in positions]

    row.spans, row.typed = moved(row.spans), moved(row.typed)
    for start, each in reversed(list(zip(starts, replacements))):
        row.text = row.text[:start] + each.new + row.text[start + len(each.old) :]
    return moved(starts)


@contextmanager
def _as_bad_row(media: Iterable[Medium]) -> Iterator[None]:
    try:
        yield
    except _REFUSALS as error:
        what = " and ".join(medium.plural for medium in media)
        raise BadRow(f"the processor refuses the row's {what}: {str(error).rstrip('.')}.") from None


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    return bool(first.equal(second) if hasattr(first, "equal") else np.array_equal(first, second))
