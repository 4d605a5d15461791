import copy
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import T5Tokenizer

from tests.denoised import FIRST_SENTINEL, rebuilt, spans_of, unpadded
from tests.samples import sentences
from tuning_data import ConfigError
from tuning_data.collators import UL2Collator


def corrupted(t5, rows, **options):
    keyed = [{"input_ids": ids, "noise_key": key} for key, ids in enumerate(rows)]
    return list(unpadded(UL2Collator(t5, **{"mode_prefix": "none"} | options)(keyed)))


@pytest.mark.parametrize("seed", range(24))
def test_input_and_target_rebuild_the_original(t5, seed):
    rng = np.random.default_rng(seed)
    rows = [rng.integers(3, 3000, rng.choice([1, 2, 3, 17, 200, 900])).tolist() for _ in range(40)]
    options = {
        "denoisers": ["ul2", "nemo", "t5"][seed % 3],
        "whole_words": seed % 2,
        "permute_spans": seed % 4 > 1,
        "seed": seed,
    }
    assert [
        rebuilt(*pair) for pair in corrupted(t5, rows, never_mask="▁the" if seed % 8 > 3 else None, **options)
    ] == rows


@pytest.mark.parametrize(
    ("denoiser", "mean"),
    [
        ({"mean_span": 3}, 3),
        ({"rate": 0.5, "mean_span": 64}, 64),
        ({"spans": "geometric", "mean_span": 4, "min_span": 2, "max_span": 10}, 4),
        ({"spans": "uniform", "min_span": 2, "max_span": 8, "rate": 0.3}, 5),
        ({"spans": "uniform", "min_span": 2, "max_span": 8, "favor_long": True}, 5.8),
        ({"spans": "normal", "mean_span": 12, "min_span": 8, "max_span": 20, "rate": 0.4}, 12),
    ],
)
def test_rates_and_spans_match_the_config(t5, denoiser, mean):
    pairs = corrupted(t5, [[9] * 1024] * 60, denoisers=[denoiser])
    lengths = np.array([len(span) for _, target in pairs for span in spans_of(target).values()])
    assert lengths.sum() / (60 * 1024) == pytest.approx(denoiser.get("rate", 0.15), abs=0.002)
    assert lengths.mean() == pytest.approx(mean, rel=0.03) and lengths.std() > 1
    assert denoiser.get("min_span", 1) <= lengths.min() and lengths.max() <= denoiser.get("max_span", 1024)


@pytest.mark.parametrize(("pivot", "spread"), [("fixed", 0), ("uniform", 0.144), ("normal", 0.12)])
def test_a_prefix_lm_masks_the_end(t5, pivot, spread):
    pairs = corrupted(t5, [list(range(10, 410))] * 600, denoisers=[{"kind": "S", "rate": 0.25, "pivot": pivot}])
    shares = np.array([len(target) - 2 for _, target in pairs]) / 400
    assert all(source[-2] == FIRST_SENTINEL for source, _ in pairs)
    assert (shares.mean(), shares.std()) == pytest.approx((0.25, spread), abs=0.015)


def test_short_texts_are_not_always_masked_at_the_end(t5):
    starts = Counter(source.index(FIRST_SENTINEL) for source, _ in corrupted(t5, [[9] * 12] * 400, denoisers="t5"))
    assert set(starts) == set(range(11)) and max(starts.values()) < 60


def test_whole_words_an_unmaskable_token_and_permutation(t5):
    text = t5.encode(" ".join(sentences(30)), add_special_tokens=False)
    pairs = corrupted(t5, [text] * 20, denoisers="t5", whole_words=True, never_mask="▁the", permute_spans=True)
    masked = [span for _, target in pairs for span in spans_of(target).values()]
    after = [source[at + 1] for source, _ in pairs for at, index in enumerate(source[:-2]) if index >= 32000]
    assert all(token.startswith("▁") for token in t5.convert_ids_to_tokens([span[0] for span in masked] + after))
    assert not any(t5.convert_tokens_to_ids("▁the") in span for span in masked)
    assert any(target[0] != FIRST_SENTINEL for _, target in pairs)


CHINESE, THAI = "今天早上潮水很高渔船都回到了港口孩子们在岸边看海", "วันนี้น้ำขึ้นสูงเรือกลับเข้าท่า"


@pytest.fixture(scope="module")
def multilingual(gpt2, llama2):
    """With whole characters as tokens, with bytes, and with SentencePiece's fallback to bytes."""
    letters = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *sorted({*CHINESE, *THAI, *"abc/"}))]
    tokenizers = {"letters": T5Tokenizer(vocab=letters, extra_ids=0), "bytes": gpt2, "fallback": llama2}
    tokenizers = copy.deepcopy(tokenizers)
    for tokenizer in tokenizers.values():
        tokenizer.add_tokens([f"<extra_id_{number}>" for number in range(100)])
    return tokenizers


@pytest.mark.parametrize("name", ["letters", "bytes", "fallback"])
@pytest.mark.parametrize(
    "text", [CHINESE, CHINESE * 8, THAI * 5, "abc/" * 50], ids=["short", "long", "Thai", "address"]
)
def test_whole_words_keeps_the_rate_in_text_without_spaces(multilingual, name, text):
    tokenizer = multilingual[name]
    ids, sentinel = tokenizer.encode(text, add_special_tokens=False), tokenizer.convert_tokens_to_ids("<extra_id_0>")
    labels = UL2Collator(tokenizer, denoisers="t5", whole_words=True)([{"input_ids": ids}] * 200)["labels"]
    is_text = (labels >= 0) & (labels < sentinel) & (labels != tokenizer.eos_token_id)
    assert is_text.sum() / (200 * len(ids)) == pytest.approx(0.15, abs=0.02)
    if text.startswith(CHINESE):
        assert not any("\ufffd" in tokenizer.decode(line[own]) for line, own in zip(labels, is_text))


def test_a_final_eos_is_not_masked_or_doubled(t5):
    pairs = corrupted(t5, t5(sentences(60, low=1, high=4))["input_ids"])
    assert {(source.count(1), target.count(1)) for source, target in pairs} == {(1, 1)}


def test_mode_prefixes_and_weights(t5):
    modes = Counter(t5.decode(source[:8])[:5] for source, _ in corrupted(t5, [[9] * 30] * 1400, mode_prefix="text"))
    assert modes == pytest.approx({"[NLU]": 400, "[NLG]": 800, "[S2S]": 200}, abs=60)
    with pytest.raises(ConfigError, match="<extra_id_r>"):
        UL2Collator(t5, mode_prefix="token")
    extended = copy.deepcopy(t5)
    extended.add_tokens([f"<extra_id_{kind}>" for kind in "rxs"])
    assert {source[0] for source, _ in corrupted(extended, [[9] * 30] * 50, mode_prefix="token")} == {
        32100,
        32101,
        32102,
    }


def test_the_collator_alone_is_picklable_and_follows_its_epoch(t5):
    collator, rows = UL2Collator(t5, denoisers="t5"), [{"input_ids": torch.arange(10, 90)}]
    first = collator(rows)["labels"].tolist()
    assert pickle.loads(pickle.dumps(collator))(rows)["labels"].tolist() == first
    collator.set_epoch(1)
    assert collator(rows)["labels"].tolist() != first
