"""Rows, models and readers of results that tests share."""

import json
import random
from itertools import groupby
from pathlib import Path

import torch
import trl
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
    TrainingArguments,
)

ROOT = Path(__file__).parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = Path(trl.__file__).parent / "chat_templates"
STOCK = sorted(path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training"))
WORDS = (  # noqa: SIM905
    "the a note river stone quietly opens under seven blue lamps while nobody reads tomorrow's long letter about "
    "unbelievable harbours and 42 small engines"
).split()
AWKWARD = ["é", "日本語", "🙂", "\n\n", "  ", "\t", "cafe\u0301", "<b>", "'", '"', "\\", "\x04", "▁", "\x1f", "\u00a0"]


def sentence(rng, low=3, high=12, words=WORDS):
    return " ".join(rng.choices(words, k=rng.randint(low, high)))


def sentences(count, seed=0, **options):
    rng = random.Random(seed)
    return [sentence(rng, **options) for _ in range(count)]


def user(content, **more):
    return {"role": "user", "content": content, **more}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def chat(*texts):
    return {"messages": [(reply if at % 2 else user)(text) for at, text in enumerate(texts)]}


def chats(count, seed=0, **options):
    """Each is different, and its first reply starts with its number."""
    rng = random.Random(seed)
    rows = [[sentence(rng, **options) for _ in range(2 * rng.randint(1, 3))] for _ in range(count)]
    return [chat(first, f"{number} {second}", *rest) for number, (first, second, *rest) in enumerate(rows)]


def numbered(count, length=4, first=100):
    """Pretokenized rows that their first id identifies."""
    return [{"input_ids": [first + number] * length} for number in range(count)]


def first_ids(rows):
    return [int(row["input_ids"][0]) for row in rows]


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def write_jsonl(path, rows):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def trained(tokenizer, row):
    """The text of each trained stretch."""
    runs = groupby(row["labels"], key=lambda label: label != -100)
    return [tokenizer.decode(list(run)) for is_trained, run in runs if is_trained]


def documents(dataset):
    """The ids and labels of each document of packed or unpacked rows."""
    found = []
    for row in dataset:
        start = 0
        for length in row.get("seq_lengths") or [len(row["input_ids"])]:
            found.append((row["input_ids"][start : start + length], row["labels"][start : start + length]))
            start += length
    return found


def tiny_llama(tokenizer, kind=LlamaForCausalLM, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    # Large weights make attention matter, so that a leak shows.
    more = {"initializer_range": 0.3, "tie_word_embeddings": True, "max_position_embeddings": 4096}
    return kind(LlamaConfig(vocab_size=len(tokenizer), **sizes, **more, **options))


def tiny(model_type, **more):
    """For the `llama2` tokenizer."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 420, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 32, "pad_token_id": 0}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | more))


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def answer(model, tokenizer, question, **options):
    """The greedy reply, through the token that the model stopped at."""
    prompt = tokenizer.apply_chat_template([user(question)], add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt.to(model.device), max_new_tokens=20, do_sample=False, **options)[0]
    return tokenizer.decode(ids[prompt["input_ids"].shape[1] :]).strip()


def tiny_t5(tokenizer):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    return T5ForConditionalGeneration(
        T5Config(vocab_size=len(tokenizer), **sizes, dropout_rate=0.0, decoder_start_token_id=0)
    )


def arguments(kind=TrainingArguments, **options):
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "dataloader_pin_memory": False}
    return kind(**{"output_dir": "out", "use_cpu": True, "bf16": False, **quiet, **options})
