"""Two usual ways to a Megatron `.bin`. One is timed as a whole process, so this imports only what they need."""

import json
import multiprocessing
import time
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

_tokenizer: Any = None


def with_gigatoken(file: str, tokenizer: str) -> dict[str, Any]:
    import awkward
    import gigatoken

    own = AutoTokenizer.from_pretrained(tokenizer)
    documents = gigatoken.Tokenizer(own).encode_files(gigatoken.JsonlFileSource([file], field="text"))
    ids, ends = awkward.to_numpy(awkward.flatten(documents)), np.cumsum(awkward.to_numpy(awkward.num(documents)))
    np.insert(ids.astype(np.uint16), ends, own.eos_token_id).tofile("o_text_document.bin")
    ends.tofile("o_text_document.idx")
    return {}


def with_pool(file: str, tokenizer: str) -> dict[str, Any]:
    global _tokenizer
    _tokenizer, started = AutoTokenizer.from_pretrained(tokenizer), time.perf_counter()
    with Path(file).open() as lines, Path("o_text_document.bin").open("wb") as output, multiprocessing.Pool(2) as pool:
        output.writelines(pool.imap(_encode, lines, 32))
    return {"seconds": time.perf_counter() - started}


def _encode(line: str) -> bytes:
    return np.array([*_tokenizer.encode(json.loads(line)["text"]), _tokenizer.eos_token_id], np.uint16).tobytes()
