import copy
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer

from tests.denoised import EOS, rebuilt, spans_of, unpadded
from tests.samples import ROOT, arguments, sentences, tiny_llama, tiny_t5
from tuning_data import ConfigError, DataError
from tuning_data.collators import UL2Collator

MANUAL = str(ROOT / "recipes" / "data" / "manual.jsonl")


def test_t5s_lengths(make, t5):
    data = make([{"input_ids": [9] * 3000}], t5, stage="ul2", max_length=512, ul2={"denoisers": "t5"})
    batch = data.collator([data.train_dataset[0]])
    assert (len(data.train_dataset[0]["input_ids"]), batch["input_ids"].shape[1], batch["labels"].shape[1]) == (
        568,
        512,
        114,
    )


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"max_length": 128, "ul2": {"denoisers": "nemo", "max_target_length": 80, "short_share": 0.3}},
        {"max_length": 128, "ul2": {"whole_words": True, "never_mask": "</s>"}},
        {"max_length": 512, "ul2": {"never_mask": "▁the"}},
        {"max_length": 16, "ul2": {"whole_words": True}},
        {"max_length": 64, "packing": False},
        {"max_length": 64, "streaming": True, "buffer_size": 16},
    ],
)
def test_all_text_is_served_within_the_limits(make, t5, keys):
    texts = sentences(120, low=1, high=300)
    data = make(
        [{"text": text} for text in texts],
        t5,
        stage="ul2",
        **keys | {"ul2": keys.get("ul2", {}) | {"mode_prefix": "none"}},
    )
    pairs = [pair for batch in data.train_dataloader(16) for pair in unpadded(batch)]
    assert Counter(index for pair in pairs for index in rebuilt(*pair)) == Counter(
        index for ids in t5(texts, add_special_tokens=keys.get("packing", True))["input_ids"] for index in ids
    )
    limit = keys.get("max_length", 2048)
    assert max(len(source) for source, _ in pairs) in range(limit - 3, limit + 1)
    assert max(len(target) for _, target in pairs) <= keys.get("ul2", {}).get("max_target_length", limit)
    assert all(EOS not in rebuilt(*pair)[:-1] for pair in pairs) == (keys.get("packing") is False)


@pytest.mark.parametrize("keys", [{}, {"encoder_decoder": False}, {"streaming": True}], ids=str)
def test_a_row_within_one_document_has_one_eos_and_masks_some_text(make, t5, keys):
    """Among these lengths is one that leaves only the EOS for a document's last row."""
    rows = [{"text": "the " * words} for words in range(1, 60)] + [{"text": "\u200b"}]
    data = make(rows, t5, stage="ul2", packing=False, max_length=24, ul2={"denoisers": "t5"}, **keys)
    served = 0
    for source, target in (pair for batch in data.train_dataloader(7) for pair in unpadded(batch)):
        source = source[: -len(target)] if "encoder_decoder" in keys else source
        assert source.count(EOS) == target.count(EOS) == 1
        served += len(rebuilt(source, target))
    assert served == sum(range(1, 60))


def test_what_cannot_fit_is_settled_or_refused_with_the_config(make, t5, gpt2, caplog):
    make("not-there.jsonl", t5, stage="ul2", max_length=512)
    assert "denoiser 3" in caplog.text and "100 sentinels" in caplog.text
    with pytest.raises(ConfigError, match="no room"):
        make("not-there.jsonl", t5, stage="ul2", ul2={"max_target_length": 2})
    with pytest.raises(ConfigError, match="sentinels"):
        make("not-there.jsonl", gpt2, stage="ul2")
    with pytest.raises(DataError, match="taken for a sentinel"):
        make([{"text": "a <extra_id_3> b"}], t5, stage="ul2").prepare()
    with pytest.raises(DataError, match="too long"):
        UL2Collator(t5, max_length=16)([{"input_ids": [9] * 500}])


def inputs_seen(make, t5, resume=None, streaming=False, **options):
    data, model = make(MANUAL, t5, stage="ul2", max_length=64, eval_size=4, streaming=streaming), tiny_t5(t5)
    seen = {True: [], False: []}
    model.register_forward_pre_hook(
        lambda module, _, inputs: seen[module.training].extend(unpadded(inputs)), with_kwargs=True
    )
    keys = {
        "max_steps": 8,
        "per_device_train_batch_size": 3,
        "save_strategy": "steps",
        "save_steps": 5,
        "eval_strategy": "steps",
        "eval_steps": 4,
    }
    Seq2SeqTrainer(**data.trainer_kwargs(model, arguments(Seq2SeqTrainingArguments, **keys, **options))).train(resume)
    return seen[True], seen[False]


@pytest.mark.parametrize("streaming", [False, True])
def test_noise_is_fresh_in_training_fixed_in_evaluation_and_the_same_on_resuming(make, t5, streaming):
    training, evaluation = inputs_seen(make, t5, streaming=streaming)
    spans = [str(pair) for pair in training if len(spans_of(pair[1])) > 1]
    assert len(set(spans)) == len(spans) > 8
    assert evaluation[: len(evaluation) // 2] == evaluation[len(evaluation) // 2 :]
    resumed, _ = inputs_seen(make, t5, "out/checkpoint-5", streaming)
    assert resumed and resumed == training[-len(resumed) :]
    if not streaming:
        assert inputs_seen(make, t5, dataloader_num_workers=2, dataloader_persistent_workers=True)[0] == training


def test_a_decoder_only_model_trains_on_the_target_alone(make, llama2):
    tokenizer = copy.deepcopy(llama2)
    tokenizer.add_tokens([f"<extra_id_{n}>" for n in range(20)])
    data = make(MANUAL, tokenizer, stage="ul2", max_length=96)
    for batch in data.train_dataloader(1):
        (ids, target), first = next(unpadded(batch)), tokenizer.convert_tokens_to_ids("<extra_id_0>")
        assert len(ids) <= 96 and ids[-len(target) :] == target and target[0] == first and ids.count(first) == 2
    assert Trainer(**data.trainer_kwargs(tiny_llama(tokenizer), arguments(max_steps=2))).train().training_loss > 0


@torch.no_grad()
def test_pretrained_t5_recognises_our_batches(make, t5):
    model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small").eval()
    batch = next(iter(make(MANUAL, t5, stage="ul2", max_length=128, ul2={"denoisers": "t5"}).train_dataloader(6)))
    assert model(**batch).loss < model(**batch | {"labels": batch["labels"].roll(1, 0)}).loss - 1.5


@pytest.mark.parametrize(
    ("denoiser", "message"),
    [
        ({"spans": "uniform"}, "Uniform spans need a `max_span`"),
        ({"spans": "uniform", "min_span": 5, "max_span": 4}, "Uniform spans need a `max_span`"),
        ({"spans": "normal", "min_span": 5}, "`mean_span` must lie between"),
        ({"max_span": 10}, "do not apply to `spans: partition`"),
        ({"pivot": "uniform"}, "`kind: s`"),
    ],
)
def test_a_denoiser_that_contradicts_itself_is_refused(make, t5, denoiser, message):
    with pytest.raises(ConfigError, match=f"denoisers.0: .*{message}"):
        make("not-there.jsonl", t5, stage="ul2", ul2={"denoisers": [denoiser]})


def test_a_datasets_own_length_and_an_empty_row_are_refused(make, t5):
    with pytest.raises(ConfigError, match="takes one `max_length`"):
        make({"path": "not-there.jsonl", "max_length": 64}, t5, stage="ul2")
    with pytest.raises(DataError, match="nothing to denoise"):
        UL2Collator(t5)([{"input_ids": [9, 9]}, {"input_ids": []}])


def test_short_rows_still_cover_all_the_text(make, t5):
    ids = list(range(10, 3010))
    data = make([{"input_ids": ids}], t5, stage="ul2", max_length=64, ul2={"denoisers": "t5", "short_share": 1})
    rows = list(data.train_dataset["input_ids"])
    assert [index for row in rows for index in row] == ids
    assert np.mean(list(map(len, rows))) == pytest.approx(36, abs=6)
