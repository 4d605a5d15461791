import copy
import os
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Regex, normalizers, pre_tokenizers

from tests.samples import AWKWARD, WORDS, chat, chats, sentences
from tuning_data.encode.chat.renderer import Renderer
from tuning_data.encode.chat.template_watcher import TemplateWatcher
from tuning_data.encode.tokenizer import words
from tuning_data.encode.tokenizer.char_offsets import CharOffsets
from tuning_data.encode.tokenizer.fast import CheckedEncoder, from_gigatoken
from tuning_data.encode.tokenizer.reference import ReferenceTokenizer
from tuning_data.encode.tokenizer.texts import Text, TextEncoder
from tuning_data.store.block import spans_of
from tuning_data.store.ragged import Ragged

pytestmark = pytest.mark.usefixtures("fast_encoders")


def lists(ragged):
    return [ragged[row].tolist() for row in range(len(ragged))]


@pytest.fixture(scope="module")
def normalizing(gpt2):
    tokenizer = copy.deepcopy(gpt2)
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    return tokenizer


@pytest.fixture(scope="module")
def own_pattern(gpt2):
    """`gigatoken` knows only the usual patterns, and leaves this one to `fastokens`."""
    tokenizer, pattern = copy.deepcopy(gpt2), Regex(r" ?\p{L}+|\p{N}{1,2}|\s+|[^\s\p{L}\p{N}]+")
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(pattern, "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    return tokenizer


@pytest.mark.parametrize("name", ["smol", "gpt2", "llama2", "normalizing", "own_pattern", "t5"])
def test_ids_and_spans_equal_the_reference(request, name):
    tokenizer, rng = request.getfixturevalue(name), np.random.default_rng(0)
    texts = sentences(300, words=[*WORDS, *AWKWARD, tokenizer.eos_token])
    spans = [sorted(rng.choice(len(text) + 1, 2, replace=False).tolist()) for text in texts]
    encoder = TextEncoder(tokenizer)
    block, expected = (
        encoder.encode(list(map(Text, texts, spans))),
        ReferenceTokenizer(tokenizer).block(texts, spans_of(spans)),
    )
    assert lists(block.ids) == lists(encoder.ids(texts)) == tokenizer(texts, add_special_tokens=False)["input_ids"]
    assert lists(block.spans) == lists(expected.spans)
    assert encoder.ids.load()


def test_words_are_encoded_as_they_are_in_their_text(t5, monkeypatch):
    monkeypatch.setattr(words, "_MAX_KNOWN_CHARS", 500)
    pieces = [
        *WORDS,
        *AWKWARD,
        " ",
        " ",
        "\n",
        "\r\n",
        "\x0b",
        "\x0c",
        "\u0301",
        "\u200d",
        " \u200c\u064e",
        "´",
        "</s>",
        "<extra_id_1>",
    ]
    rng, encode = np.random.default_rng(0), words.WordEncoder(t5.backend_tokenizer)
    for _ in range(10):
        texts = ["".join(rng.choice(pieces, rng.integers(12))) for _ in range(100)]
        assert lists(encode(texts)) == t5(texts, add_special_tokens=False)["input_ids"]


def test_an_added_token_with_a_space_is_not_taken_for_two_words(t5):
    tokenizer, texts = copy.deepcopy(t5), [*sentences(20), "a blue moon"]
    tokenizer.add_tokens(["blue moon", *(f"<{number}>" for number in range(9))])
    assert lists(TextEncoder(tokenizer).ids(texts)) == tokenizer(texts, add_special_tokens=False)["input_ids"]


def test_gigatoken_takes_a_vocabulary_that_lacks_bytes(smol):
    encode = from_gigatoken(ReferenceTokenizer(smol))
    assert lists(encode(["a b<|im_end|>"])) == [smol("a b<|im_end|>")["input_ids"]]
    with pytest.raises(ValueError, match="lacks"):
        encode(["a\x04"])


def test_a_normalizer_that_moves_ascii_text_gives_no_positions(gpt2):
    tokenizer, text = copy.deepcopy(gpt2), "a  b c d~"
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Replace("  ", " "), normalizers.Replace("~", "~~")]
    )
    ids = ReferenceTokenizer(tokenizer).ids([text])
    assert not CharOffsets(ReferenceTokenizer(tokenizer)).token_spans([text], spans_of([(5, 6)]), ids)[1][0]


def by_length(texts):
    return Ragged.of([[len(text)] for text in texts])


@pytest.mark.parametrize("wrong_on", ["Hello", "rare"])
def test_an_encoder_that_errs_on_a_probe_or_a_sample_is_dropped(wrong_on):
    encoder = CheckedEncoder(
        {"mine": lambda: lambda texts: Ragged.of([[len(text) + (wrong_on in text)] for text in texts])}, by_length, []
    )
    assert lists(encoder(["rare", "usual"])) == [[4], [5]]
    assert not encoder.load()


@pytest.mark.parametrize("first_wrong", [0, 100])
def test_a_fast_renderer_that_errs_is_dropped_and_its_shard_is_done_again(make, smol, monkeypatch, first_wrong):
    """Rows 1 to 511 of a shape are not checked, so the second case is caught only after 400 wrong rows."""
    render = Renderer._fast
    monkeypatch.setattr(Renderer, "_fast", lambda *arguments: render(*arguments).replace("river", "rider"))
    monkeypatch.setattr(TemplateWatcher, "conditions", lambda *_: None)
    rows = [chat("a stone" if number < first_wrong else "a river", str(number)) for number in range(600)]
    expected = [smol.apply_chat_template(row["messages"])["input_ids"] for row in rows]
    assert make(rows).train_dataset["input_ids"] == expected


def test_a_pool_of_workers_gives_the_same_rows(make):
    def rows_and_processes(workers):
        folder = Path(f"processes{workers}")
        folder.mkdir()
        entry = {"path": chats(6000), "handlers": [lambda row: (folder / str(os.getpid())).touch() or row]}
        return make(entry, num_workers=workers).train_dataset.data.table, {int(file.name) for file in folder.iterdir()}

    (alone, one), (pooled, several) = rows_and_processes(1), rows_and_processes(2)
    assert pooled.equals(alone) and one == {os.getpid()} and several - one


@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_interrupt_is_not_taken_for_a_fast_encoders_refusal(is_loaded):
    def interrupted(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        CheckedEncoder({"mine": (lambda: interrupted) if is_loaded else interrupted}, by_length, [])(["a"])
