"""Conversations with media, and what a processor itself makes of them."""

import random
import re

import torch
from PIL import Image

from tests.media import files
from tests.samples import chat, sentence

SIZES = (40, 30), (16, 48), (64, 16), (24, 24)


def mixed_chats(count, kinds=("image",), seed=0):
    """Every third has text alone. The others have one or two files, in the first or the second question."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        texts, columns = [sentence(rng, 1, 3) for _ in range(2 * rng.randint(1, 2))], {}
        for at in range(number % 3):
            kind, question = kinds[(number // 3 + at) % len(kinds)], min(2 * at, len(texts) - 2)
            texts[question] += f"<{kind}>"
            columns.setdefault(f"{kind}s", []).append(_file(kind, f"{seed}_{number}_{at}", rng))
        rows.append(chat(*texts) | columns)
    return rows


def _file(kind, name, rng):
    if kind == "audio":
        return files.wav(f"{name}.wav", files.tone(rng.uniform(0.3, 0.9), 16_000, rng.randint(100, 900)))
    if kind == "video":
        return files.video(f"{name}.mp4", frames=rng.choice((8, 12)), seed=rng.randrange(99))
    return files.image(f"{name}.png", *rng.choice(SIZES), seed=rng.randrange(99))


def own_output(processor, row):
    """By the processor's `apply_chat_template`, which is given each file decoded whole."""
    remaining = {kind: iter(row.get(f"{kind}s", ())) for kind in ("image", "audio", "video")}
    messages, metadata = [], []
    for message in row["messages"]:
        parts = []
        for at, piece in enumerate(re.split("<(image|audio|video)>", message["content"])):
            if at % 2:
                parts.append({"type": piece, piece: _decoded(piece, next(remaining[piece]), metadata)})
            elif piece:
                parts.append({"type": "text", "text": piece})
        messages.append(message | {"content": parts})
    options = {"video_metadata": metadata} if metadata else {}
    return processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=options
    )


def _decoded(kind, path, metadata):
    if kind == "image":
        return Image.open(path)
    if kind == "audio":
        return files.samples_of(path)
    frames = files.all_frames(path)
    height, width = frames.shape[1:3]
    metadata.append(
        {"total_num_frames": len(frames), "fps": 4.0, "duration": len(frames) / 4, "height": height, "width": width}
        | {"frames_indices": list(range(len(frames)))}
    )
    return frames


def assert_same_tensors(batch, expected):
    assert batch.keys() - {"labels"} == expected.keys()
    for name, own in expected.items():
        assert torch.equal(torch.as_tensor(batch[name]), torch.as_tensor(own)), name


def summed_loss(model, batches):
    """It leaves its gradient in the model."""
    model.zero_grad()
    total = 0
    for batch in batches:
        logits = model(**{name: own for name, own in batch.items() if name != "labels"}).logits
        labels = batch["labels"][:, 1:].flatten()
        total += torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels, reduction="sum")
    total.backward()
    return total.item()


def gradient_of(model):
    """As one vector, also of sharded weights."""
    gradients = [torch.zeros(each.shape) if each.grad is None else each.grad for each in model.parameters()]
    return torch.cat([(each.full_tensor() if hasattr(each, "full_tensor") else each).flatten() for each in gradients])
