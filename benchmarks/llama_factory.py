"""LLaMA-Factory's preparation. It runs in that tool's own environment."""

import json
import time
from pathlib import Path

from llamafactory.data import get_dataset, get_template_and_fix_tokenizer
from llamafactory.hparams import get_train_args
from llamafactory.model import load_tokenizer


def prepare(file: str, tokenizer: str) -> dict[str, float]:
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    entry = {"file_name": file, "formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": tags}
    Path("dataset_info.json").write_text(json.dumps({"chat": entry}))
    keys = {"model_name_or_path": tokenizer, "stage": "sft", "do_train": True, "output_dir": "out", "use_cpu": True}
    keys |= {"dataset": "chat", "dataset_dir": ".", "template": "smollm2", "cutoff_len": 2048, "packing": True}
    keys |= {"preprocessing_num_workers": 2, "tokenized_path": "saved"}
    # The model's own wording, so that the tokens can be compared.
    keys["default_system"] = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    model, data, training, _, _ = get_train_args(keys)
    loaded = load_tokenizer(model)
    template = get_template_and_fix_tokenizer(loaded["tokenizer"], data)
    started = time.perf_counter()
    get_dataset(template, model, data, training, "sft", **loaded)
    return {"seconds": time.perf_counter() - started}
