"""Real steps in the stock trainers."""

import pytest
import torch
from accelerate import Accelerator
from transformers import (
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainingArguments,
)
from trl import SFTConfig, SFTTrainer

from tests.samples import arguments, chat, chats, first_ids, numbered, template, tiny, tiny_llama, tiny_t5
from tuning_data import ConfigError, DataError
from tuning_data.tasks.columns import CausalRows

TRAINERS = [(Trainer, TrainingArguments), (SFTTrainer, SFTConfig)]


@pytest.fixture
def small(make, llama2):
    """With a small vocabulary, so that long rows are quick."""
    return lambda rows, **keys: make(rows, llama2, chat_template=template("mistral"), **keys)


def one_step(trainer_kind, data, model, args):
    """The mean loss of all rows, and the norm of its gradient."""
    trainer = trainer_kind(**data.trainer_kwargs(model, args))
    trainer.train()
    return trainer.state.log_history[0]["loss"], trainer.state.log_history[0]["grad_norm"]


@pytest.mark.parametrize(("trainer", "config"), TRAINERS)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_equals_unpacked_in_the_trainers(small, llama2, trainer, config, attention):
    results = []
    for packing in (False, True):
        data = small(chats(40), packing=packing, max_length=1500)
        args = arguments(config, max_steps=1, logging_steps=1, per_device_train_batch_size=64)
        results.append(one_step(trainer, data, tiny_llama(llama2, attn_implementation=attention), args))
    assert len(data.train_dataset[0]["input_ids"]) > 1024
    assert results[1] == pytest.approx(results[0], rel=1e-4)


def test_packed_logits_equal_each_document_alone_in_a_bare_call(small, llama2):
    data, model = small(chats(6), packing=True), tiny_llama(llama2).eval()
    row = data.train_dataset[0]
    alone = [model(ids[None]).logits[0] for ids in torch.tensor(row["input_ids"]).split(row["seq_lengths"])]
    torch.testing.assert_close(model(**data.collator([row])).logits[0], torch.cat(alone), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("trainer", "config"), TRAINERS)
def test_accumulation_does_not_change_the_gradient(make, llama2, trainer, config):
    rows = [{"input_ids": [5, 6]}, {"input_ids": list(range(10, 20))}]
    results = [
        one_step(
            trainer, make(rows, llama2), tiny_llama(llama2), arguments(config, max_steps=1, logging_steps=1, **sizes)
        )
        for sizes in (
            {"per_device_train_batch_size": 2},
            {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2},
        )
    ]
    assert results[1] == pytest.approx(results[0], rel=1e-4)


def test_settings_are_logged_and_each_evaluation_set_gets_a_loss(make, llama2, caplog):
    data = make(
        datasets=[{"path": numbered(4, first=n), "name": f"n{n}"} for n in (10, 20)], tokenizer=llama2, eval_size=1
    )
    trainer = SFTTrainer(**data.trainer_kwargs(tiny_llama(llama2), arguments(SFTConfig, packing=True)))
    assert {"eval_n10_loss", "eval_n20_loss"} <= trainer.evaluate().keys()
    assert "packing=False" in caplog.text and "max_length=None" in caplog.text
    assert llama2.pad_token is None


def test_sft_trainer_without_our_settings_is_caught(small, llama2):
    data = small(chats(40), packing=True, max_length=1500)
    keys = {"train_dataset": data.train_dataset, "data_collator": data.collator, "processing_class": llama2}
    with pytest.raises(DataError, match="trainer_kwargs"):
        SFTTrainer(tiny_llama(llama2), arguments(SFTConfig, max_steps=1), **keys).train()


@pytest.mark.parametrize("streaming", [False, True])
def test_sft_trainer_with_plain_arguments_cannot_cut_rows_unnoticed(make, llama2, streaming):
    kwargs = make(numbered(2, 1100), llama2, streaming=streaming).trainer_kwargs(
        tiny_llama(llama2), arguments(max_steps=1)
    )
    with pytest.raises(DataError, match="SFTConfig"):
        SFTTrainer(**kwargs).train()


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "bloom"])
@pytest.mark.parametrize(("trainer", "config"), TRAINERS)
def test_batches_of_a_token_budget_are_padded_by_length(make, llama2, model_type, packing, trainer, config):
    rows = [{"input_ids": [10 + n] * (2 + n * 7 % 30)} for n in range(200)]
    data = make(rows, llama2, max_length=32, batch_tokens=200, packing=packing)
    trainer = trainer(**data.trainer_kwargs(tiny(model_type), arguments(config, max_steps=2)))
    batches = list(trainer.get_train_dataloader())
    sizes = sorted(batch["input_ids"].numel() for batch in batches)
    assert sizes[1] >= 170 and sizes[-1] <= 200
    lines = [
        ids[mask > 0].tolist() for batch in batches for ids, mask in zip(batch["input_ids"], batch["attention_mask"])
    ]
    assert sorted(lines) == sorted(row["input_ids"] for row in rows)
    assert trainer.train().training_loss > 0


def test_grouping_by_length_reads_no_tokens(make, llama2, monkeypatch):
    data = make([{"input_ids": [9] * (2 + n % 40)} for n in range(400)], llama2)
    trainer = Trainer(**data.trainer_kwargs(tiny_llama(llama2), arguments(train_sampling_strategy="group_by_length")))
    with monkeypatch.context() as patch:
        patch.delattr(CausalRows, "take")
        loader = trainer.get_train_dataloader()
        assert len(list(loader.batch_sampler)) == 50
    assert torch.cat([batch["attention_mask"].ravel() for batch in loader]).float().mean() > 0.8


def test_a_plain_accelerate_loop(make, llama2):
    data, accelerator, model = (
        make(numbered(24), llama2, eval_size=4, packing=True, max_length=8),
        Accelerator(cpu=True),
        tiny_llama(llama2),
    )
    model, loader, evaluation = accelerator.prepare(model, data.train_dataloader(2), data.eval_dataloader(2))
    first, second = ([batch["input_ids"].tolist() for batch in loader] for _ in range(2))
    assert first != second and sorted(sum(first, [])) == sorted(sum(second, []))  # noqa: RUF017
    loader.set_epoch(0)
    assert [batch["input_ids"].tolist() for batch in loader] == first
    assert all(model(**batch).loss.isfinite() for batch in evaluation)


@pytest.mark.parametrize("workers", [1, 2])
def test_order_does_not_depend_on_workers(make, workers):
    data = make(numbered(30))
    expected = [first_ids([{"input_ids": ids} for ids in batch["input_ids"]]) for batch in data.train_dataloader(4)]
    assert [batch["input_ids"][:, 0].tolist() for batch in data.train_dataloader(4, num_workers=workers)] == expected
    assert sorted(served := [index for batch in expected for index in batch]) == list(range(100, 130)) != served


def test_an_encoder_decoder_gets_the_prompt_and_the_reply_apart(make, t5):
    data = make([chat("one", "two", "three", "four"), {"prompt": "five", "completion": "six"}], t5)
    pairs = [(t5.decode(row["input_ids"]), t5.decode(row["labels"])) for row in data.train_dataset]
    assert pairs == [("one</s>", "two</s>"), ("one two three</s>", "four</s>"), ("five</s>", "six</s>")]


def test_an_encoder_decoders_loss_keeps_its_scale_under_accumulation(make, t5):
    rows = [{"prompt": word, "completion": "yes"} for word in ("one", "two", "three", "four")]
    results = [
        one_step(
            Seq2SeqTrainer,
            make(rows, t5),
            tiny_t5(t5),
            arguments(
                Seq2SeqTrainingArguments,
                max_steps=1,
                logging_steps=1,
                per_device_train_batch_size=size,
                gradient_accumulation_steps=4 // size,
            ),
        )
        for size in (4, 1)
    ]
    assert results[1] == pytest.approx(results[0], rel=1e-4)


def test_the_model_settles_the_layout(make, gpt2):
    data = make([{"prompt": "one", "completion": " two"}], gpt2)
    kwargs = data.trainer_kwargs(tiny_t5(gpt2), arguments(Seq2SeqTrainingArguments))
    assert gpt2.decode(kwargs["train_dataset"][0]["labels"]) == " two<|endoftext|>"
    with pytest.raises(ConfigError, match="encoder_decoder: true"):
        make(numbered(2), gpt2, encoder_decoder=False).trainer_kwargs(tiny_t5(gpt2), arguments())
