"""A long text that a fast encoder fails on: the reference's ids and spans, with little left to the reference."""

import copy
import random

import pytest
from tokenizers import Regex, normalizers, pre_tokenizers

from tests.samples import AWKWARD, WORDS, sentence
from tuning_data.encode.tokenizer import pieces
from tuning_data.encode.tokenizer.reference import ReferenceTokenizer
from tuning_data.encode.tokenizer.sentencepiece_model import SentencePieceEncoder
from tuning_data.encode.tokenizer.texts import Text, TextEncoder
from tuning_data.store.block import spans_of

pytestmark = pytest.mark.usefixtures("fast_encoders")

LONG_TOKEN = "<|a token that is longer than the usual lead of a piece, by quite a few words|>"
# Bytes that SmolLM2 lacks, text that a normalizer or a space mark moves, and SentencePiece's control pieces.
FAULTS = ["\x04", "\x06\x13", "\x1d", "\U00040000", "--\x16--", " \x14 ", "e\u0301", "▁", "<s>", "</s>"]
ALPHABETS = ["a", "ab", "ACGT", "0123456789", "0123456789abcdef", "=-.", " \n", "日本語の，", "aB's ", "1."]


def lists(ragged):
    return [ragged[row].tolist() for row in range(len(ragged))]


@pytest.fixture(scope="module")
def counting(smol):
    """Of Llama 3's and Qwen's kind: it normalizes, and takes digits in threes. It still lacks bytes."""
    tokenizer = copy.deepcopy(smol)
    pattern = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.add_tokens([LONG_TOKEN])
    return tokenizer


def faulty_texts(seed, count=40):
    """Prose, special tokens and long runs without spaces, with few or many faults, also at either end."""
    rng, texts = random.Random(seed), []
    for _ in range(count):
        words = rng.choice([WORDS, [*WORDS, *AWKWARD], [*WORDS, "<|im_end|>", LONG_TOKEN]])
        text = "".join(
            rng.choice([sentence(rng, 1, 80, words), "".join(rng.choices(rng.choice(ALPHABETS), k=rng.randrange(600)))])
            for _ in range(rng.randint(1, 8))
        )
        for _ in range(rng.choice([0, 1, 3, 30])):
            at = rng.choice([0, len(text), *rng.choices(range(len(text) + 1), k=4)])
            text = text[:at] + rng.choice(FAULTS) + text[at:]
        texts.append(text)
    return texts


@pytest.fixture(params=[3, 64])
def cutting_short_texts(request, monkeypatch):
    """With few pieces to a text, those are cut again."""
    monkeypatch.setattr(pieces, "WORTH_CUTTING_CHARS", 300)
    monkeypatch.setattr(pieces, "_MOST_PIECES", request.param)
    return request.param


@pytest.mark.parametrize("name", ["smol", "counting", "llama2"])
def test_ids_and_spans_equal_the_reference(request, name, cutting_short_texts):
    tokenizer, texts, rng = request.getfixturevalue(name), faulty_texts(cutting_short_texts), random.Random(0)
    spans = [sorted(rng.sample(range(len(text) + 1), 2 * rng.randint(0, len(text) // 40))) for text in texts]
    spans[::5] = [[0, len(text)] for text in texts[::5]]
    encoder, expected = TextEncoder(tokenizer), ReferenceTokenizer(tokenizer).block(texts, spans_of(spans))
    block = encoder.encode(list(map(Text, texts, spans)))
    assert lists(block.ids) == lists(encoder.ids(texts)) == lists(expected.ids)
    assert lists(block.spans) == lists(expected.spans) and block.spans.values.dtype == expected.spans.values.dtype
    assert encoder.ids.load()


def test_ids_equal_sentencepieces(sentencepiece_model, cutting_short_texts):
    encoder, texts = SentencePieceEncoder(sentencepiece_model), faulty_texts(cutting_short_texts)
    assert lists(encoder.encode(list(map(Text, texts))).ids) == encoder.pieces.encode(texts)


@pytest.mark.parametrize(("name", "fault"), [("smol", "\x04"), ("counting", "e\u0301"), ("llama2", "▁")])
def test_the_reference_gets_little_of_a_long_text(request, monkeypatch, name, fault):
    tokenizer, rng, lengths = request.getfixturevalue(name), random.Random(0), []
    prose, run = sentence(rng, 5000, 5000), "".join(rng.choices("ACGT", k=30_000))
    texts = [fault + prose + fault + prose + fault, run + fault + run + "."]
    expected, call = tokenizer(texts, add_special_tokens=False)["input_ids"], ReferenceTokenizer._call
    monkeypatch.setattr(ReferenceTokenizer, "_call", lambda *given: lengths.extend(map(len, given[1])) or call(*given))
    encoder = TextEncoder(tokenizer)
    for has_spans in (False, True):
        block = encoder.encode([Text(text, (0, len(text) - 1) if has_spans else None) for text in texts])
        assert lists(block.ids) == expected
    assert max(lengths) < 5000 and sum(lengths) < 100_000  # most of which are the samples that check the fast encoder
