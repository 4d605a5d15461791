"""Images in the stages whose trainers run the processor themselves."""

import json
import math
import shutil
from pathlib import Path

import datasets
import pytest
import torch
import trl
from PIL import Image

from tests.media import files
from tests.media.families import family
from tests.media.rows import own_output
from tests.processes import command, train
from tests.samples import arguments, chat, reply, template, user
from tuning_data import ConfigError, DataError

TEXT_PAIR = {"prompt": [user("Hello")], "chosen": "Hi.", "rejected": "Go."}


@pytest.fixture
def pairs():
    """The second has its image in a later turn, as bytes. Their sides are plain strings."""
    Path("media").mkdir()
    first, second = (files.image(f"media/{at}.png", seed=at) for at in (1, 2))
    sides = {"chosen": "Noise.", "rejected": "A cat."}
    return [
        {"prompt": [user("<image>What?")], **sides, "images": ["1.png"]},
        {
            "prompt": [user("Look."), reply("Where?"), user("Here:<image>")],
            **sides,
            "images": [Path(second).read_bytes()],
        },
        {"prompt": "What?<image>", **sides, "image": Path(first).absolute()},
        TEXT_PAIR,
    ]


def dpo(data, name="llava", **options):
    args = arguments(trl.DPOConfig, max_steps=2, learning_rate=1e-2, per_device_train_batch_size=4, **options)
    return trl.DPOTrainer(**data.trainer_kwargs(family(name).model(), args), ref_model=family(name).model())


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "qwen2_vl"])
def test_the_trainers_batch_is_the_processors_own(of, pairs, name):
    data = of(name, pairs, stage="dpo", media_dir="media")
    trainer = dpo(data, name)
    batch = trainer.data_collator([trainer.train_dataset[1]])
    row = chat("Look.", "Where?", "Here:<image>", "Noise.") | {"images": ["media/2.png"]}
    own = own_output(family(name).processor, row)
    assert torch.equal(batch["input_ids"][0][batch["attention_mask"][0] == 1], own["input_ids"][0])
    assert torch.equal(batch["pixel_values"], torch.cat([own["pixel_values"]] * 2))
    assert 0 < trainer.train().training_loss < math.log(2)


@pytest.mark.parametrize("keys", [{"streaming": True}, {"tokenized_path": "saved"}, {"track": True}])
def test_the_vision_tower_learns_however_rows_are_served(of, pairs, keys):
    data = of("llava", pairs[::-1], stage="dpo", media_dir="media", eval_datasets=[[TEXT_PAIR]], **keys)
    trainer = dpo(data, precompute_ref_log_probs="track" in keys)
    trainer.train()
    weights, before = (each.model.multi_modal_projector.linear_1.weight for each in (trainer.model, trainer.ref_model))
    assert not torch.equal(weights, before) and trainer.evaluate()["eval_loss"] > 0


def test_a_saved_folder_opens_with_images_also_after_they_have_moved(of, pairs):
    of("llava", pairs[:2], stage="dpo", media_dir="media", tokenized_path="saved").prepare()
    expected = [[Image.open(f"media/{at}.png").tobytes()] for at in (1, 2)]
    assert [
        [image.tobytes() for image in own] for own in datasets.load_from_disk("saved")["train"]["images"]
    ] == expected
    shutil.move("media", "moved")
    moved = of("llava", tokenized_path="saved", media_dir="moved").train_dataset
    assert [[image.tobytes() for image in row["images"]] for row in moved] == expected
    with pytest.raises(DataError, match="Since the data was prepared, the image media/1.png"):
        of("llava", tokenized_path="saved").train_dataset[0]


def test_images_without_any_mark_open_the_prompt_as_in_trl(of, pairs):
    marked, bare = (
        of("llava", [pairs[0] | {"prompt": text}], stage="dpo", media_dir="media") for text in ("<image>What?", "What?")
    )
    assert list(bare.train_dataset) == list(marked.train_dataset)
    assert "no <image> mark" in str(bare.report) and "no <image> mark" not in str(marked.report)


def test_image_tokens_count_towards_max_length(of, pairs):
    """The trainer would cut them, and the model would fail."""
    rows = [pairs[0], pairs[0] | {"prompt": [user("What?")], "images": []}]
    report = of("qwen2_vl", rows, stage="dpo", media_dir="media", max_length=68).report.datasets["rows"]
    assert report.rows_kept == 1 and sum(report.dropped.values()) == 1


def test_a_stream_whose_first_rows_have_no_image_says_what_to_do(of, pairs):
    rows = [TEXT_PAIR | {"chosen": str(number)} for number in range(200)] + pairs[:1]
    keys = {"stage": "dpo", "media_dir": "media", "streaming": True, "buffer_size": 8}
    with pytest.raises(DataError, match="columns: {images: images}"):
        list(of("llava", rows, **keys).train_dataset)
    served = list(of("llava", {"path": rows, "columns": {"images": "images"}}, **keys).train_dataset)
    assert sorted(len(row["images"]) for row in served) == [0] * 200 + [1]


@pytest.mark.parametrize("stage", ["dpo", "kto"])
def test_train_then_evaluate(pairs, capsys, stage):
    rows = [pairs[0], pairs[0] | {"images": ["2.png"]}, TEXT_PAIR]
    data = {"stage": stage, "media_dir": "media", "eval_datasets": ["rows.jsonl"]}
    training = {"max_steps": 4, "learning_rate": 1e-2, "per_device_train_batch_size": 2}
    assert train(family("llava").saved("model"), rows, data=data, training=training) == 0
    figures = []
    for model in ("model", "out"):
        capsys.readouterr()
        assert command("evaluate", "recipe.json", "--model", model, "--json") == 0
        figures.append(json.loads(capsys.readouterr().out).popitem()[1])
    before, after = figures
    assert after["accuracy"] == 1 if stage == "dpo" else after["bad_loss"] > before["bad_loss"]


def test_a_prompts_other_columns_stay_as_they_are(of, pairs):
    others = {"chosen": [1], "completion": "<image>"}
    (row,) = of("llava", [{"prompt": "<image>", "image": "media/1.png", **others}], stage="prompt").train_dataset
    assert {name: row[name] for name in others} == others


@pytest.mark.parametrize("keys", [{}, {"track": True}])
def test_grpo_shows_the_model_each_prompts_image(of, pairs, keys):
    seen, model = [], family("llava").model()
    model.generation_config.suppress_tokens = [family("llava").processor.image_token_id]
    model.model.vision_tower.register_forward_hook(lambda *_: seen.append(1))
    rows = [{"prompt": "<image>Which?", "image": f"{at}.png", "answer": at} for at in (1, 2)]
    data = of("llava", rows, stage="prompt", media_dir="media", deduplicate=True, **keys)
    assert data.train_dataset.column_names == ["prompt", "answer", "images"] and len(data.train_dataset) == 2
    args = arguments(
        trl.GRPOConfig, max_steps=1, num_generations=2, per_device_train_batch_size=4, max_completion_length=3
    )
    args.generation_kwargs = {"suppress_tokens": model.generation_config.suppress_tokens}
    answers = []

    def reward(completions, answer, **_):
        answers.extend(answer)
        return list(map(float, range(len(completions))))

    trl.GRPOTrainer(**data.trainer_kwargs(model, args), reward_funcs=reward).train()
    assert seen and sorted(answers) == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        (
            {"prompt": [user("a")], "chosen": [user("<image>"), reply("b")], "rejected": [reply("c")]},
            {},
            "only in the prompt",
        ),
        ({}, {"chat_template": template("smollm2")}, "as parts, and it reads only text"),
        ({"prompt": [user("<video>")], "images": [], "videos": ["a.mp4"]}, {}, "videos, which stage dpo.*can: sft"),
    ],
)
def test_what_the_trainer_would_lose_is_a_bad_row(of, pairs, change, keys, message):
    with pytest.raises(DataError, match=message):
        of("qwen2_vl", [pairs[0] | change], stage="dpo", media_dir="media", **keys).prepare()


@pytest.mark.parametrize("streaming", [False, True])
def test_tools_that_the_trainer_would_leave_out_are_refused(of, pairs, streaming):
    tools = [{"type": "function", "function": {"name": "look", "parameters": {}}}]
    data = of("qwen3_vl", [pairs[0], TEXT_PAIR | {"tools": tools}], stage="dpo", media_dir="media", streaming=streaming)
    with pytest.raises(ConfigError, match="Where rows have images, TRL's trainers do not show a row's `tools`"):
        list(data.train_dataset) if streaming else dpo(data, "qwen3_vl")


def test_orpo_takes_no_images(of, pairs):
    from trl.experimental.orpo import ORPOConfig

    with pytest.raises(ConfigError, match="ORPO and CPO trainers do not support them"):
        of("llava", pairs, stage="dpo", media_dir="media").trainer_kwargs(
            family("llava").model(), arguments(ORPOConfig)
        )
