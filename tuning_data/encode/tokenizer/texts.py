"""Texts with trained spans of characters, to a token block: by a fast encoder wherever that is exact."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import compress, product
from typing import Any, Literal

import msgspec
import numpy as np

from tuning_data.encode.tokenizer.char_offsets import CharOffsets
from tuning_data.encode.tokenizer.fast import Backend, CheckedEncoder, from_fastokens, from_gigatoken
from tuning_data.encode.tokenizer.reference import ReferenceTokenizer
from tuning_data.encode.tokenizer.sides import SideEncoder
from tuning_data.encode.tokenizer.words import WordEncoder, encodes_by_word
from tuning_data.store.block import TokenBlock, spans_of, whole_spans
from tuning_data.store.ragged import Ragged, offsets_of

_REFUSED = "their text has a character or tag that the fast encoder does not take"
_MOVED = "the tokenizer adds to or changes their text, so only it can tell where a reply's tokens lie"
_NO_WHITE_SPACE = "this tokenizer leaves out white space, so only it can tell where a reply's tokens lie"


class Text(msgspec.Struct, gc=False):
    """`spans` is `start, stop, start, stop...` in characters, or None when all of the text is trained.

    `opened` asks for what the tokenizer puts before a text, such as BOS, and `closed` for one EOS after it. In their
    place, `side` asks for all that it puts around a source, or around a target.

    Each step that cannot take its fast path with the text adds the reason to `slow_paths`, for the report.
    """

    text: str
    spans: Sequence[int] | None = None
    opened: bool = False
    closed: bool = False
    side: Literal["source", "target"] | None = None
    slow_paths: tuple[str, ...] = ()


class Tokens(msgspec.Struct, gc=False):
    """A sequence that needs no encoding. `spans` counts tokens."""

    ids: Sequence[int]
    spans: Sequence[int]
    slow_paths: tuple[str, ...] = ()


class TextEncoder:
    """Encodes many texts at once, and turns their trained spans of characters into spans of tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self.reference = reference = ReferenceTokenizer(tokenizer)
        self._by_word = bool(reference.backend) and encodes_by_word(reference)
        loaders: dict[str, Callable[[], Backend]] = {}
        if self._by_word:
            loaders = {"encoding word by word": lambda: WordEncoder(reference.backend)}
        elif reference.backend:
            loaders = {
                "gigatoken": lambda: from_gigatoken(reference),
                "fastokens": lambda: from_fastokens(reference.json),
            }
        self.ids = CheckedEncoder(loaders, reference.ids, list(reference.added_tokens), _stripping_probes(reference))

    def __reduce__(self) -> tuple[Any, ...]:
        return TextEncoder, (self.reference.tokenizer,)

    def warm_up(self) -> None:
        """Load the fast encoder now, so that forked workers share it."""
        self.ids.load()

    @cached_property
    def sides(self) -> SideEncoder:
        return SideEncoder(self.reference)

    def encode(self, sequences: Sequence[Text | Tokens]) -> TokenBlock:
        given = {at: item for at, item in enumerate(sequences) if type(item) is Tokens}
        given_block = TokenBlock(
            Ragged.of([item.ids for item in given.values()]), spans_of([item.spans for item in given.values()])
        )
        if len(given) == len(sequences):
            return given_block
        texts = [item if isinstance(item, Text) else Text("", ()) for item in sequences]
        has_sides = next(item for item in sequences if isinstance(item, Text)).side  # then all of them have
        block = self._as_sides(texts) if has_sides else self._framed(texts)
        return block.replaced(np.array(list(given), np.int64), given_block)

    def length(self, sequence: Text | Tokens) -> int:
        """In tokens, as `encode` would give them."""
        if isinstance(sequence, Tokens):
            return len(sequence.ids)
        return int(self._framed([msgspec.structs.replace(sequence, spans=None)]).ids.lengths[0])

    @cached_property
    def _char_offsets(self) -> CharOffsets:
        return CharOffsets(self.reference)

    def _block(self, items: list[Text]) -> TokenBlock:
        texts = [item.text for item in items]
        if not any(item.spans for item in items):
            return whole_or_nothing(all_ids(self.ids, items), items)
        char_spans = spans_of([(0, len(item.text)) if item.spans is None else item.spans for item in items])
        if self._by_word:
            _note_slow_path(items, _NO_WHITE_SPACE)
            return self.reference.block(texts, char_spans)
        ids, refused = _fast_ids(self.ids, items)
        block, failed = self._located(texts, char_spans, ids, refused)
        _note_slow_path((items[row] for row in np.flatnonzero(failed & ~refused)), _MOVED)
        pieces = self.ids.in_pieces(
            lambda texts, char_spans: self._located(texts, char_spans, *self.ids.fast(texts)), self.reference.block
        )
        return pieces.completed(texts, char_spans, block, failed)

    def _located(
        self, texts: list[str], char_spans: Ragged, ids: Ragged, refused: np.ndarray
    ) -> tuple[TokenBlock, np.ndarray]:
        """Also gives the texts that are left to the reference, whose spans mean nothing."""
        if refused.all():
            return TokenBlock(ids, char_spans), refused
        spans, is_certain = self._char_offsets.token_spans(texts, char_spans, ids)
        return TokenBlock(ids, spans), refused | ~is_certain

    def _as_sides(self, items: list[Text]) -> TokenBlock:
        is_target = np.array([item.side == "target" for item in items])
        order = np.argsort(is_target, kind="stable")
        parts = [
            self._side_ids(list(compress(items, is_target == wanted)), are_targets=wanted) for wanted in (False, True)
        ]
        return whole_or_nothing(Ragged.concatenate(parts).take(np.argsort(order)), items)

    def _side_ids(self, items: list[Text], *, are_targets: bool) -> Ragged:
        return self.sides.ids([item.text for item in items], lambda: all_ids(self.ids, items), are_targets=are_targets)

    def _framed(self, items: list[Text]) -> TokenBlock:
        """Add the opening ids and EOS where they are asked for and the text does not have them already."""
        block = self._block(items)
        opens = np.array([item.opened for item in items])
        closes = np.array([item.closed for item in items])
        if not (opens.any() or closes.any()):
            return block
        opening, eos = self.reference.frame[0], self.reference.tokenizer.eos_token_id
        opens &= ~block.ids.starts_with(next(iter(opening), None))
        closes &= ~block.ids.ends_with(eos)
        framed = block.ids.framed(opening, opens, [eos or 0], closes)
        owners = block.spans.owners
        spans = block.spans.values + (opens * len(opening))[owners, None].astype(np.int32)
        spans[np.array([item.spans is None for item in items])[owners], 0] = 0
        reaches_end = np.array([not item.spans or item.spans[-1] == len(item.text) for item in items])
        last = (block.spans.offsets[1:] - 1)[closes & reaches_end & (block.spans.lengths > 0)]
        spans[last, 1] = framed.lengths[owners[last]]
        return TokenBlock(framed, Ragged(spans, block.spans.offsets))


def all_ids(encoder: CheckedEncoder, items: Sequence[Text]) -> Ragged:
    return encoder.completed([item.text for item in items], *_fast_ids(encoder, items))


def _fast_ids(encoder: CheckedEncoder, items: Sequence[Text]) -> tuple[Ragged, np.ndarray]:
    """The ids, and the texts that are left to the reference. Those are told why, unless the data is simply small."""
    ids, refused = encoder.fast([item.text for item in items])
    if encoder.is_worth_loading:
        _note_slow_path((items[row] for row in np.flatnonzero(refused).tolist()), encoder.why_lost or _REFUSED)
    return ids, refused


def _stripping_probes(reference: ReferenceTokenizer) -> list[str]:
    """Fast encoders may differ where a token that strips white space meets a token of white space."""
    tokens = reference.tokenizer.added_tokens_decoder.values()
    stripping = [token.content for token in tokens if token.lstrip or token.rstrip]
    blank = [token.content for token in tokens if token.content != token.content.strip()]
    return [f"a{one}{other}b{other}{one} {other} c" for one, other in product(stripping[:4], blank[:4] or [" "])]


def _note_slow_path(items: Iterable[Text], cause: str) -> None:
    for item in items:
        item.slow_paths += (tokenized_slowly(cause),)


def tokenized_slowly(cause: str) -> str:
    return f"tokenized slowly, since {cause}"


def whole_or_nothing(ids: Ragged, items: Sequence[Text]) -> TokenBlock:
    """For texts that are each trained whole or not at all, which needs no offsets."""
    is_trained = np.array([item.spans is None for item in items], bool)
    return TokenBlock(ids, Ragged(whole_spans(ids.lengths).values[is_trained], offsets_of(is_trained)))
