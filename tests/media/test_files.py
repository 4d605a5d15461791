"""Files that are missing, damaged or changed; and the fast path that goes by their sizes."""

import copy
import http.server
import os
import random
import sys
import threading
from pathlib import Path

import pytest
import transformers
from PIL import Image

from tests.media import files
from tests.media.families import HAS_TORCHVISION, family
from tests.media.rows import assert_same_tensors, own_output
from tests.samples import chat, write_jsonl
from tuning_data import ConfigError, DataError
from tuning_data.encode.media import known_sizes
from tuning_data.errors import BadRow
from tuning_data.media import IMAGES, MEDIA, tracks
from tuning_data.media.processor import MediaProcessor

FAMILY = {"image": "qwen3_vl", "video": "qwen3_vl", "audio": "qwen2_audio"}
WHOLE = {
    "a.png": ("image", files.image),
    "a.jpg": ("image", lambda name: files.image(name, 200, 200)),
    "a.webp": ("image", files.image),
    "a.wav": ("audio", lambda name: files.wav(name, files.tone(2, 16_000))),
    "a.mp3": ("audio", lambda name: files.encoded_sound(name, "mp3", files.tone(2, 48_000))),
    "a.flac": ("audio", lambda name: files.encoded_sound(name, "flac", files.tone(2, 48_000))),
    "a.mp4": ("video", lambda name: files.video(name, movflags="faststart")),
    "a.mkv": ("video", files.video),
}


def row_with(kind, path):
    return chat(f"<{kind}>", "b") | {f"{kind}s": [path]}


@pytest.mark.parametrize("name", WHOLE)
def test_a_missing_empty_or_damaged_file_is_a_bad_row(of, name):
    kind, write = WHOLE[name]
    content = Path(write(name)).read_bytes()
    for fault, bad in {"empty": b"", "cut": content[: len(content) // 2], "text": b"Not found\n" * 9}.items():
        Path(f"{fault}_{name}").write_bytes(bad)
    Path(f"folder_{name}").mkdir()
    paths = [name, *(f"{fault}_{name}" for fault in ("missing", "empty", "cut", "text", "folder"))]
    source = write_jsonl("a.jsonl", [*(row_with(kind, path) for path in paths), row_with(kind, name)])
    report = of(FAMILY[kind], source, on_bad_row="skip").report.datasets["a"]
    assert report.rows_kept == 2
    for line, (path, message) in enumerate(zip(paths[1:], report.bad_rows, strict=True), 2):
        assert f"a.jsonl:{line}: the {kind} {path} cannot be read" in message


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*WHOLE, "a.gif", "a.tiff", "a.bmp"])
def test_a_file_with_changed_bytes_is_a_bad_row_or_loads_at_its_measured_size(name):
    kind, write = WHOLE.get(name, ("image", files.image))
    medium, rng = next(each for each in MEDIA if each.kind == kind), random.Random(0)
    content, processor, refused = Path(write(name)).read_bytes(), family(FAMILY[kind]).processor, 0
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", 25))):
        changed = bytearray(content)
        for _ in range(rng.randint(1, 6)):
            changed[rng.randrange(min(rng.choice((60, 600, len(content))), len(content)))] = rng.randrange(256)
        Path(name).write_bytes(changed)
        try:
            size = medium.measure(name, processor)
        except BadRow:
            refused += 1
        else:
            assert medium.load(name, processor).size == size
    assert refused


def test_a_huge_image_is_refused_by_its_header(of):
    Path("a.pbm").write_bytes(b"P4 20000 20000\n\0")
    with pytest.raises(DataError, match="a.pbm has over 178,956,970 pixels"):
        of("llava", [row_with("image", "a.pbm")]).prepare()


def test_deep_greys_are_a_bad_row_and_inks_are_not(of):
    assert len(of("llava", [row_with("image", Image.new("CMYK", (9, 9)))]).train_dataset) == 1
    with pytest.raises(DataError, match="would turn white"):
        of("llava", [row_with("image", Image.new("I;16", (9, 9), 4000))]).prepare()


def test_what_a_processor_takes_of_audio(of, monkeypatch):
    """Some want exactly one clip for each text, some cannot stack two, and some take none."""
    processor, most = family("qwen2_audio").processor, 2
    call, rows = (
        type(processor).__call__,
        [row_with("audio", files.wav("a.wav", files.tone(1, 16_000))), chat("a", "b")],
    )

    def choosy(self, text, audio, **keys):
        if not len(text) == len(audio) <= most:
            raise ValueError("No.")
        return call(self, text=text, audio=audio, **keys)

    monkeypatch.setattr(type(processor), "__call__", choosy)
    data = of(processor, rows)
    assert len(data.collator(list(data.train_dataset))["input_features"]) == 1
    with pytest.raises(DataError, match="cannot put these rows' media in one batch"):
        data.collator([data.train_dataset[0]] * 3)
    most = 0
    with pytest.raises(ConfigError, match="takes no audio clips beside a rendered text"):
        of(processor, [row_with("audio", files.wav("b.wav", files.tone(0.5, 16_000)))], on_bad_row="skip").prepare()


def test_a_length_that_no_header_states_is_limited_too(of, monkeypatch):
    monkeypatch.setattr(tracks, "MAX_SECONDS", 1)
    with pytest.raises(DataError, match="is longer than"):
        of("qwen3_vl", [row_with("video", files.video("a.mkv", live="1"))]).prepare()


def test_files_neither_run_code_nor_fetch_anything(of):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.ts"
        Path("a.m3u8").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{url}\n#EXT-X-ENDLIST\n")
        Path("a.ffconcat").write_text(f"ffconcat version 1.0\nfile {files.video('a.mp4')}\n")
        rows = [row_with("video", path) for path in ("a.mp4", url, "a.m3u8", "a.ffconcat")]
        report = of("qwen3_vl", [*rows, row_with("image", files.image("a.eps"))], on_bad_row="skip").report
        server.shutdown()
    assert report.datasets["rows"].rows_kept == 1 and not asked
    assert "PostScript is a program" in report.datasets["rows"].bad_rows[-1]


def test_without_pyav_the_extra_is_named(of, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ConfigError, match="the extra `media`"):
        of("qwen2_audio", [row_with("audio", "a.wav")]).prepare()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_an_images_size_is_that_of_the_upright_image(suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = files.image(f"a.{suffix}", 64, 63, exif=exif)
    assert IMAGES.measure(path, None) == IMAGES.load(path, None).size == ((63, 64) if orientation == 6 else (64, 63))


def images_of_many_sizes(count):
    """One row in ten has two."""
    rng = random.Random(0)
    paths = [files.image(f"{at}.png", rng.randint(20, 70), rng.randint(20, 70), seed=at) for at in range(count + 1)]
    rows = [paths[at : at + 1 + (at % 10 == 9)] for at in range(count)]
    return [chat("<image>" * len(own), "b") | {"images": own} for own in rows]


def assert_own_ids(data, processor, rows):
    assert list(data.train_dataset["input_ids"]) == [
        own_output(processor, row)["input_ids"][0].tolist() for row in rows
    ]


@pytest.mark.parametrize("name", ["idefics3", "llava_next", "qwen2_vl", *["mistral3"] * HAS_TORCHVISION])
def test_sizes_alone_give_the_processors_ids(of, monkeypatch, name):
    rows, processor, calls = images_of_many_sizes(150), family(name).processor, []
    call = MediaProcessor.__call__
    monkeypatch.setattr(known_sizes, "_MAX_SIZES", 30)
    monkeypatch.setattr(MediaProcessor, "__call__", lambda *given, **keys: calls.append(1) or call(*given, **keys))
    assert_own_ids(of(name, rows), processor, rows)
    assert len(calls) < (160 if name == "mistral3" else 100)  # its own count is not used, so it is run for each size


@pytest.mark.parametrize("is_wrong", [lambda size: True, lambda size: 50 < size[0] < 70, None])
def test_a_count_that_is_wrong_or_missing_is_not_used(of, monkeypatch, is_wrong):
    rows, processor = images_of_many_sizes(40), family("llava_next").processor

    def count(self, image_sizes):
        counts = true_count(self, image_sizes)["num_image_tokens"]
        return {"num_image_tokens": [1 if is_wrong(size) else own for size, own in zip(image_sizes, counts)]}

    true_count = type(processor)._get_num_multimodal_tokens
    monkeypatch.setattr(type(processor), "_get_num_multimodal_tokens", is_wrong and count)
    assert_own_ids(data := of(processor, rows), processor, rows)
    assert ("miscounts tokens" in str(data.report)) == bool(is_wrong and not is_wrong((300, 300)))  # no probe shows it


class GoesByBrightness(transformers.LlavaProcessor):
    def replace_image_token(self, image_inputs, image_idx, **options):
        return self.image_token * (2 + int(image_inputs["pixel_values"][image_idx].mean() > 0))


def test_a_processor_that_goes_by_content_is_run_on_every_row(of):
    base = family("llava").processor
    processor = GoesByBrightness(base.image_processor, base.tokenizer, 8, chat_template=base.chat_template)
    for shade in ("white", "black"):
        Image.new("RGB", (20, 20), shade).save(f"{shade}.png")
    rows = [row_with("image", f"{shade}.png") for shade in ("white", "black") * 5]
    data = of(processor, rows)
    for row, served in zip(rows, data.train_dataset, strict=True):
        assert_same_tensors(data.collator([served]), own_output(processor, row))
    assert "10 processed slowly, since GoesByBrightness goes by more than the sizes" in str(data.report)


def test_a_file_that_changes_is_measured_again_and_never_served_stale(of):
    rows = [row_with("audio", files.wav("a.wav", files.tone(1, 16_000)))]
    before = of("qwen2_audio", rows).prepare()
    os.utime(files.wav("a.wav", files.tone(2, 16_000)), (0, 0))
    assert len(of("qwen2_audio", rows).train_dataset[0]["input_ids"]) == len(before.train_dataset[0]["input_ids"]) + 25
    with pytest.raises(DataError, match="25 tokens for its media, which now need 50"):
        before.collator(list(before.train_dataset))


@pytest.mark.parametrize(
    ("name", "of_output"),
    [
        ("cross_attention_mask", lambda output: [output["attention_mask"]]),
        ("mm_token_type_ids", lambda output: output["attention_mask"]),
    ],
)
def test_a_processor_whose_outputs_follow_the_text_is_refused(of, monkeypatch, name, of_output):
    processor = family("qwen2_vl").processor
    call = type(processor).__call__

    def with_more(self, **keys):
        output = call(self, **keys)
        return {**output, name: of_output(output)}

    monkeypatch.setattr(type(processor), "__call__", with_more)
    with pytest.raises(ConfigError, match=f"makes `{name}` from a row's text"):
        of(processor, [row_with("image", files.image("a.png"))]).prepare()


def test_a_processor_without_a_template_takes_the_recipes(of):
    own, rows = family("llava").processor, [row_with("image", files.image("a.png"))]
    processor = copy.copy(own)
    processor.chat_template = None
    data = of(processor, rows, chat_template=own.chat_template)
    assert_same_tensors(data.collator(list(data.train_dataset)), own_output(own, rows[0]))
