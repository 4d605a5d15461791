"""What our side and the peers' side measure alike."""

import hashlib
import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import trl
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM


def tokenizer_with(name: str, template: str | None = None) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name)
    if template:
        tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja").read_text()
    return tokenizer


def tiny_model(tokenizer: Any) -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **sizes))


def arguments(kind: Any = trl.SFTConfig, **keys: Any) -> Any:
    on_cpu = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "dataloader_pin_memory": False}
    return kind("out", report_to=[], save_strategy="no", disable_tqdm=True, **on_cpu, **keys)


def digest_of(rows: Iterable[list[int]]) -> str:
    return hashlib.sha256(json.dumps(list(rows)).encode()).hexdigest()


def real_tokens(batch: dict[str, Any], pad_token_id: int) -> int:
    return int((batch["input_ids"].numpy() != pad_token_id).sum())


def loader_rate(loader: Iterable[dict[str, Any]], pad_token_id: int, tokens: int, passes: int = 1) -> dict[str, float]:
    """Tokens a second over about `tokens` of each pass, the wait for the first batch included."""
    started, total = time.perf_counter(), 0
    for _ in range(passes):
        stop = total + tokens
        for batch in loader:
            total += real_tokens(batch, pad_token_id)
            if total >= stop:
                break
    return {"rate": total / (time.perf_counter() - started)}


def training_rate(trainer: Any, pad_token_id: int) -> dict[str, float]:
    counts: list[int] = []
    trainer.model.model.register_forward_pre_hook(
        lambda _, __, batch: counts.append(real_tokens(batch, pad_token_id)), with_kwargs=True
    )
    seconds = trainer.train().metrics["train_runtime"]
    return {"rate": sum(counts) / seconds}


def synthetic_lengths(rows: int, seed: int) -> Any:
    return np.random.default_rng(seed).lognormal(5.4, 0.8, rows).clip(2, 2048).astype(np.int32)
