# ruff: noqa: E402 - the settings must precede the imports
import gc
import os
from pathlib import Path

gc.set_threshold(100_000)  # at the usual one, the imports below would be walked again and again
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the other cores have tests of their own
os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps Ray on loopback, on any system
# For each new interpreter. Without the root, the server behind `Fork` would silently preload nothing.
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, [Path(__file__).parent.parent, Path(__file__).parent / "startup"]))

import copy
import json
import pickle
import re
import shutil

import pytest
import sentencepiece
import torch
from transformers import AutoConfig, AutoTokenizer, LlamaTokenizer

from tests.samples import SMOL, STOCK, saved, sentences, template, tiny, tiny_llama
from tuning_data import DataModule
from tuning_data.encode.tokenizer import fast


def pytest_runtest_setup(item):
    # Each training run starts with a full collection, which would walk all that was imported or cached before it.
    gc.collect()
    gc.freeze()
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def smol():
    """Cache keys hold a tokenizer's JSON, and writing it takes longer than most tests. It is kept until it changes."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    backend, written = tokenizer.backend_tokenizer, {}
    write = backend.to_str

    def to_str(pretty=False):
        steps = backend.normalizer, backend.pre_tokenizer, backend.post_processor, backend.decoder
        settings = backend.truncation, backend.padding, backend.get_added_tokens_decoder(), pretty
        state = pickle.dumps(steps), repr(settings)
        if state not in written:
            written[state] = write(pretty)
        return written[state]

    backend.to_str = to_str  # a deep copy does not take this along
    yield tokenizer
    assert to_str() == write(), "A test changed the vocabulary or the merges that all tests share."


@pytest.fixture(scope="session")
def smol_folder(tmp_path_factory):
    """For `--model`, where no weights are needed. By its name, each command would ask the Hub about every file."""
    parts = AutoConfig.from_pretrained(SMOL), AutoTokenizer.from_pretrained(SMOL)
    return saved(tmp_path_factory.mktemp("smol"), *parts)


@pytest.fixture(scope="session")
def small_smol(tmp_path_factory, smol_folder):
    """With only the commonest tokens. All 49,152 make logits slow, and TRL takes seconds to hash them for each map."""
    folder = shutil.copytree(smol_folder, tmp_path_factory.mktemp("small_smol"), dirs_exist_ok=True)
    description = json.loads((folder / "tokenizer.json").read_bytes())
    bpe = description["model"]
    bpe["vocab"] = {token: index for token, index in bpe["vocab"].items() if index < 4096}
    bpe["merges"] = [pair for pair in bpe["merges"] if {*pair, "".join(pair)} <= bpe["vocab"].keys()]
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="session")
def gpt2():
    return AutoTokenizer.from_pretrained("openai-community/gpt2")


@pytest.fixture(scope="session")
def t5():
    return AutoTokenizer.from_pretrained("google-t5/t5-small")


@pytest.fixture(scope="session")
def sentencepiece_model(tmp_path_factory):
    """Of Llama 2's kind: BPE with byte fallback, a space put before the text, and spaces merged into words."""
    prefix = tmp_path_factory.mktemp("sentencepiece") / "tokenizer"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(500)),
        model_prefix=str(prefix),
        vocab_size=420,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return prefix.with_suffix(".model")


@pytest.fixture(scope="session")
def llama2(sentencepiece_model):
    return LlamaTokenizer.from_pretrained(sentencepiece_model.parent, add_bos_token=True)


@pytest.fixture(scope="session")
def tagged(llama2):
    """A BOS-adding SentencePiece tokenizer that has the stock templates' tags as tokens."""
    tokenizer = copy.deepcopy(llama2)
    tag = r"<[|｜][^<>\s'\"]+>|<[a-z_]+\|>|</?(?:think|tool_call|arg_\w+)>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
    tokenizer.add_tokens(sorted({found for name in STOCK for found in re.findall(tag, template(name))}))
    return tokenizer


@pytest.fixture(scope="session", params=STOCK)
def stock_name(request):
    """The scope makes pytest run a template's tests together, while its compiled forms are still cached."""
    return request.param


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, small_smol):
    return saved(tmp_path_factory.mktemp("model"), tiny_llama(small_smol), small_smol)


@pytest.fixture(scope="session")
def base_folder(tmp_path_factory, llama2):
    """A model that was never taught to chat: it has no template, and no tokens for turns."""
    return saved(tmp_path_factory.mktemp("base"), tiny("llama", hidden_size=64, initializer_range=0.3), llama2)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def make(tmp_path, smol):
    """A DataModule over one dataset (rows, a path or an entry), or over `datasets=`."""

    def make(dataset=None, tokenizer=smol, processor=None, **config):
        datasets = {} if dataset is None else {"datasets": [dataset]}
        return DataModule({"cache_dir": tmp_path / "cache", **datasets, **config}, tokenizer, processor)

    return make


@pytest.fixture
def fast_encoders(monkeypatch):
    """Small data is usually left to the user's tokenizer."""
    monkeypatch.setattr(fast, "WORTH_LOADING_CHARS", 0)


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr("tuning_data.read.shards.SHARD_BYTES", 1024)
