"""The benchmark's files, cut from Debian's kernel and Python manuals and a dictionary.

No passage is reused within a file, because repeating a small file would flatter any tokenizer that caches.
"""

import gzip
import json
import random
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

PACKAGES = ["dict-gcide", "linux-doc-6.1", "python3.11-doc"]


def documents() -> list[str]:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        subprocess.run(["apt-get", "download", "-qq", *PACKAGES], cwd=root, check=True)
        for package in root.glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, root], check=True)
        manuals = sorted(path for path in root.glob("usr/share/doc/**/_sources/**/*.txt") if path.is_file())
        dictionary = gzip.decompress((root / "usr/share/dictd/gcide.dict.dz").read_bytes()).decode(errors="replace")
        pages = [dictionary[start : start + 4000] for start in range(0, len(dictionary), 4000)]
        return [path.read_text("utf-8", errors="replace") for path in manuals] + pages


def conversations(texts: list[str], rng: random.Random) -> Iterator[dict]:
    paragraphs = [part.strip() for text in texts for part in text.split("\n\n") if len(part.strip()) > 20][::-1]
    while len(paragraphs) >= 16:  # enough for the longest conversation
        messages = []
        for _ in range(rng.choice([1, 1, 1, 2, 2, 3, 4])):
            messages.append({"role": "user", "content": paragraphs.pop()})
            reply = "\n\n".join(paragraphs.pop() for _ in range(rng.randint(1, 3)))
            messages.append({"role": "assistant", "content": reply})
        yield {"messages": messages}


def write_jsonl(path: Path, rows: Iterable[dict]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def with_tool_call(row: dict, number: int) -> dict:
    """The first reply is preceded by a call and its result."""
    question, *rest = row["messages"]
    name = f"look_up_{number % 50}"
    schema = {"type": "object", "properties": {"query": {"type": "string"}, "limit": {"type": "integer"}}}
    call = {"name": name, "arguments": {"query": question["content"][:40], "limit": number % 9}}
    calling = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]}
    tool = {"type": "function", "function": {"name": name, "description": "Search the manual.", "parameters": schema}}
    messages = [question, calling, {"role": "tool", "content": f"Found {number} pages."}, *rest]
    return {"messages": messages, "tools": json.dumps([tool])}


def exam(texts: list[str], rng: random.Random) -> Iterator[dict]:
    """14,000 questions with four choices, about the size of a large benchmark. One in 50 is a quote from the texts.

    The others are made of the texts' own pairs of words, so that they begin like a quote often.
    """
    pages = [words for text in texts if len(words := text.split()) > 100]

    def run(length: int) -> str:
        words = rng.choice(pages)
        return " ".join(words[(start := rng.randrange(len(words) - length)) : start + length])

    def text(words: int) -> str:
        return " ".join(run(2) for _ in range(words // 2))

    for number in range(14_000):
        question = text(rng.randint(10, 80)) if number % 50 else run(45)
        yield {"question": question, "choices": [text(rng.randint(2, 14)) for _ in range(4)], "answer": number % 4}


def traces(texts: Iterable[str], rng: random.Random) -> Iterator[dict]:
    """An agent's work: a system prompt of 400 words, and four questions with one to three reasoned calls each."""
    words = (word for text in texts for word in text.split() if word.isalpha())

    def text(count: int) -> str:
        return " ".join(islice(words, count))

    def reply(content: str, **more: list) -> dict:
        return {"role": "assistant", "content": content, "reasoning_content": text(40), **more}

    schema = {"type": "object", "properties": {"query": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "search", "description": text(12), "parameters": schema}}]
    system = {"role": "system", "content": text(400)}
    while True:
        messages = [system]
        for _ in range(4):
            messages.append({"role": "user", "content": text(20)})
            for _ in range(rng.randint(1, 3)):
                call = {"type": "function", "function": {"name": "search", "arguments": {"query": text(4)}}}
                messages += [reply("", tool_calls=[call]), {"role": "tool", "content": text(60)}]
            messages.append(reply(text(30)))
        yield {"messages": messages, "tools": tools}


def varied_traces(texts: Iterable[str], rng: random.Random) -> Iterator[dict]:
    """Agents' work as it is logged: each trace has its own tools, argument names, and numbers of turns and calls."""
    words = (word for text in texts for word in text.split())

    def text(fewest: int, most: int) -> str:
        return " ".join(islice(words, rng.randint(fewest, most)))

    def name() -> str:
        return "_".join(islice(filter(str.isalpha, words), 2)).lower()

    def tool() -> dict:
        kinds = rng.choices(["string", "integer", "boolean", "array"], [4, 2, 1, 1], k=rng.randint(1, 4))
        properties = {name(): {"type": kind, "description": text(2, 6)} for kind in kinds}
        schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
        return {"type": "function", "function": {"name": name(), "description": text(4, 14), "parameters": schema}}

    def call(function: dict) -> dict:
        values = {"string": text(1, 6), "integer": rng.randrange(1000), "boolean": True, "array": text(1, 4).split()}
        arguments = {key: values[each["type"]] for key, each in function["parameters"]["properties"].items()}
        own = {"name": function["name"], "arguments": json.dumps(arguments)}
        return {"id": f"call_{rng.getrandbits(48):x}", "type": "function", "function": own}

    while True:
        tools = [tool() for _ in range(rng.randint(1, 6))]
        messages = [{"role": "system", "content": text(10, 40)}] * rng.randint(0, 1)
        for _ in range(rng.randint(1, 4)):
            messages.append({"role": "user", "content": text(5, 25)})
            for _ in range(rng.randint(0, 3)):
                calls = [call(rng.choice(tools)["function"]) for _ in range(rng.choice([1, 1, 1, 2, 3]))]
                messages.append({"role": "assistant", "content": rng.choice(["", text(5, 20)]), "tool_calls": calls})
                messages += [{"role": "tool", "tool_call_id": each["id"], "content": text(5, 35)} for each in calls]
            messages.append({"role": "assistant", "content": text(8, 40)})
        yield {"messages": messages, "tools": tools}


def train_small_tokenizer(texts: Iterable[str], like: str, folder: Path) -> None:
    """Of 4,096 tokens, with the template and the special tokens of the one that it is `like`."""
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(like).train_new_from_iterator(texts, 4096, show_progress=False).save_pretrained(
        folder
    )


def build(folder: Path) -> None:
    """Write whatever is missing. The first time, it needs `apt-get update` to have been run."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "chat.jsonl").exists():
        rng, texts = random.Random(0), documents()
        rng.shuffle(texts)
        write_jsonl(folder / "pt.jsonl", ({"text": text} for text in texts))
        write_jsonl(folder / "chat.jsonl", conversations(texts, rng))
    if (folder / "llama2").exists():
        return
    rows = list(map(json.loads, (folder / "chat.jsonl").read_text().splitlines()))
    write_jsonl(folder / "chat_5k.jsonl", rows[:5000])
    write_jsonl(folder / "chat_30k.jsonl", rows[:30_000])
    write_jsonl(folder / "tools.jsonl", map(with_tool_call, rows[:40_000], range(40_000)))
    # The copy's number makes each shard new to the cache.
    write_jsonl(folder / "chat_x10.jsonl", (row | {"copy": copy} for copy in range(10) for row in rows))
    train_sentencepiece((message["content"] for row in rows[::8] for message in row["messages"]), folder / "llama2")


def train_sentencepiece(texts: Iterator[str], folder: Path) -> None:
    """A tokenizer of Llama 2's kind: BPE with byte fallback, which adds BOS."""
    import sentencepiece
    from transformers import LlamaTokenizer

    with tempfile.TemporaryDirectory() as scratch:
        options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 16_000, "minloglevel": 2}
        verbatim = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
        lines = islice((line for text in texts for line in text.splitlines()), 200_000)
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_prefix=f"{scratch}/tokenizer", **options, **verbatim
        )
        LlamaTokenizer.from_pretrained(scratch, add_bos_token=True).save_pretrained(folder)
