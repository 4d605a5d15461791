"""Encoders that are faster than `tokenizers`, behind one interface. None is trusted without a check."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path

import msgspec
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from tuning_data.encode.tokenizer.pieces import FastBlock, PieceEncoder, ReferenceBlock
from tuning_data.encode.tokenizer.reference import ReferenceTokenizer
from tuning_data.errors import show
from tuning_data.store.block import TokenBlock
from tuning_data.store.ragged import Ragged, offsets_of

logger = logging.getLogger(__name__)

# Texts to ids, with no special tokens added. It may raise on text that it cannot encode.
Backend = Callable[[list[str]], Ragged]

# The reference encodes this much in the time that a fast encoder takes to load.
WORTH_LOADING_CHARS = 500_000
_SAMPLE_TEXTS = 4
_SAMPLE_CHARS = 500
_PROBES = (
    "Hello, world! It's 2024; they'RE here, we'll see 1234567 and 3.14159.",
    " one space first",
    "  two  spaces,\ttab,\n\nlines \r\n and   \n   trailing   ",
    "\n",
    "def f(x):\n    return x**2  # ok\n\n\n\tif a<=b: pass",
    "naïve café, cafe\u0301, ÅÅ ﬁ ½ ٣٤ Straße İi ǅ",
    "日本語のテキスト，中文。한국어 Привет, мир! مرحبا हिन्दी ไทย",
    "🙂👩\u200d👩\u200d👧 \u00a0\u2003\u3000\u2028\ufeff\u200b end",
    "a" * 300 + " " * 70 + "=" * 130,
)


class Refused(ValueError):
    """For a backend that knows which texts it cannot encode, which saves searching for them. Those have no ids."""

    def __init__(self, reason: str, ids: Ragged, refused: np.ndarray) -> None:
        super().__init__(reason)
        self.ids, self.refused = ids, refused


def from_fastokens(tokenizer_json: str) -> Backend:
    import fastokens

    encoder = fastokens.Tokenizer.from_json_str(tokenizer_json)

    def encode(texts: list[str]) -> Ragged:
        ids, offsets = encoder.encode_batch_flat(texts)
        return Ragged(np.frombuffer(ids, np.int32), np.frombuffer(offsets, np.int64))

    return encode


def from_gigatoken(source: ReferenceTokenizer | Path) -> Backend:
    """From a tokenizer, or the path of a SentencePiece model."""
    from gigatoken import Tokenizer

    if isinstance(source, Path):
        encode_one, first_stand_in = Tokenizer.from_sentencepiece(source).backend.encode, None
    else:
        description, first_stand_in = _with_every_byte(source)
        encode_one = Tokenizer.from_json(description).backend.encode

    def encode(texts: list[str]) -> Ragged:
        # Its batch call returns an Awkward array, whose import takes longer than encoding 50 MB.
        lists = list(map(encode_one, texts))
        ids = _end_to_end(lists)
        if first_stand_in and ids.values.max(initial=0) >= first_stand_in:
            refused = np.zeros(len(texts), bool)
            refused[np.searchsorted(ids.offsets, np.flatnonzero(ids.values >= first_stand_in), "right") - 1] = True
            others = _end_to_end([own[:0] if is_refused else own for own, is_refused in zip(lists, refused)])
            raise Refused("a text has a byte that the vocabulary lacks", others, refused)
        return ids

    return encode


def _end_to_end(lists: list[np.ndarray]) -> Ragged:
    return Ragged(np.concatenate(lists).view(np.int32), offsets_of(list(map(len, lists))))


def _with_every_byte(reference: ReferenceTokenizer) -> tuple[str | bytes, int | None]:
    """`gigatoken` wants a token for each byte. Those that are missing get ids past all others, from the one given."""
    is_byte_level = any(step["type"] == "ByteLevel" for step in reference.steps("pre_tokenizer"))
    missing = sorted(byte for byte in ByteLevel.alphabet() if reference.backend.model.token_to_id(byte) is None)
    if not (is_byte_level and missing):
        return reference.json, None
    model = msgspec.json.decode(reference.sections["model"], type=dict[str, msgspec.Raw])
    vocabulary = msgspec.json.decode(model["vocab"])
    first = max(*vocabulary.values(), *reference.added_tokens.values()) + 1
    vocabulary.update(zip(missing, count(first)))
    return msgspec.json.encode(reference.sections | {"model": model | {"vocab": vocabulary}}), first


class CheckedEncoder:
    """The first of `loaders` that agrees with the reference on awkward text, and on a sample of every call."""

    def __init__(
        self,
        loaders: Mapping[str, Callable[[], Backend]],
        reference: Backend,
        special_texts: Sequence[str],
        probes: Sequence[str] = (),
    ) -> None:
        self._loaders, self._reference = loaders, reference
        tokens = *special_texts[:8], *special_texts[-4:]
        self._probes = [*_PROBES, *probes, *(f"{token}a{token} b {token}\n{token}{token} " for token in tokens)]
        self._longest_special = max(map(len, special_texts), default=0)
        self._chars_seen = 0
        self.why_lost = ""  # once it is known that there is no fast encoder

    def load(self) -> bool:
        """Whether there is a fast encoder."""
        self._chars_seen += WORTH_LOADING_CHARS
        return self._backend is not None

    @property
    def is_worth_loading(self) -> bool:
        return self._chars_seen >= WORTH_LOADING_CHARS

    def __call__(self, texts: list[str]) -> Ragged:
        """The ids, from the reference where need be."""
        return self.completed(texts, *self.fast(texts))

    def fast(self, texts: list[str]) -> tuple[Ragged, np.ndarray]:
        """The ids, and the texts that are left to the reference."""
        self._chars_seen += sum(map(len, texts))
        if texts and self.is_worth_loading and (backend := self._backend):
            # The ends of texts, since most conversations start with the same system prompt.
            if self._agrees(backend, [text[-_SAMPLE_CHARS:] for text in texts[:: -(-len(texts) // _SAMPLE_TEXTS)]]):
                return _encode_what_it_can(backend, texts)
            self._backend, self.why_lost = None, "the fast encoder gave other ids than the tokenizer for some text"
            logger.warning("The tokenizer now encodes everything itself, since %s.", self.why_lost)
        return Ragged.of([()] * len(texts)), np.ones(len(texts), bool)

    def completed(self, texts: list[str], ids: Ragged, refused: np.ndarray) -> Ragged:
        """What `fast` gave, with the ids of the texts that it refused."""

        def fast(texts: list[str], no_spans: Ragged) -> tuple[TokenBlock, np.ndarray]:
            ids, refused = self.fast(texts)
            return TokenBlock(ids, no_spans), refused

        pieces = self.in_pieces(fast, lambda texts, no_spans: TokenBlock(self._reference(texts), no_spans))
        no_spans = Ragged(np.zeros((0, 2), np.int32), np.zeros(len(texts) + 1, np.int64))
        return pieces.completed(texts, no_spans, TokenBlock(ids, no_spans), refused).ids

    def in_pieces(self, fast: FastBlock, reference: ReferenceBlock) -> PieceEncoder:
        return PieceEncoder(self.fast, fast, reference, self._longest_special)

    @cached_property
    def _backend(self) -> Backend | None:
        faults = []
        for name, load in self._loaders.items():
            try:
                backend = load()
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException as error:  # a Rust panic is no `Exception`
                faults.append(f"{name} says {show(str(error))}")
                continue
            if not _encode_what_it_can(backend, self._probes[:1])[1].any() and self._agrees(backend, self._probes):
                return backend
            faults.append(f"{name} gives other ids")
        self.why_lost = f"no fast encoder takes this tokenizer ({'; '.join(faults) or 'it is written in Python'})"
        return None

    def _agrees(self, backend: Backend, texts: list[str]) -> bool:
        ids, refused = _encode_what_it_can(backend, texts)
        expected = self._reference(texts)
        return all(np.array_equal(ids[row], expected[row]) for row in np.flatnonzero(~refused).tolist())


def _encode_what_it_can(backend: Backend, texts: list[str]) -> tuple[Ragged, np.ndarray]:
    """The ids, and which texts the encoder refused. Those have no ids."""
    try:
        return backend(texts), np.zeros(len(texts), bool)
    except Refused as error:
        return error.ids, error.refused
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:
        if len(texts) == 1:
            return Ragged.of([[]]), np.ones(1, bool)
    step = -(-len(texts) // 16)
    ids, refused = zip(*(_encode_what_it_can(backend, texts[at : at + step]) for at in range(0, len(texts), step)))
    return Ragged.concatenate(ids), np.concatenate(refused)
