"""The files that pinned recipes read. Changing a byte here changes every pinned result."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

FORMATS = Path(__file__).parent.parent / "formats"
TOKENIZERS = {"smol": "HuggingFaceTB/SmolLM2-135M-Instruct", "t5": "google-t5/t5-small"}
# Like Qwen3's, it shows a reply's reasoning only until the next question.
FORGETFUL = (
    "{% set ns = namespace(last=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.index > ns.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_WORDS = "tide harbour lamp engine letter quietly seven blue opens under nobody reads é 日本 42".split()  # noqa: SIM905


def _text(*seed, longest=14):
    """By a hash, as no library promises that its random numbers will stay the same."""
    numbers = [xxhash.xxh3_64_intdigest(repr((seed, at)).encode()) for at in range(longest + 1)]
    return " ".join(_WORDS[number % len(_WORDS)] for number in numbers[: 2 + numbers[-1] % (longest - 1)])


def _turn(role, *seed, **more):
    return {"role": role, "content": _text(role, *seed), **more}


def _chat(*seed):
    turns = range(1 + seed[-1] % 3)
    return {"messages": [_turn(role, *seed, turn) for turn in turns for role in ("user", "assistant")]}


def _trace(number):
    roles = "user", "assistant", "tool", "assistant", "user", "assistant"
    thinks = {"assistant": {"reasoning_content": _text("thought", number)}}
    return {"messages": [_turn(role, number, at, **thinks.get(role, {})) for at, role in enumerate(roles)]}


def _pair(number):
    sides = {side: [_turn("assistant", side * bool(number % 11), number)] for side in ("chosen", "rejected")}
    return {"prompt": [_turn("user", "pair", number)], **sides}


def _write(path, rows, width=0):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes("".join(json.dumps(row).ljust(width) + "\n" for row in rows).encode())


def write_inputs():
    """Into the working directory."""
    _write("chats.jsonl", [_chat("a", number % 110) for number in range(120)])
    _write("more.jsonl", [_chat("b", number) for number in range(45)])
    _write("bad.jsonl", [_chat("c", number) if number % 7 else {"other": 1} for number in range(40)])
    _write("traces.jsonl", map(_trace, range(40)))
    _write("pairs.jsonl", map(_pair, range(50)))
    _write("margins.jsonl", [_pair(number) | {"margin": number / 4} for number in range(20)])
    _write("prompts.jsonl", [{"prompt": [_turn("user", n)], "answer": n, "tests": {"a": 0.3}} for n in range(40)])
    _write("text.jsonl", [{"text": _text("document", number, longest=90)} for number in range(70)])
    # Spaces after each row make these two files three shards long.
    _write("long.jsonl", [_chat("d", number) for number in range(300)], width=16_000)
    shutil.copy(FORMATS / "v1" / "long.jsonl.gz", ".")
    for number in range(40):
        _write(f"small/{number:02}.jsonl", [_chat("e", number, row) for row in range(1 + number % 4)])
    Path("array.json").write_text(json.dumps([_chat("f", number) for number in range(30)], indent=1))
    Path("lines.txt").write_text("".join(_text("line", number, longest=40) + "\n" for number in range(50)), "utf-8")
    with open("sheet.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("prompt", "completion"), *((_text("q", n), _text("a", n)) for n in range(40))])
    pq.write_table(pa.Table.from_pylist([_chat("g", number) for number in range(60)]), "table.parquet", 16)
    _write_megatron("corpus", [[100 + number] * (3 + number * 7 % 50) for number in range(60)])


def _write_megatron(prefix, documents):
    lengths = np.array(list(map(len, documents)), "<i4")
    header = b"MMIDIDX\0\0" + np.array((1, 8, len(lengths), len(lengths) + 1), "<u8, u1, <u8, <u8").tobytes()
    pointers, boundaries = 2 * (np.cumsum(lengths, dtype="<i8") - lengths), np.arange(len(lengths) + 1, dtype="<i8")
    Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + pointers.tobytes() + boundaries.tobytes())
    np.concatenate(documents).astype("<u2").tofile(f"{prefix}.bin")


def digest(value):
    """Of rows, batches or a report."""
    text = json.dumps(value, sort_keys=True, default=lambda array: array.tolist())
    return xxhash.xxh3_64_hexdigest(text.encode())
