"""The recipes for each medium, other tools' configs, and `inspect`."""

import base64
import io
import json
import re
import shutil
import wave
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from tests.media import files
from tests.media.families import HAS_TORCHVISION, SMOL_VLM, Family, family
from tests.media.rows import assert_same_tensors, mixed_chats, own_output, summed_loss
from tests.processes import command, log_of, train
from tests.samples import ROOT, arguments, chat, write_jsonl
from tuning_data import DataModule
from tuning_data.cli.models import _auto_class


@pytest.fixture
def saved(monkeypatch):
    """A family's folder. Without torchvision no video processor loads from one, so the command is handed ours."""

    def saved(name):
        if hasattr(family(name).processor, "video_processor") and not HAS_TORCHVISION:
            monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", lambda *_, **__: family(name).processor)
        return family(name).saved("model")

    return saved


@pytest.mark.parametrize(("recipe", "name"), [("images", "idefics3"), ("audio", "qwen2_audio"), ("video", "qwen3_vl")])
def test_each_recipe_trains(saved, recipe, name):
    shutil.copytree(ROOT / "recipes", "recipes")
    quick = "data.cache_dir=cache", "training.max_steps=2", "training.report_to=none", "model.dtype=float32"
    assert command("train", f"recipes/{recipe}.yaml", "--model", saved(name), *quick) == 0
    assert [entry["step"] for entry in log_of(f"out/{recipe}") if "train_loss" in entry] == [2]
    assert Path("out", recipe, "processor_config.json").exists()


def test_of_a_model_that_also_speaks_the_part_that_writes_is_trained_on_all_three_media(of, saved):
    rows, whole = mixed_chats(9, ("image", "audio", "video")), family("qwen2_5_omni")
    data = of("qwen2_5_omni", rows, max_length=20_000)
    for row, served in zip(rows, data.train_dataset, strict=True):
        assert_same_tensors(data.collator([served]), own_output(whole.processor, row))
    assert train(saved("qwen2_5_omni"), rows, training={"learning_rate": 0, "per_device_train_batch_size": 9}) == 0
    weights, expected = (
        transformers.AutoModelForMultimodalLM.from_pretrained("out").state_dict(),
        whole.model().thinker.state_dict(),
    )
    assert weights.keys() == expected.keys() and all(weights[name].equal(own) for name, own in expected.items())


def test_weights_that_are_saved_under_other_names_resume_and_come_back_as_the_best(saved):
    rows, model = mixed_chats(3), saved("llava")
    training = {"max_steps": 3, "save_strategy": "steps", "save_steps": 1, "learning_rate": 1e-2}
    assert train(model, rows, training=training) == 0
    assert (
        train(model, rows, training=training | {"output_dir": "again", "resume_from_checkpoint": "out/checkpoint-2"})
        == 0
    )
    best = {"output_dir": "best", "load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1}
    worst = {"metric_for_best_model": "loss", "greater_is_better": True}
    assert train(model, rows, data={"eval_datasets": ["rows.jsonl"]}, training=training | best | worst) == 0
    for folders in ("out", "again"), ("best", "best/checkpoint-1"):
        first, second = (load_file(f"{folder}/model.safetensors") for folder in folders)
        assert all(weights.equal(second[name]) for name, weights in first.items())


def test_each_kind_of_model_is_loaded_by_a_class_that_knows_it():
    flamingo = transformers.AutoConfig.for_model("audioflamingo3")
    with torch.device("meta"):
        assert "AudioFlamingo3ForConditional" in type(_auto_class(flamingo, "CAUSAL_LM").from_config(flamingo)).__name__
    with_own_code = transformers.PreTrainedConfig(vision_config={})
    assert _auto_class(with_own_code, "CAUSAL_LM") is transformers.AutoModelForImageTextToText


def test_smolvlms_own_processor_packs_exactly(of):
    images = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
    processor = transformers.AutoProcessor.from_pretrained(SMOL_VLM, image_seq_len=1, **images)
    config = transformers.AutoConfig.from_pretrained(SMOL_VLM)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config.vision_config.update(sizes | {"image_size": 64})
    config.text_config.update(sizes | {"num_key_value_heads": 1, "head_dim": 8})
    rows, model = mixed_chats(3), Family(processor, config).model()
    plain, packed = of(processor, rows), of(processor, rows, packing=True).trainer_kwargs(model, arguments())
    assert_same_tensors(plain.collator([plain.train_dataset[2]]), own_output(processor, rows[2]))
    with torch.device("meta"):  # as `train` tries it first. Only some parts of its config name a dtype
        weightless = transformers.AutoModelForMultimodalLM.from_config(config)
    assert len(of(processor, rows, packing=True).trainer_kwargs(weightless, arguments())["train_dataset"]) == 1
    (pack,) = packed["train_dataset"]
    loss, expected = (
        summed_loss(model, [each])
        for each in (packed["data_collator"]([pack]), plain.collator(list(plain.train_dataset)))
    )
    assert loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("kind", "name"), [("audio", "qwen2_audio"), ("video", "qwen3_vl")])
def test_a_llama_factory_config_and_its_registry(monkeypatch, caplog, kind, name):
    Path("data").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("data")
        (row,) = mixed_chats(2, (kind,))[1:]
        expected = own_output(family(name).processor, row)
    Path("data/demo.json").write_text(json.dumps([{"messages": row["messages"], "clips": row[f"{kind}s"]}]))
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    entry = {
        "file_name": "demo.json",
        "formatting": "sharegpt",
        "columns": {"messages": "messages", f"{kind}s": "clips"},
    }
    Path("data/dataset_info.json").write_text(json.dumps({"demo": entry | {"tags": tags}}))
    Path("theirs.json").write_text(json.dumps({"dataset": "demo", "template": name, "video_fps": 1, "cutoff_len": 512}))
    monkeypatch.setenv("HF_HOME", "home")
    data = DataModule("theirs.json", family(name).processor.tokenizer, family(name).processor)
    assert_same_tensors(data.collator(list(data.train_dataset)), expected)
    assert re.search("without `video_fps`.*`tokenizer.name_or_path`", caplog.text)


def shown(pattern):
    return [io.BytesIO(base64.b64decode(each)) for each in re.findall(pattern, Path("page.html").read_text())]


def test_the_page_shows_images_and_the_frames_that_are_kept(saved, capsys):
    name = files.image('a"><script>.png', 600, 300)
    rows = [chat("<image><video>", "b") | {"images": [name], "videos": [files.video("a.mp4")]}]
    words = "inspect", write_jsonl("a.jsonl", rows), "--model", saved("qwen3_vl"), "data.cache_dir=cache"
    assert command(*words, "--html", "page.html") == 0
    assert [Image.open(each).size for each in shown('<img src="data:image/jpeg;base64,(.*?)"')] == [
        (256, 128),
        *[(64, 32)] * 6,
    ]
    assert "<script>" not in Path("page.html").read_text() and "<|image_pad|>×10" in capsys.readouterr().out
    assert command(*words, "--json") == 0
    (sample,) = json.loads(capsys.readouterr().out)["samples"]
    assert sample["media"] == [{"kind": "image", "name": name}, {"kind": "video", "name": "a.mp4"}]
    assert "<|image_pad|>" * 10 in sample["runs"][0]["text"]


def test_the_page_plays_sound_as_the_model_hears_it(saved):
    rows = [chat("<audio>", "b") | {"audios": [files.wav("a.wav", files.tone(1, 8000), rate=8000)]}]
    words = write_jsonl("a.jsonl", rows), "--model", saved("qwen2_audio"), "data.cache_dir=cache"
    assert command("inspect", *words, "--html", "page.html") == 0
    (sound,) = map(wave.open, shown('<audio controls src="data:audio/wav;base64,(.*?)"'))
    assert sound.getframerate() == sound.getnframes() == 16_000


@pytest.mark.parametrize("keys", ["packing: true", "stage: dpo"])
def test_a_saved_folder_can_be_inspected_and_says_how_to_train_it(of, saved, capsys, keys):
    rows = [row | {"rejected": "No."} if "dpo" in keys else row for row in mixed_chats(2)]
    of("llava", rows, tokenized_path="saved", **({"stage": "dpo"} if "dpo" in keys else {"packing": True})).prepare()
    Path("r.yaml").write_text(f"model: {saved('llava')}\ndata: {{tokenized_path: saved, cache_dir: cache}}")
    assert command("inspect", "r.yaml") == 0
    assert "<image>" in capsys.readouterr().out
    assert ("as `processing_class`" if "dpo" in keys else "MediaCollator") in Path("saved/README.md").read_text()
