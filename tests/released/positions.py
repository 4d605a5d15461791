"""Streams that are stopped several buffers in. `tests/formats/v<N>/positions` has what each version saved there.

Run as a script, on as many ranks as the cases have, this resumes them, and each rank writes what followed to
`<case>-<rank>.json`. With `--record`, it writes the samples that are missing, in today's version.
"""

import json
import os
import shutil
import sys
from itertools import chain, islice
from pathlib import Path

import torch
from accelerate import PartialState
from transformers import AutoTokenizer, Trainer

from tests.released.inputs import FORGETFUL, FORMATS, TOKENIZERS, digest, write_inputs
from tests.released.results import PT, UL2, WEIGHTED
from tests.samples import arguments, tiny_llama
from tuning_data import DataModule

STATE_KEY = "tuning_data_stream"
_FOLLOWING = 40  # batches that are compared; most cases begin another pass within them

_UNWEIGHTED = {"datasets": ["long.jsonl", "long.jsonl.gz", "small"]}
_BY_ROWS = PT | {"datasets": [{"path": "text.jsonl", "subsample": 0.5, "subsample_by": "rows"}]}
_SPOOLED = {"datasets": ["long.jsonl.gz", {"path": "array.json", "repeats": 1.5}, "table.parquet"]}
_PHASED = {
    "datasets": ["long.jsonl", "chats.jsonl"],
    "phases": [{"size": 90, "weights": {"long": 3, "chats": 1}}, {"size": 60, "weights": {"long": 1, "chats": 2}}],
    "stop": "all_exhausted",
}
# The recipe; who reads it; ranks; DataLoader workers; and the batches that each rank has had when it stops.
CASES = {
    "plain_file": ({"datasets": ["long.jsonl"], "eval_size": 0.1}, "loop", 1, 0, 115),
    "gzip": ({"datasets": ["long.jsonl.gz"]}, "loop", 1, 2, 117),
    "small_files": ({"datasets": ["small"]}, "loop", 1, 0, 27),
    "unweighted_mix": (_UNWEIGHTED | {"packing": True, "max_length": 200}, "loop", 1, 0, 61),
    "weighted_mix": ({"datasets": WEIGHTED, "stop": "all_exhausted", "mix_by": "tokens"}, "trainer", 1, 2, 51),
    "file_types": ({"datasets": ["array.json", "sheet.csv", "table.parquet"]}, "loop", 1, 0, 37),
    "row_for_each_reply": ({"datasets": ["traces.jsonl"], "chat_template": FORGETFUL}, "loop", 1, 0, 29),
    "subsample_by_rows": (_BY_ROWS, "loop", 1, 0, 25),
    "subsample_by_rows_trainer": (_BY_ROWS, "trainer", 1, 0, 25),
    "ul2": (UL2, "loop", 1, 0, 45),
    "dpo": ({"stage": "dpo", "datasets": ["pairs.jsonl"]}, "loop", 1, 0, 17),
    "tokenized_path": ({"datasets": ["chats.jsonl"], "tokenized_path": "saved"}, "loop", 1, 0, 31),
    "two_ranks": (_UNWEIGHTED, "loop", 2, 2, 75),
    "two_ranks_trainer": (_UNWEIGHTED, "trainer", 2, 2, 75),
    # Since version 2.
    "spooled_mix": (_SPOOLED | {"lanes": 3}, "loop", 1, 2, 61),
    "token_batches": (_SPOOLED | {"lanes": 2, "max_length": 128, "batch_tokens": 300}, "trainer", 1, 0, 25),
    "phases": (_PHASED | {"lanes": 2, "packing": True, "max_length": 200}, "loop", 1, 0, 25),
    "two_ranks_spooled": (_SPOOLED | {"lanes": 3, "packing": True, "max_length": 200}, "loop", 2, 0, 21),
}


def data_of(name, tokenizers):
    keys = {"streaming": True, "buffer_size": 16, "cache_dir": "cache"} | CASES[name][0]
    return DataModule(keys, tokenizers[keys.pop("tokenizer", "smol")])


def sample_of(name):
    files = FORMATS.glob(f"v*/positions/{name}.json")
    return next((json.loads(file.read_text()) for file in files), None)


def resumed(name, tokenizers, data=None):
    """The digests of this rank's next batches, and of those that followed when the sample was written."""
    _, reader, _, workers, done = CASES[name]
    sample, data = sample_of(name), data or data_of(name, tokenizers)
    if reader == "loop":
        loader = data.train_dataloader(2, num_workers=workers)
        loader.load_state_dict(sample["position"])
        batches = _next_batches(loader)
    else:
        checkpoint = Path(f"checkpoint-{name}-{_rank()}")
        checkpoint.mkdir()
        torch.save(_model(tokenizers).state_dict(), checkpoint / "pytorch_model.bin")
        state = {"global_step": done, "train_batch_size": 2, "stateful_callbacks": {STATE_KEY: sample["position"]}}
        state["stateful_callbacks"]["TrainerControl"] = {"args": {}, "attributes": {}}
        (checkpoint / "trainer_state.json").write_text(json.dumps(state))
        batches = _train(data, tokenizers, workers, done, str(checkpoint))
    return batches, sample["following"][_rank()].split()


def record(name, tokenizers):
    _, reader, ranks, workers, done = CASES[name]
    data = data_of(name, tokenizers)
    if reader == "loop":
        loader = data.train_dataloader(2, num_workers=workers)
        batches = iter(loader)
        assert len(list(islice(batches, done))) == done
        position, following = json.loads(json.dumps(loader.state_dict())), _next_batches(loader, batches)
    else:
        following = _train(data, tokenizers, workers, done)[done:]
        state = json.loads(Path(f"out/checkpoint-{done}/trainer_state.json").read_text())
        position = state["stateful_callbacks"][STATE_KEY]
    by_rank = [" ".join(following)] * ranks
    if ranks > 1:
        torch.distributed.all_gather_object(by_rank, by_rank[0])
    if not _rank():
        (folder := FORMATS / f"v{position['version']}" / "positions").mkdir(exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps({"position": position, "following": by_rank}) + "\n")
        shutil.rmtree("out", ignore_errors=True)


def _next_batches(loader, begun=None):
    batches = chain(begun or loader, loader, loader)
    return [digest(batch)[:6] for batch in islice(batches, _FOLLOWING)]


def _model(tokenizers):
    return tiny_llama(tokenizers["smol"])


def _train(data, tokenizers, workers, done, checkpoint=None):
    seen = []

    def note_and_skip(model, inputs, *_):
        seen.append(digest(inputs["input_ids"])[:6])
        return torch.zeros(())

    keys = {"per_device_train_batch_size": 2, "dataloader_num_workers": workers, "max_steps": done + _FOLLOWING}
    args = arguments(save_strategy="no" if checkpoint else "steps", save_steps=done, **keys)
    trainer = Trainer(**data.trainer_kwargs(_model(tokenizers), args))
    trainer.training_step = note_and_skip
    trainer.train(checkpoint)
    return seen


def _rank():
    return int(os.environ.get("RANK", 0))


if __name__ == "__main__":
    state = PartialState(cpu=True)
    if state.is_main_process:
        write_inputs()
    state.wait_for_everyone()
    tokenizers = {key: AutoTokenizer.from_pretrained(name) for key, name in TOKENIZERS.items()}
    for name in (name for name, case in CASES.items() if case[2] == state.num_processes):
        if "--record" in sys.argv:
            if not sample_of(name):
                record(name, tokenizers)
        else:
            Path(f"{name}-{_rank()}.json").write_text(json.dumps(resumed(name, tokenizers)))
