import copy
import errno
import json
import pickle
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import datasets
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers import Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from tests.processes import command
from tests.samples import SMOL, arguments, chat, reply, template, tiny_llama, trained, user, write_jsonl
from tuning_data import ConfigError, DataError

ROW = chat("<image>Who?", "One.", "And<image>here?", "Two.") | {"images": ["1.png", "2.png"]}


def as_parts(*sources):
    first, second = ({"type": "image", "image": source} for source in sources)
    texts = [{"type": "text", "text": text} for text in ("Who?", "One.", "And", "here?", "Two.")]
    return [user([first, texts[0]]), reply(texts[1:2]), user([texts[2], second, texts[3]]), reply(texts[4:])]


@pytest.fixture(scope="module")
def processor(llama2):
    tokenizer = copy.deepcopy(llama2)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"], "pad_token": "<unk>"})
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return transformers.LlavaProcessor(images, tokenizer, chat_template=template("llava_next"), **options)


@pytest.fixture
def vision(make, processor):
    Path("media").mkdir()
    for number in (1, 2):
        Image.fromarray(np.random.default_rng(number).integers(0, 255, (20, 30, 3), np.uint8)).save(
            f"media/{number}.png"
        )
    return lambda rows=None, **keys: make(rows, processor.tokenizer, processor, **{"media_dir": "media"} | keys)


def tiny_llava(processor):
    seeing = transformers.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=16, patch_size=8
    )
    config = transformers.LlavaConfig(
        vision_config=seeing,
        text_config=tiny_llama(processor.tokenizer).config,
        image_token_id=processor.image_token_id,
    )
    return transformers.LlavaForConditionalGeneration(config)


def test_ids_and_pixels_equal_the_processors_own(vision, processor):
    own = processor.apply_chat_template(
        as_parts("media/1.png", "media/2.png"), tokenize=True, return_dict=True, return_tensors="pt"
    )
    contents = [Path("media", name).read_bytes() for name in ROW["images"]]
    hub_like = datasets.Dataset.from_list([ROW | {"images": contents}]).cast_column(
        "images", datasets.List(datasets.Image())
    )
    columns = contents, json.dumps(ROW["images"]), [Image.open(Path("media", name)).copy() for name in ROW["images"]]
    other_ways = ([ROW | {"images": column}] for column in columns)
    for rows in ([ROW], [{"messages": as_parts("1.png", "2.png")}], hub_like, *other_ways):
        data = vision(rows)
        batch = data.collator([data.train_dataset[0]])
        assert torch.equal(batch["input_ids"], own["input_ids"]) and torch.equal(
            batch["pixel_values"], own["pixel_values"]
        )
        assert [text.strip() for text in trained(processor.tokenizer, data.train_dataset[0])] == [
            "One.</s>",
            "Two.</s>",
        ]


@pytest.mark.parametrize(("trainer", "config"), [(Trainer, TrainingArguments), (SFTTrainer, SFTConfig)])
@pytest.mark.parametrize("streaming", [False, True])
def test_llava_takes_steps_with_text_rows_in_the_batch(vision, processor, trainer, config, streaming):
    model, data = (
        tiny_llava(processor),
        vision([ROW, chat("a", "b"), chat("<image>", "c") | {"image": "1.png"}], streaming=streaming),
    )
    before = model.model.multi_modal_projector.linear_1.weight.clone()
    args = arguments(config, max_steps=2, per_device_train_batch_size=3, dataloader_num_workers=1)
    assert trainer(**data.trainer_kwargs(model, args)).train().training_loss > 0
    assert not torch.equal(before, model.model.multi_modal_projector.linear_1.weight)


def test_a_row_is_never_cut_inside_an_image(vision, processor):
    whole, counts = vision([ROW]).train_dataset[0], set()
    for limit in range(whole["labels"].index(max(whole["labels"][:30])) + 1, len(whole["input_ids"]) + 1):
        row = vision([ROW], max_length=limit).train_dataset[0]
        assert row["input_ids"].count(processor.image_token_id) == 4 * len(row["images"])
        counts.add(len(row["images"]))
    assert counts == {1, 2}


def test_a_saved_folder_holds_references_and_moves_with_its_media(vision, make, processor):
    data = vision([ROW], tokenized_path="saved")
    expected = data.collator([data.train_dataset[0]])["pixel_values"]
    assert data.train_dataset.column_names == ["input_ids", "labels", "images"]
    shutil.move("media", "elsewhere")
    moved = vision(tokenized_path="saved", media_dir="elsewhere")
    assert torch.equal(moved.collator([moved.train_dataset[0]])["pixel_values"], expected)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW | {"images": ["1.png", "missing.png"]}, "missing.png cannot be read"),
        (ROW | {"images": ["1.png", "../a.jsonl"]}, "cannot be read"),
        (ROW | {"images": ["1.png"]}, "2 <image> marks.*1 images"),
        (ROW | {"images": ["1.png", "http://127.0.0.1/2.png"]}, "local path.*Download it first"),
        (chat("<image>", "b"), "1 <image> marks.*0 images"),
        (chat("a", "<image>") | {"images": ["1.png"]}, "reply holds an image"),
        (chat("a", "b") | {"videos": ["1.mp4"]}, "video"),
    ],
)
def test_bad_images_are_found_before_training(vision, row, message):
    with pytest.raises(DataError, match=f"a.jsonl:2: .*{message}"):
        vision(write_jsonl("a.jsonl", [ROW, row])).prepare()


def test_the_cache_notices_images_that_come_and_go(vision):
    def kept():
        return vision([ROW, chat("a", "b")], on_bad_row="skip").report.datasets["rows"].rows_kept

    assert kept() == 2
    shutil.move("media/2.png", "2.png")
    assert kept() == 1
    shutil.move("2.png", "media/2.png")
    assert kept() == 2


def test_an_image_that_the_disk_failed_to_give_is_tried_again(vision, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", Mock(side_effect=OSError(errno.EIO, "Input/output error")))
        assert len(vision([ROW, chat("a", "b")], on_bad_row="skip").train_dataset) == 1
    assert len(vision([ROW, chat("a", "b")], on_bad_row="skip").train_dataset) == 2


def test_a_missing_image_is_not_tried_again_and_its_return_harms_no_running_job(vision, monkeypatch):
    rows = [ROW, chat("<image>a", "b") | {"images": ["1.png"]}]
    shutil.move("media/2.png", "2.png")
    running = vision(rows, on_bad_row="skip").train_dataset
    expected, sent_to_a_worker = running.to_list(), pickle.dumps(running)
    with monkeypatch.context() as patch:
        patch.delattr(Image, "open")
        Path("media/1.png").chmod(0o444)
        assert vision(rows, on_bad_row="skip").train_dataset.to_list() == expected
    shutil.move("2.png", "media/2.png")
    assert len(vision(rows).train_dataset) == 2 and pickle.loads(sent_to_a_worker).to_list() == expected


@pytest.mark.parametrize("keys", [{}, {"streaming": True}, {"stage": "kto"}])
def test_sharing_prefixes_is_refused_at_the_first_image(vision, keys):
    label = {"label": True} if "stage" in keys else {}
    read, rows = [], [chat("<image>a", "b") | {"images": ["1.png"]} | label] * 9
    entry = {"path": rows, "handlers": [lambda row: read.append(1) or row]}
    with pytest.raises(ConfigError, match="cannot share prefixes"):
        list(vision(entry, share_prefixes=True, **keys).train_dataset)
    assert len(read) == 1


def test_sharing_prefixes_is_refused_for_images_that_are_in_the_cache(vision):
    vision([ROW]).prepare()
    with pytest.raises(ConfigError, match="cannot share prefixes"):
        vision([ROW], share_prefixes=True).prepare()


def test_the_train_command_loads_the_processor(vision, processor):
    tiny_llava(processor).save_pretrained("model")
    processor.save_pretrained("model")
    overrides = "data.media_dir=media", "data.cache_dir=cache", "training.max_steps=1"
    assert command("train", write_jsonl("a.jsonl", [ROW]), "--model", "model", *overrides) == 0
    assert Path("out/processor_config.json").exists()


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        ([ROW], {"train_on": "all"}, "an image lies in text that would be trained"),
        ([ROW | {"rejected": "No."}], {"stage": "rm"}, "stage rm cannot train on.*sft, dpo, kto, prompt"),
        ([ROW], {"chat_template": template("llava_next").replace("<image>", "")}, "shows 0 images, and the row has 2"),
    ],
)
def test_images_that_would_be_trained_or_lost_are_refused(vision, rows, keys, message):
    with pytest.raises(DataError, match=message):
        vision(rows, **keys).prepare()


def test_rows_of_text_alone_need_no_pixels(vision, processor):
    data = vision([{"text": "the river"}, {"prompt": "the", "completion": " stone"}, chat("a", "b")])
    batch = data.collator(list(data.train_dataset))
    assert batch.keys() == {"input_ids", "attention_mask", "labels"}
    assert trained(processor.tokenizer, {"labels": batch["labels"][1].tolist()}) == ["stone</s>"]


def test_a_row_for_each_reply_takes_only_the_images_before_it(vision):
    messages = [user("a"), reply("b", thinking="why"), user("<image>c"), reply("d", thinking="how")]
    data = vision([{"messages": messages, "images": ["1.png"]}], chat_template=template("qwen3"))
    assert [len(row["images"] or ()) for row in data.train_dataset] == [0, 1]


def test_token_types_equal_the_processors_own(vision, make):
    marks = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, extra_special_tokens=marks)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    gemma = transformers.Gemma3Processor(images, tokenizer, chat_template=template("gemma3"), image_seq_length=4)
    own = gemma.apply_chat_template(
        as_parts("media/1.png", "media/2.png"), tokenize=True, return_dict=True, return_tensors="pt"
    )
    data = make([ROW], tokenizer, gemma, media_dir="media")
    batch = data.collator([data.train_dataset[0]])
    assert own["token_type_ids"].sum() == 8 and all(torch.equal(batch[name], own[name]) for name in own)


def test_an_image_that_the_processor_refuses_is_a_bad_row(make, processor):
    Image.new("RGB", (3000, 10)).save("strip.png")
    choosy = copy.copy(processor)
    choosy.image_processor = transformers.Qwen2VLImageProcessorPil()
    with pytest.raises(DataError, match=r"row 1: the processor refuses .*aspect ratio.*\. To go on"):
        make([chat("<image>", "b") | {"image": "strip.png"}], processor.tokenizer, choosy).prepare()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda keys: keys | {"return_text_replacement_offsets": False}, "does not tell where it puts image tokens"),
        (lambda keys: keys | {"text": ["Look. " + keys["text"][0]]}, "changes more than the image marks"),
    ],
)
def test_a_processor_under_which_replies_cannot_be_located_is_refused(vision, processor, monkeypatch, change, message):
    call = type(processor).__call__
    monkeypatch.setattr(type(processor), "__call__", lambda self, **keys: call(self, **change(keys)))
    with pytest.raises(ConfigError, match=message):
        vision([ROW]).prepare()


def test_an_image_that_goes_after_preparing_is_named(vision):
    data = vision([ROW]).prepare()
    Path("media/2.png").unlink()
    with pytest.raises(DataError, match="Since the data was prepared, the image media/2.png cannot be read"):
        data.collator([data.train_dataset[0]])


def test_a_command_names_the_extra_before_it_loads_the_processor(monkeypatch, capsys):
    transformers.LlavaConfig().save_pretrained("model")
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert "the extra `images`" in command("prepare", write_jsonl("a.jsonl", [ROW]), "--model", "model")


def test_without_pillow_the_extra_is_named(vision, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ConfigError, match="the extra `images`"):
        vision([ROW]).prepare()


def test_a_saved_folder_with_images_can_be_inspected(vision, processor, capsys):
    vision([ROW], tokenized_path="saved").prepare()
    tiny_llava(processor).config.save_pretrained("model")
    processor.save_pretrained("model")
    Path("r.yaml").write_text("model: model\ndata: {tokenized_path: saved, cache_dir: cache}")
    assert command("inspect", "r.yaml") == 0
    assert "Two.</s>»" in capsys.readouterr().out


def test_a_saved_folder_with_images_asks_for_the_processor(vision, make, processor):
    vision([ROW], tokenized_path="saved").prepare()
    with pytest.raises(DataError, match="processor has changed"):
        make(None, processor.tokenizer, tokenized_path="saved").prepare()


def test_each_row_of_a_split_conversation_has_its_own_images(vision):
    whole = vision([ROW]).train_dataset[0]
    rows = vision([ROW], overflow="split", max_length=len(whole["input_ids"]) - 1).train_dataset
    alone = [ROW | {"messages": ROW["messages"][2 * at :][:2], "images": ROW["images"][at:][:1]} for at in (0, 1)]
    assert list(rows) == list(vision(alone).train_dataset) and rows[0]["images"] != rows[1]["images"]
