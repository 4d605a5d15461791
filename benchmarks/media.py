"""Conversations with images, under the processor and the architecture of Qwen's VL family."""

import json
import random
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import trl
from PIL import Image

from benchmarks.common import arguments, tokenizer_with
from benchmarks.corpus import write_jsonl
from tuning_data import DataModule
from tuning_data.hashing import digest

_MARKS = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
_BATCH_SIZE, _PACK_TOKENS = 16, 512


class ImagesOnly(transformers.Qwen3VLProcessor):
    """Its part for video needs torchvision."""

    def check_argument_for_proper_class(self, name: str, part: Any) -> type:
        return type(part)

    def to_dict(self) -> dict[str, Any]:
        return self.image_processor.to_dict()


def write_chats(folder: Path, texts: list[str], sizes: list[tuple[int, int]]) -> Path:
    """A JPEG of each size, with one to three short questions. Most replies are a sentence, and a few a paragraph."""
    rng, words, rows = random.Random(0), " ".join(texts[:2000]).split(), []
    # Smooth shapes with some grain, which compress about as a photograph does.
    shapes = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 60, 3), np.uint8)).resize((1600, 1600))
    grain = Image.effect_noise((1600, 1600), 64).convert("RGB")
    scene = Image.blend(shapes, grain, 0.12)

    def some(count: float) -> str:
        return " ".join(words[(start := rng.randrange(len(words) - 100)) : start + min(round(count) + 1, 100)])

    folder.mkdir(parents=True, exist_ok=True)
    for number, (width, height) in enumerate(sizes):
        left, top = rng.randrange(1600 - width), rng.randrange(1600 - height)
        scene.crop((left, top, left + width, top + height)).save(path := folder / f"{number}.jpg", quality=85)
        turns = [
            (some(rng.uniform(3, 10)), some(rng.lognormvariate(2.3, 0.9))) for _ in range(rng.choice((1, 1, 2, 3)))
        ]
        messages = [
            {"role": role, "content": text} for turn in turns for role, text in zip(("user", "assistant"), turn)
        ]
        messages[0]["content"] = "<image>" + messages[0]["content"]
        rows.append({"messages": messages, "images": [str(path)]})
    write_jsonl(folder / "rows.jsonl", rows)
    return folder / "rows.jsonl"


def prepare(file: str, tokenizer: str) -> dict[str, Any]:
    processor, started = _processor(tokenizer), time.perf_counter()
    data = DataModule({"datasets": [file], "cache_dir": "cache", "max_length": 4096}, processor.tokenizer, processor)
    dataset = data.train_dataset
    return {"seconds": time.perf_counter() - started, "ids": digest(list(dataset["input_ids"]))}


def process_each(file: str, tokenizer: str) -> dict[str, Any]:
    processor, started, ids = _processor(tokenizer), time.perf_counter(), []
    for row in map(json.loads, Path(file).read_text().splitlines()):
        first, *others = row["messages"]
        text = {"type": "text", "text": first["content"].removeprefix("<image>")}
        messages = [first | {"content": [{"type": "image", "path": row["images"][0]}, text]}, *others]
        ids.append(processor.apply_chat_template(messages, tokenize=True)[0])
    return {"seconds": time.perf_counter() - started, "ids": digest(ids)}


def train(file: str, tokenizer: str, packing: bool) -> dict[str, float]:
    """One epoch, of about as many steps either way. Decoding the images is included."""
    processor = _processor(tokenizer)
    keys = {"datasets": [file], "cache_dir": "cache", "packing": packing, "max_length": _PACK_TOKENS}
    data = DataModule(keys, processor.tokenizer, processor)
    (report,) = data.report.datasets.values()
    size = round(len(data.train_dataset) * _BATCH_SIZE / report.rows_kept)
    kwargs = data.trainer_kwargs(_model(processor), arguments(num_train_epochs=1, per_device_train_batch_size=size))
    computed: list[int] = []
    kwargs["model"].get_input_embeddings().register_forward_pre_hook(lambda _, ids: computed.append(ids[0].numel()))
    trainer = trl.SFTTrainer(**kwargs)
    computed.clear()
    return {"seconds": trainer.train().metrics["train_runtime"], "tokens": sum(computed)}


def _processor(tokenizer: str) -> Any:
    own = tokenizer_with(tokenizer, "qwen3_vl")
    own.add_tokens(list(_MARKS), special_tokens=True)
    images = transformers.Qwen2VLImageProcessorPil(patch_size=16)
    return ImagesOnly(images, own, None, chat_template=own.chat_template)


def _model(processor: Any) -> Any:
    """As in the family's 8B model, the tower has about a quarter of the decoder's width."""
    torch.manual_seed(0)
    text = {
        "hidden_size": 384,
        "intermediate_size": 1024,
        "num_hidden_layers": 4,
        "vocab_size": len(processor.tokenizer),
    }
    text |= {"num_attention_heads": 6, "num_key_value_heads": 6, "head_dim": 64}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}}
    tower = {"hidden_size": 96, "intermediate_size": 384, "depth": 3, "num_heads": 2, "out_hidden_size": 384}
    names = (f"{name}_token_id" for name in ("vision_start", "vision_end", "image", "video"))
    ids = dict(zip(names, processor.tokenizer.convert_tokens_to_ids(list(_MARKS))))
    config = transformers.Qwen3VLConfig(
        text_config=text, vision_config=tower | {"deepstack_visual_indexes": [1]}, **ids
    )
    return transformers.Qwen3VLForConditionalGeneration(config)
