"""Small configs of the other tools, over the files that `conftest.py` writes."""

END = "<|im_end|>"
REGISTRY = {
    "plain": {"file_name": "alpaca.jsonl"},
    "narrow": {"file_name": "alpaca.jsonl", "columns": {"prompt": "instruction", "response": "output"}},
    "tagged": {
        "file_name": "talk.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "log"},
        "tags": {"role_tag": "who", "content_tag": "said", "user_tag": "me", "assistant_tag": "it"},
    },
    "pairs": {
        "file_name": "pairs.jsonl",
        "ranking": True,
        "columns": {"prompt": "question", "chosen": "chosen", "rejected": "rejected"},
    },
    "far": {"hf_hub_url": "set", "subset": "en", "split": "dev", "folder": "f", "num_samples": 5},
}


def texts(tokenizer, data):
    return [tokenizer.decode(ids) for ids in data.train_dataset["input_ids"]]


def fms(*handlers, **entry):
    steps = [{"name": name, "arguments": {"remove_columns": "all", "fn_kwargs": keys}} for name, keys in handlers]
    return {"datasets": [{"name": "d", "data_paths": ["data/alpaca.jsonl"], "data_handlers": steps, **entry}]}


MASKING = "tokenize_and_apply_input_masking", {"input_column_name": "instruction", "output_column_name": "output"}


def axolotl(path="data/alpaca.jsonl", top=None, **entry):
    return {"base_model": "m", "datasets": [{"path": path, **entry}], **(top or {})}


def qlora_pipe(kind, path, **more):
    return {"dataset_type": kind, "dataset_path": path, "sequence_len": 5, **more}
