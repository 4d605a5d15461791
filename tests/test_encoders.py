import copy

import numpy as np
import pytest
from tokenizers import normalizers

from tests.samples import AWKWARD, WORDS, chats, sentences
from tuning_data.encode.backends import CheckedEncoder
from tuning_data.encode.reference import Reference
from tuning_data.encode.template import Renderer
from tuning_data.encode.texts import Text, TextEncoder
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


@pytest.mark.parametrize(
    ("name", "is_fast"), [("smol", True), ("gpt2", True), ("llama2", True), ("normalizing", True), ("t5", False)]
)
def test_ids_and_spans_equal_the_reference(request, name, is_fast):
    tokenizer, rng = request.getfixturevalue(name), np.random.default_rng(0)
    texts = sentences(300, words=[*WORDS, *AWKWARD, tokenizer.eos_token])
    spans = [sorted(rng.choice(len(text) + 1, 2, replace=False).tolist()) for text in texts]
    encoder = TextEncoder(tokenizer)
    block, expected = encoder.encode(list(map(Text, texts, spans))), Reference(tokenizer).block(texts, spans_of(spans))
    assert encoder.ids.load() == is_fast
    assert lists(block.ids) == tokenizer(texts, add_special_tokens=False)["input_ids"]
    assert lists(block.spans) == lists(expected.spans)


def by_length(texts):
    return Ragged.of([[len(text)] for text in texts])


@pytest.mark.parametrize("wrong_on", ["Hello", "rare"])
def test_an_encoder_that_errs_on_a_probe_or_a_sample_is_dropped(wrong_on):
    encoder = CheckedEncoder(
        [lambda: lambda texts: Ragged.of([[len(text) + (wrong_on in text)] for text in texts])], by_length, []
    )
    assert lists(encoder(["rare", "usual"])) == [[4], [5]]
    assert not encoder.load()


def test_a_fast_renderer_that_errs_is_dropped(make, smol, monkeypatch):
    render = Renderer._fast
    monkeypatch.setattr(Renderer, "_fast", lambda *arguments: render(*arguments).replace("river", "sea"))
    rows = [row for row in chats(40) if "river" in str(row)]
    expected = [smol.apply_chat_template(row["messages"])["input_ids"] for row in rows]
    assert make(rows).train_dataset["input_ids"] == expected


def test_a_pool_of_workers_gives_the_same_rows(make):
    rows = chats(6000)
    alone, pooled = (make(rows, num_workers=count, cache_dir=f"cache{count}").train_dataset for count in (1, 2))
    assert pooled.data.table.equals(alone.data.table)
