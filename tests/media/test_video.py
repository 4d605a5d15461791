"""Video: the frames that the processor asks for, and no others."""

import copy
from fractions import Fraction
from functools import partialmethod
from pathlib import Path

import datasets
import numpy as np
import pytest

from tests.media import files
from tests.media.families import family
from tests.media.rows import assert_same_tensors, own_output
from tests.samples import chat, reply, trained, user
from tuning_data import DataError
from tuning_data.media import VIDEO, video

ROW = chat("<video>Where to?", "Left.")


def sampling(**options):
    processor = copy.copy(family("qwen3_vl").processor)
    processor.video_processor = copy.copy(processor.video_processor)
    vars(processor.video_processor).update(options)
    return processor


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"fps": 1}, [0, 6, 11]),
        ({"fps": None, "num_frames": 4}, [0, 4, 7, 11]),
        ({"do_sample_frames": False}, list(range(12))),
    ],
)
@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.webm", "libvpx")])
def test_frames_are_sampled_as_the_processor_says(of, options, kept, name, codec):
    processor, row = sampling(**options), ROW | {"videos": [files.video(name, codec=codec)]}
    assert np.array_equal(VIDEO.load(name, processor).pixels, files.all_frames(name)[kept])
    data = of(processor, [row])
    assert_same_tensors(data.collator(list(data.train_dataset)), own_output(processor, row))
    assert trained(processor.tokenizer, data.train_dataset[0]) == ["Left.<|im_end|>"]


def test_every_form_gives_the_same_batch(of):
    path = files.video("a.mp4")
    content, expected = Path(path).read_bytes(), own_output(family("qwen3_vl").processor, ROW | {"videos": [path]})
    stored = datasets.Dataset.from_list([ROW | {"videos": [{"bytes": content, "path": "gone.mp4"}]}])
    features = datasets.Features(stored.features | {"videos": datasets.List(datasets.Video())})
    parts = {"type": "video", "video": path}, {"type": "video_url", "video_url": {"url": path}}
    rows = [{"messages": [user([part, {"type": "text", "text": "Where to?"}]), reply("Left.")]} for part in parts]
    for source in (
        [*rows, ROW | {"video": content}, ROW | {"videos": np.array([path], object)}],
        datasets.Dataset(stored.data, datasets.DatasetInfo(features=features)),
    ):
        data = of("qwen3_vl", source)
        for row in data.train_dataset:
            assert_same_tensors(data.collator([row]), expected)


def test_a_processor_that_takes_another_template_for_video(of, monkeypatch):
    """As SmolVLM2's does, whose own knows only images."""
    processor, row = sampling(), ROW | {"videos": [files.video("a.mp4")]}
    whole = processor.chat_template.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")
    processor.chat_template, apply = whole.replace("<|video_pad|>", ""), type(processor).apply_chat_template
    with pytest.raises(DataError, match="the chat template shows 0 videos"):
        of(processor, [row], cache_dir="other").prepare()
    monkeypatch.setattr(type(processor), "apply_chat_template", partialmethod(apply, chat_template=whole))
    data = of(processor, [row])
    assert_same_tensors(data.collator(list(data.train_dataset)), own_output(processor, row))


def test_a_processor_that_samples_only_for_chats(monkeypatch):
    processor = sampling(do_sample_frames=False)
    apply = type(processor).apply_chat_template

    def with_a_rate(self, *arguments, processor_kwargs, **options):
        return apply(self, *arguments, processor_kwargs=processor_kwargs | {"fps": 2}, **options)

    monkeypatch.setattr(type(processor), "apply_chat_template", with_a_rate)
    assert VIDEO.load(files.video("a.mp4"), processor).kept == [0, 2, 4, 7, 9, 11]


def test_a_list_of_images_is_a_video_of_which_all_are_kept(of):
    Path("media").mkdir()
    frames = [Path(files.image(f"media/{at}.png", 32, 32, seed=at)).name for at in range(6)]
    data = of("qwen3_vl", [ROW | {"videos": [frames]}], media_dir="media")
    assert data.collator(list(data.train_dataset))["video_grid_thw"][0, 0] == 3
    files.image("media/5.png", 16, 32)
    with pytest.raises(DataError, match="frames of the video media/0.png and on differ in size"):
        of("qwen3_vl", [ROW | {"videos": [frames]}], media_dir="media").prepare()


def test_a_variable_frame_rate_is_taken_from_the_frames_times():
    path = files.video("a.mkv", frames=21, fps=30, gap=15)
    assert VIDEO.measure(path, sampling()).fps == pytest.approx(2)


def test_media_in_a_tools_result(of):
    call = reply("", tool_calls=[{"type": "function", "function": {"name": "look", "arguments": {}}}])
    parts = [{"type": "image", "path": files.image("a.png")}, {"type": "video", "video": files.video("a.mp4")}]
    (row,) = of(
        "qwen3_vl", [{"messages": [user("a"), call, {"role": "tool", "content": parts}, reply("b")]}]
    ).train_dataset
    assert (row["images"], row["videos"]) == (["a.png"], ["a.mp4"])


def test_files_of_the_same_sizes_in_another_order(of):
    media = {"images": [files.image("a.png")], "videos": [files.video("a.mp4")]}
    rows = [chat(text, "b") | media for text in ("<image><video>", "<video><image>")]
    data = of("qwen3_vl", rows)
    for row, served in zip(rows, data.train_dataset):
        assert_same_tensors(data.collator([served]), own_output(family("qwen3_vl").processor, row))


def test_a_phones_video_is_turned_upright():
    processor = sampling(do_sample_frames=False)
    clip = VIDEO.load(files.video("turned.mp4", turn=90), processor)
    assert np.array_equal(clip.pixels, np.rot90(files.all_frames(files.video("a.mp4")), axes=(1, 2)))
    assert VIDEO.measure("turned.mp4", processor) == clip.size == (12, 4.0, 32, 64)


@pytest.mark.parametrize(
    ("processor", "options", "message"),
    [
        ({}, {"frames": 2, "fps": Fraction(1, 4000), "codec": "libx264"}, "longer than 60 minutes"),
        ({"do_sample_frames": False}, {"frames": 50}, "over 100,000 pixels in the 50 frames"),
        ({"num_frames": 4}, {}, "cannot sample a video's frames: .*mutually exclusive"),
        ({"fps": 0.1, "min_frames": 0}, {}, "samples none of a video's 12 frames"),
    ],
)
def test_limits(of, monkeypatch, processor, options, message):
    monkeypatch.setattr(video, "MAX_PIXELS", 100_000)
    with pytest.raises(DataError, match=message):
        of(sampling(**processor), [ROW | {"videos": [files.video("a.mp4", **options)]}]).prepare()


@pytest.mark.parametrize(
    "text", ["How do I use the <video> tag?", "Explain the tag <video>", "<video>\n<source src=a.mp4></video>"]
)
def test_a_text_about_html_stays_text(of, text):
    for name, notes in ("qwen3_vl", 1), ("llava", 0):
        data = of(name, [chat(text, "Write <video>"), chat("<audio>", "b") | {"image": False, "videos": {}}])
        assert text in family(name).processor.tokenizer.decode(data.train_dataset[0]["input_ids"])
        assert len(data.report.datasets["rows"].notes) == notes


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "<video>", "video": "a.mp4"}, "only a conversation can hold them"),
        (ROW, "1 <video> marks, and the row has 0 videos"),
        (chat("a", "b") | {"videos": ["a.mp4"]}, "0 <video> marks, and the row has 1 videos"),
        (chat("<video>", "<video>") | {"videos": ["a.mp4"] * 2}, "a reply holds a video"),
        (chat("<audio>", "b") | {"audios": ["a.mp4"]}, "audio clips, and the model's processor takes none"),
        (chat("<|video_pad|>", "b"), "holds <|video_pad|>, which the model would fill"),
        (chat("<video><|video_pad|>", "b") | {"videos": ["a.mp4"]}, "shows 2 videos, and the row has 1"),
    ],
)
def test_marks_and_files_must_agree(of, row, message):
    files.video("a.mp4")
    with pytest.raises(DataError, match=message.replace("|", r"\|")):
        of("qwen3_vl", [row]).prepare()
