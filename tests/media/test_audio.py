"""Sound: as the processor takes it, in whatever form it comes."""

import base64
import copy
import json
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers

from tests.media import files
from tests.media.families import family
from tests.media.rows import assert_same_tensors, own_output
from tests.processes import train
from tests.samples import chat, reply, trained, user, write_jsonl
from tuning_data import DataError
from tuning_data.media import AUDIO

ROW = chat("<audio>Which note?", "A.")


def heard(path):
    return AUDIO.load(str(path), family("qwen2_audio").processor)


def test_two_seconds_at_22050_hz_give_50_tokens(of):
    tokenizer = family("qwen2_audio").processor.tokenizer
    processor = transformers.Qwen2AudioProcessor(transformers.WhisperFeatureExtractor(128), tokenizer)
    data = of(processor, [ROW | {"audios": [files.wav("a.wav", files.tone(2, 22_050), rate=22_050)]}])
    (row,) = data.train_dataset
    assert row["input_ids"].count(processor.audio_token_id) == 50 and trained(tokenizer, row) == ["A.<|im_end|>"]
    assert data.collator([row])["input_features"].shape == (1, 128, 3000)


@pytest.mark.parametrize("rate", [8_000, 22_050, 48_000])
def test_resampling_keeps_the_length_and_the_pitch(rate):
    samples = heard(files.wav("a.wav", files.tone(1, rate), rate=rate))
    assert len(samples) == 16_000 and np.abs(samples - files.tone(1, 16_000))[100:-100].max() < 2e-3


def test_channels_are_averaged():
    left, right = files.tone(1, 16_000, 300), files.tone(1, 16_000, 700)
    assert np.abs(heard(files.wav("a.wav", left, right)) - (left + right) / 2).max() < 1e-4


@pytest.mark.parametrize(
    ("name", "codec"), [("a.flac", "flac"), ("a.mp3", "mp3"), ("a.ogg", "libopus"), ("a.m4a", "aac")]
)
def test_compressed_formats(name, codec):
    path = files.encoded_sound(name, codec, files.tone(2, 48_000))
    assert np.abs(heard(path)[1000:30_000] - files.tone(2, 16_000)[1000:30_000]).mean() < 0.02
    assert AUDIO.measure(path, family("qwen2_audio").processor) == len(heard(path))


def test_headers_that_state_no_true_length_are_no_damage():
    piped = bytearray(Path(files.wav("a.wav", files.tone(1, 16_000))).read_bytes())
    piped[4:8] = piped[40:44] = b"\xff" * 4
    Path("piped.wav").write_bytes(piped)
    assert np.array_equal(heard("piped.wav"), heard("a.wav"))
    # Its first frames have a low bit rate, from which FFmpeg guesses twice its length.
    parts = (("quiet", 32_000, 2), ("loud", 320_000, 3))
    bare = {"write_xing": "0", "id3v2_version": "0"}
    paths = [
        files.encoded_sound(f"{name}.mp3", "mp3", files.tone(seconds, 48_000), bits=bits, **bare)
        for name, bits, seconds in parts
    ]
    Path("a.mp3").write_bytes(b"".join(Path(path).read_bytes() for path in paths))
    assert len(heard("a.mp3")) == pytest.approx(80_000, rel=0.05)


def test_every_form_gives_the_processors_own_batch(of):
    path = files.wav("a.wav", files.tone(1, 16_000))
    content, expected = Path(path).read_bytes(), own_output(family("qwen2_audio").processor, ROW | {"audios": [path]})
    text = base64.b64encode(content).decode()
    stored = datasets.Dataset.from_list([ROW | {"audio": {"bytes": content, "path": "gone.wav"}}])
    featured = datasets.Dataset(
        stored.data, datasets.DatasetInfo(features=datasets.Features(stored.features | {"audio": datasets.Audio()}))
    )
    featured.to_parquet("a.parquet")
    parts = (
        {"type": "audio", "audio": path},
        {"type": "audio", "audio_url": path},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{text}"}},
        {"type": "input_audio", "input_audio": {"data": text, "format": "wav"}},
        {"inlineData": {"mimeType": "audio/wav", "data": text}},
    )
    cells = [content], json.dumps([path]), repr([path]), {"array": files.samples_of(path), "sampling_rate": 16_000}
    rows = [
        *({"messages": [user([part, {"type": "text", "text": "Which note?"}]), reply("A.")]} for part in parts),
        *(ROW | {"audios": cell} for cell in cells),
        {"prompt": "<audio>Which note?", "completion": "A.", "Audio": path},
        {"instruction": "<audio>Which note?", "output": "A.", "audios": [path], "images": []},
    ]
    for source, count in (rows, len(rows)), (featured, 1), (featured.to_iterable_dataset(), 1), ("a.parquet", 1):
        data = of("qwen2_audio", source)
        assert len(data.train_dataset) == count and not any(own.notes for own in data.report.datasets.values())
        for row in data.train_dataset:
            assert_same_tensors(data.collator([row]), expected)


def test_a_template_that_knows_sound_by_its_key(of):
    processor = copy.copy(family("qwen2_audio").processor)
    processor.chat_template = (
        "{% for m in messages %}<|im_start|>{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ '<|AUDIO|>' if 'audio' in part else part.text }}{% endfor %}"
        "{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}"
    )
    row = ROW | {"audios": [files.wav("a.wav", files.tone(1, 16_000))]}
    data = of(processor, [row])
    assert_same_tensors(data.collator(list(data.train_dataset)), own_output(processor, row))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (lambda: files.wav("a.wav", files.tone(4.5, 16_000)), "a.wav lasts 4.5 seconds.*leave out its end"),
        (lambda: files.wav("a.wav", files.tone(0.01, 16_000)), "too short"),
        (lambda: files.wav("a.wav", np.zeros(0)), "a.wav cannot be read .it holds no sound"),
        (lambda: files.wav("a.wav", np.zeros(3700), rate=1), "a.wav is longer than 60 minutes"),
        (lambda: files.video("a.mp4"), "a.mp4 cannot be read .it holds no audio"),
        (lambda: {"array": [float("nan")] * 9000, "sampling_rate": 16_000}, "not numbers"),
        (lambda: {"array": [[0.1, 0.2]] * 9000, "sampling_rate": 16_000}, "a row for each channel"),
        (lambda: {"array": [0.1] * 9000}, "`sampling_rate`"),
    ],
)
def test_sound_that_would_be_trained_wrongly_is_a_bad_row(of, cell, message):
    whole = ROW | {"audios": [files.wav("whole.wav", files.tone(4, 16_000))]}
    with pytest.raises(DataError, match=f"row 2: .*{message}"):
        of("qwen2_audio", [whole, ROW | {"audios": [cell()]}]).prepare()


def test_the_cache_holds_no_samples(of):
    rows = [ROW | {"audios": [files.wav(f"{at}.wav", files.tone(3, 16_000, at))]} for at in range(100, 110)]
    of("qwen2_audio", write_jsonl("a.jsonl", rows)).prepare()
    assert (
        sum(file.stat().st_size for file in Path("cache").rglob("*") if file.is_file())
        < Path("100.wav").stat().st_size / 2
    )


def test_the_saved_model_tells_high_notes_from_low(of):
    notes = {"h": (2000, 2500, 3000, 3500), "l": (150, 200, 250, 300)}
    rows = [
        chat("<audio>", name) | {"audios": [files.wav(f"{pitch}.wav", files.tone(0.4, 22_050, pitch), rate=22_050)]}
        for name, pitches in notes.items()
        for pitch in pitches
    ]
    training = {
        "max_steps": 40,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 1,
        "gradient_checkpointing": False,
    }
    folder = family("qwen2_audio").saved("model")
    assert train(folder, [*rows, chat("a", "b")], data={"packing": True}, training=training) == 0
    model, processor = (
        kind.from_pretrained("out") for kind in (transformers.AutoModelForMultimodalLM, transformers.AutoProcessor)
    )
    for name, pitch in ("h", 2750), ("l", 225):
        question = [user([{"type": "audio", "audio": files.tone(0.4, 16_000, pitch).astype(np.float32)}])]
        inputs = processor.apply_chat_template(
            question, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        with torch.no_grad():
            ids = model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert processor.decode(ids) == f"{name}<|im_end|>"
