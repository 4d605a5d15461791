"""Recipes whose rows, splits, reports and batches must stay the same from release to release.

`python -m tests.released.results` prints their digests. Add those of a new recipe to `results.json`, and change an old
one only to correct a wrong result.
"""

import json
import os
import tempfile

from datasets.distributed import split_dataset_by_node
from transformers import AutoTokenizer

from tests.released.inputs import FORGETFUL, TOKENIZERS, digest, write_inputs
from tuning_data import DataModule

WEIGHTED = [{"path": "chats.jsonl", "weight": 3}, {"path": "more.jsonl", "weight": 2}]
TEXTS = [{"path": "text.jsonl", "weight": 2}, {"path": "lines.txt", "weight": 1}]
TRACES = {"datasets": ["traces.jsonl"], "chat_template": FORGETFUL}
PT = {"stage": "pt", "datasets": ["text.jsonl"], "max_length": 32}
UL2 = {"stage": "ul2", "datasets": ["text.jsonl"], "max_length": 32, "tokenizer": "t5"}

# These are run indexed, and then as streams.
_EITHER_WAY = {
    "sft": {"datasets": ["chats.jsonl"]},
    "sft cut": {"datasets": ["chats.jsonl"], "max_length": 56, "train_on": "all", "seed": 7},
    "sft dropped": {"datasets": ["bad.jsonl"], "max_length": 80, "overflow": "drop", "on_bad_row": "skip"},
    "sft packed": {"datasets": ["chats.jsonl"], "packing": True, "max_length": 200, "eval_size": 0.1},
    "sft count held out": {"datasets": ["chats.jsonl"], "eval_size": 9, "eval_datasets": ["more.jsonl"]},
    "sft merged": {"datasets": ["chats.jsonl", "more.jsonl"], "eval_size": 4, "merge_eval": True},
    "sft subsampled": {"datasets": [{"path": "chats.jsonl", "subsample": 0.4, "max_samples": 100}]},
    "sft traces": TRACES | {"eval_size": 3},
    "sft traces shared": TRACES | {"share_prefixes": True, "eval_size": 3},
    "sft traces shared and packed": TRACES | {"share_prefixes": True, "packing": True, "max_length": 400},
    "sft file types": {"datasets": ["array.json", "sheet.csv", "table.parquet", "small"]},
    "sft several shards": {"datasets": ["long.jsonl", "long.jsonl.gz"], "packing": True, "max_length": 256},
    "sft with text": {"datasets": ["more.jsonl", {"path": "text.jsonl", "max_length": 48}], "packing": True},
    "mix first exhausted": {"datasets": WEIGHTED},
    "mix all exhausted": {"datasets": WEIGHTED, "stop": "all_exhausted", "mix_by": "tokens", "packing": True},
    "mix every row once": {
        "datasets": WEIGHTED,
        "stop": "all_exhausted_without_replacement",
        "mix_by": "trained_tokens",
    },
    "pt": PT | {"eval_size": 0.1},
    "pt overlap": PT | {"overlap": 5, "bos_every_row": True, "isolate_documents": False},
    "pt best fit": PT | {"pack_documents": "best_fit", "datasets": TEXTS},
    "pt unpacked": PT | {"packing": False, "bos_every_row": True},
    "pt mixed": PT | {"datasets": TEXTS, "stop": "all_exhausted"},
    "pt megatron": PT | {"datasets": ["corpus"], "eval_size": 0.2},
    "seq2seq": {"datasets": ["more.jsonl", "sheet.csv"], "tokenizer": "t5", "max_length": 24, "eval_size": 3},
    "rm": {"stage": "rm", "datasets": ["pairs.jsonl", "margins.jsonl"], "max_length": 56},
    "dpo": {"stage": "dpo", "datasets": ["pairs.jsonl"], "max_length": 50, "eval_size": 5},
    "kto": {"stage": "kto", "datasets": ["pairs.jsonl"], "max_length": 50},
    "prompt": {"stage": "prompt", "datasets": ["prompts.jsonl", "more.jsonl"], "max_length": 70},
    "ul2": UL2 | {"eval_size": 4},
    "ul2 unpacked": UL2 | {"packing": False, "datasets": TEXTS, "ul2": {"denoisers": "nemo", "short_share": 0.2}},
    "ul2 decoder-only": UL2 | {"encoder_decoder": False, "max_length": 64},
}
_INDEXED_ONLY = {
    "sft deduplicated": {"datasets": [{"path": "chats.jsonl", "repeats": 1.5}], "deduplicate": True, "eval_size": 6},
    "sft drawn": {"datasets": [{"path": "chats.jsonl", "num_samples": 30}, "more.jsonl"], "mix": "interleave"},
    "sft token batches": {"datasets": ["chats.jsonl"], "max_length": 128, "batch_tokens": 400},
    "sft packed token batches": {"datasets": ["chats.jsonl"], "max_length": 128, "batch_tokens": 400, "packing": True},
    "pt rows subsampled": PT | {"datasets": [{"path": "text.jsonl", "subsample": 0.3, "subsample_by": "rows"}]},
}
_SAVED = "sft packed", "pt overlap", "seq2seq", "rm", "dpo", "prompt", "ul2"
_STREAM = {"streaming": True, "buffer_size": 16}

RECIPES = {
    **_EITHER_WAY,
    **_INDEXED_ONLY,
    **{f"{name}, streamed": keys | _STREAM for name, keys in _EITHER_WAY.items()},
    **{f"{name}, saved": _EITHER_WAY[name] | {"tokenized_path": name} for name in _SAVED},
    **{f"{name}, saved and streamed": _EITHER_WAY[name] | _STREAM | {"tokenized_path": name} for name in _SAVED[::2]},
}


def digests_of(keys, tokenizers):
    keys = {"cache_dir": "cache"} | keys
    data = DataModule(keys, tokenizers[keys.pop("tokenizer", "smol")])
    evaluation = data.eval_dataset if isinstance(data.eval_dataset, dict) else {"": data.eval_dataset or []}
    results = {"rows": list(data.train_dataset), "evaluation": {name: list(own) for name, own in evaluation.items()}}
    results["report"] = data.report.to_dict()
    del results["report"]["shared_tokens"], results["report"]["sharing_needs"]  # an estimate, which may improve
    assert results["report"].pop("phases") == []
    for own in (*results["report"]["datasets"].values(), *results["report"]["eval_datasets"].values()):
        del own["slow_paths"]  # speed may improve
    for own in results["report"]["datasets"].values():  # wording, and the cache's place, may change
        own["bad_rows"], own["rejected_file"] = [message.split(": ")[0] for message in own["bad_rows"]], None
    loader = data.train_dataloader(1 if "batch_tokens" in keys else 3)
    results["batches"] = [list(loader), list(loader)]
    if "streaming" in keys:
        results["lanes"] = [list(split_dataset_by_node(data.train_dataset, rank, 3)) for rank in range(3)]
    return {name: digest(value) for name, value in results.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_inputs()
        tokenizers = {key: AutoTokenizer.from_pretrained(name) for key, name in TOKENIZERS.items()}
        lines = (f"{json.dumps(name)}: {json.dumps(digests_of(keys, tokenizers))}" for name, keys in RECIPES.items())
        print("{", ",\n".join(lines), "}", sep="\n")
