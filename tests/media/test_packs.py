"""Packs with media give the loss and the gradients of their rows alone, or they are refused."""

import copy
import pickle
import random
from itertools import chain
from pathlib import Path

import pytest
import torch
from transformers import Lfm2Config, Trainer
from trl import SFTConfig, SFTTrainer

from tests.media.families import HAS_TORCHVISION, family
from tests.media.rows import assert_same_tensors, gradient_of, mixed_chats, own_output, summed_loss
from tests.processes import command
from tests.samples import arguments, chats, write_jsonl
from tuning_data import ConfigError, DataError
from tuning_data.adapters import media_check
from tuning_data.adapters.miniature import stand_in_for
from tuning_data.adapters.models import set_attention

KINDS = {
    **dict.fromkeys(("llava", "idefics3", "llava_next", "gemma3", *["mistral3"] * HAS_TORCHVISION), ("image",)),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl"), ("image", "video")),
    "qwen2_audio": ("audio",),
}


def batches_of(kwargs, size):
    rows, collator = list(kwargs["train_dataset"]), pickle.loads(pickle.dumps(kwargs["data_collator"]))
    return [collator(rows[first : first + size]) for first in range(0, len(rows), size)]


def assert_as_alone(model, batches, plain):
    expected_loss, expected = summed_loss(model, map(plain.collator, zip(plain.train_dataset))), gradient_of(model)
    loss, gradient = summed_loss(model, batches), gradient_of(model)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("name", KINDS)
def test_each_family_gets_its_processors_batch_and_exact_packs(of, name):
    rows, model = mixed_chats(9, KINDS[name]), family(name).model()
    plain = of(name, rows)
    for row, served in zip(rows, plain.train_dataset):
        if len(row) > 1:
            assert_same_tensors(plain.collator([served]), own_output(family(name).processor, row))
    assert_as_alone(model, [plain.collator(list(plain.train_dataset))], plain)

    packed = of(name, rows, packing=True, max_length=700).trainer_kwargs(model, arguments())
    batches = batches_of(packed, 2)
    assert len(packed["train_dataset"]) <= 4 and not any("attention_mask" in batch for batch in batches)
    assert_as_alone(model, batches, plain)


@pytest.mark.parametrize("keys", [{}, {"packing": True}, {"packing": True, "tokenized_path": "saved"}])
@pytest.mark.parametrize("attention", ["sdpa", "flash"])
def test_batch_tokens(of, keys, attention):
    rows, model = mixed_chats(9, ("image", "video")), family("qwen3_vl").model()
    if attention == "flash":
        set_attention(model.config, "flash_attention_2")
    kwargs = of("qwen3_vl", rows, batch_tokens=600, max_length=600, **keys).trainer_kwargs(model, arguments())
    batches = batches_of(kwargs, 1)
    assert len(batches) < 6 and all(batch["input_ids"].numel() <= 600 for batch in batches)
    assert all(("attention_mask" in batch) == (attention == "sdpa") for batch in batches)
    set_attention(model.config, "sdpa")
    assert_as_alone(model, batches, of("qwen3_vl", rows))


@pytest.mark.parametrize("name", ["llava", "qwen2_vl"])
def test_under_flash_attention_no_tower_is_given_the_boundaries_of_the_text(of, name):
    rows, model = mixed_chats(6), family(name).model()
    set_attention(model.config, "flash_attention_2")
    kwargs = of(name, rows, packing=True, max_length=400).trainer_kwargs(model, arguments())
    set_attention(model.config, stand_in_for("flash_attention_2"))
    assert_as_alone(model, batches_of(kwargs, 2), of(name, rows))


@pytest.mark.gpu
@pytest.mark.parametrize("attention", ["sdpa", "flash_attention_2"])
def test_packs_in_half_precision_on_a_gpu(of, attention):
    if attention != "sdpa":
        pytest.importorskip("flash_attn")
    rows, model = mixed_chats(9, ("image", "video")), family("qwen3_vl").model().to("cuda", torch.bfloat16)
    model.set_attn_implementation(attention)
    losses = []
    for packing in (False, True):
        args = arguments(use_cpu=False, bf16=True, per_device_train_batch_size=9, max_steps=1, learning_rate=0)
        trainer = Trainer(**of("qwen3_vl", rows, packing=packing, max_length=700).trainer_kwargs(model, args))
        losses.append(trainer.train().training_loss)
    assert losses[1] == pytest.approx(losses[0], rel=0.01)


@pytest.mark.parametrize(("name", "is_packed"), [("llava", True), ("qwen2_vl", False)])
def test_without_a_model_packs_stay_exact(of, caplog, name, is_packed):
    rows = mixed_chats(6)
    data = of(name, rows, packing=True, max_length=1200, batch_tokens=1200)
    batches = list(data.train_dataloader(1))
    assert ("position_ids" in batches[0]) == is_packed == ("only the model knows their positions" not in caplog.text)
    assert_as_alone(family(name).model(), batches, of(name, rows))


def test_text_gets_all_axes_only_where_the_model_needs_them(of):
    for name, dimensions in ("qwen2_vl", 3), ("qwen3_vl", 2):
        model = family(name).model()
        batches = batches_of(of(name, chats(3), packing=True).trainer_kwargs(model, arguments()), 1)
        assert batches[0]["position_ids"].ndim == dimensions
        assert_as_alone(model, batches, of(name, chats(3)))


def test_media_that_pack_only_by_themselves_are_refused(of):
    """Omni's positions need the lengths of sounds and videos, under names that the batch does not have."""
    model, rows = family("qwen2_5_omni").model().thinker, mixed_chats(3)
    assert_as_alone(
        model,
        batches_of(of("qwen2_5_omni", rows, packing=True).trainer_kwargs(model, arguments()), 1),
        of("qwen2_5_omni", rows),
    )
    with pytest.raises(ConfigError, match="audio clips cannot be packed"):
        of("qwen2_5_omni", mixed_chats(3, ("image", "audio")), packing=True).trainer_kwargs(model, arguments())


def test_a_model_that_is_only_named_gets_no_untried_packs(of, caplog):
    data = of("llava", mixed_chats(6), packing=True, max_length=1200)
    (batch,) = batches_of(data.trainer_kwargs("a name", arguments(SFTConfig)), 1)
    assert len(batch["input_ids"]) == 6 and "not loaded yet" in caplog.text


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(("trainer", "config"), [(Trainer, None), (SFTTrainer, SFTConfig)])
def test_trainers_report_the_loss_of_unpacked_rows(of, trainer, config, streaming):
    rows, losses = mixed_chats(6, ("image", "video")), []
    for packing in (False, True):
        data = of(
            "qwen3_vl",
            rows,
            packing=packing,
            max_length=1400,
            streaming=streaming,
            eval_datasets=[rows],
            track=streaming,
        )
        sizes = {f"per_device_{kind}_batch_size": 1 if packing else 6 for kind in ("train", "eval")}
        args = arguments(*filter(None, [config]), max_steps=2, **sizes, dataloader_num_workers=int(packing))
        own = trainer(**data.trainer_kwargs(family("qwen3_vl").model(), args))
        losses.append((own.train().training_loss, own.evaluate()["eval_loss"]))
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_a_pack_holds_exactly_the_media_of_its_tokens(of, seed):
    """Whatever is cut, split, packed or regrouped. The collator counts each document's tokens against its files."""
    rng = random.Random(seed)
    keys = {
        "max_length": rng.randint(130, 220),
        "overflow": rng.choice(["truncate", "split"]),
        "packing": seed % 2 == 0,
    }
    rows = mixed_chats(15, ("image", "video"), seed)
    data, plain = of("qwen2_vl", rows, batch_tokens=500, **keys), of("qwen2_vl", rows, **keys | {"packing": False})
    kwargs = data.trainer_kwargs(family("qwen2_vl").model(), arguments())
    streamed = of("qwen2_vl", rows, batch_tokens=500, streaming=True, **keys)
    trained = sum(label != -100 for row in plain.train_dataset for label in row["labels"])
    assert sum((streamed.collator([row])["labels"] != -100).sum() for row in streamed.train_dataset) == trained
    assert len(batches_of(kwargs, 1)) < len(plain.train_dataset)
    for column in ("images", "videos"):
        served, expected = (chain(*each[column]) for each in (kwargs["train_dataset"], plain.train_dataset))
        assert sorted(served) == sorted(expected) != []


def counting(rows, read):
    return {"path": rows, "handlers": [lambda row: read.append(1) or row]}


def test_a_model_that_leaks_is_refused_before_tokenizing(of):
    model, read = family("qwen3_5").model(), []
    with pytest.raises(ConfigError, match="images cannot be packed.*Qwen3_5.*packing: false"):
        of("qwen3_5", counting(mixed_chats(3)[1:] * 9, read), packing=True).trainer_kwargs(model, arguments())
    assert len(read) == 1 and not list(Path("cache").rglob("*.shard"))
    with pytest.raises(ConfigError, match="videos cannot be packed"):
        of("qwen3_5", {"path": "absent.jsonl", "columns": {"videos": "a"}}, packing=True).trainer_kwargs(
            model, arguments()
        )


def test_the_train_command_refuses_before_it_reads_rows_or_weights(of):
    processor, config = family("llava")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32}
    config = copy.deepcopy(config)
    config.text_config = Lfm2Config(**sizes, num_hidden_layers=2, layer_types=["conv", "full_attention"])
    config.save_pretrained("model"), processor.save_pretrained("model")
    rows = write_jsonl("a.jsonl", [*mixed_chats(2), {"no": "row"}])
    assert "images cannot be packed" in command(
        "train", rows, "--model", "model", "data.packing=true", "data.cache_dir=c"
    )


@pytest.mark.parametrize("is_prepared", [False, True])
def test_wrong_positions_are_found_however_little_they_change(of, monkeypatch, is_prepared):
    model, data = family("qwen3_vl").model(), of("qwen3_vl", mixed_chats(3), packing=True)
    for layer in model.get_decoder().layers:
        layer.self_attn.q_norm.weight.data *= 1e-6
    monkeypatch.setattr(media_check.PositionAxes, "of", lambda model: None)
    with pytest.raises(ConfigError, match="positions in the pack differed from its positions alone"):
        (data.prepare() if is_prepared else data).trainer_kwargs(model, arguments())
    assert "position_ids" in batches_of(of("qwen3_vl", chats(3), packing=True).trainer_kwargs(model, arguments()), 1)[0]

    set_attention(model.config, "flash_attention_2")
    rows = mixed_chats(3)
    batches = batches_of(of("qwen3_vl", rows, batch_tokens=2048).trainer_kwargs(model, arguments()), 1)
    assert batches[0]["attention_mask"].shape[0] == 3


def test_flash_attention_is_refused_where_image_tokens_attend_both_ways(of):
    model = family("gemma3").model()
    set_attention(model.config, "flash_attention_2")
    with pytest.raises(ConfigError, match="attend to each other in both directions"):
        of("gemma3", mixed_chats(3), packing=True).trainer_kwargs(model, arguments())


def test_the_trial_leaves_the_model_as_it_was(of):
    model = family("llava").model()
    model.model.vision_tower.requires_grad_(False)
    before = [each.requires_grad for each in model.parameters()]
    of("llava", mixed_chats(3), packing=True).trainer_kwargs(model, arguments())
    assert [each.requires_grad for each in model.parameters()] == before and model.training
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_pack_that_has_lost_its_counts_is_refused(of):
    data = of("llava", mixed_chats(3), packing=True)
    with pytest.raises(DataError, match="no `media_counts`"):
        data.collator(list(data.train_dataset.remove_columns("media_counts")))
