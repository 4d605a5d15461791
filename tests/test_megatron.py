import gzip
import json
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import sentencepiece
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tests.processes import command
from tests.samples import AWKWARD, WORDS, documents, first_ids, sentences, write_jsonl
from tuning_data import DataError
from tuning_data.store.megatron import Index, Writer

# Megatron decorates its kernels with `torch.jit.script`, which the newest torch lacks. Its reader uses none of them.
with warnings.catch_warnings(action="ignore"), mock.patch("torch.jit.script", lambda function: function, create=True):
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

TEXTS = sentences(60, words=[*WORDS, *AWKWARD, "<s>", "</s>"])
GPT2 = ("--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", "openai-community/gpt2")


def write_with_megatron(prefix, docs, dtype=np.uint16):
    """Each document is a list of sequences."""
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for sequences in docs:
        for ids in sequences:
            builder.add_item(torch.tensor(ids))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return prefix


def read_with_megatron(prefix):
    dataset = IndexedDataset(prefix)
    return [dataset[at].tolist() for at in range(len(dataset))]


def files(prefix):
    return [Path(prefix + ending).read_bytes() for ending in (".bin", ".idx")]


def convert(source, *flags):
    assert command("megatron", "--input", source, "--output-prefix", "o", *flags) == 0
    return read_with_megatron("o_text_document")


@pytest.mark.parametrize("workers", [1, 2])
def test_our_files_equal_megatrons_byte_for_byte(gpt2, workers):
    texts = [*sentences(14_000, words=WORDS + AWKWARD), "ends already<|endoftext|>"]
    convert(write_jsonl("a.jsonl", [{"text": text} for text in texts]), *GPT2, "--append-eod", "--workers", workers)
    expected = gpt2([text.removesuffix(gpt2.eos_token) + gpt2.eos_token for text in texts])["input_ids"]
    assert files("o_text_document") == files(write_with_megatron("theirs", [[ids] for ids in expected]))


@pytest.mark.parametrize(
    ("kind", "bos"), [(None, True), ("GPTSentencePieceTokenizer", False), ("SentencePieceTokenizer", False)]
)
def test_sentencepiece_models_give_their_own_ids(sentencepiece_model, fast_encoders, kind, bos):
    flags = ("--tokenizer-model", sentencepiece_model, "--append-eod", *(("--tokenizer-type", kind) if kind else ()))
    expected = sentencepiece.SentencePieceProcessor(str(sentencepiece_model)).encode(TEXTS, add_bos=bos, add_eos=True)
    assert convert(write_jsonl("a.jsonl", [{"text": text} for text in TEXTS]), *flags) == expected


def test_usual_special_tokens_and_one_eos(t5):
    Path("a.txt").write_text("one\n\ntwo\n")
    assert convert("a.txt", *GPT2[:3], "google-t5/t5-small", "--append-eod") == t5(["one", "two"])["input_ids"]


def test_input_kinds_limits_and_bad_lines(gpt2, capsys):
    lines = ['{"body": "one"}', "broken", '{"body": ""}', '{"other": 1}', '{"body": "two"}', '{"body": "three"}']
    Path("a.json.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    assert convert("a.json.gz", *GPT2, "--text-field", "body", "--max-docs", 2) == gpt2(["one", "two"])["input_ids"]
    output = capsys.readouterr()
    assert "without text: 2" in output.out and "1 bad lines" in output.err and "a.json.gz:2" in output.err
    assert convert("a.json.gz", *GPT2, "--input-format", "text") == gpt2(lines)["input_ids"]
    assert "body" in command("megatron", "--input", "a.json.gz", "--output-prefix", "none", *GPT2)
    assert not list(Path().glob("*none*"))


def test_json_keys_and_a_recipe(gpt2):
    write_jsonl("a.jsonl", [{"text": "one", "title": "two"}])
    assert convert("a.jsonl", *GPT2, "--json-keys", "text", "title") == [gpt2.encode("one")]
    assert read_with_megatron("o_title_document") == [gpt2.encode("two")]
    Path("r.yaml").write_text(json.dumps({"model": GPT2[3], "data": {"datasets": ["a.jsonl"]}}))
    assert command("megatron", "r.yaml", "--output-prefix", "r") == 0
    assert files("r_text_document") == files("o_text_document")


def test_added_tokens_never_wrap(gpt2):
    large = type(gpt2).from_pretrained(GPT2[3])
    large.add_tokens([f"<added{n}>" for n in range(15_400)])
    large.save_pretrained("large")
    assert convert(write_jsonl("a.jsonl", [{"text": "<added15399>"}]), *GPT2[:3], "large") == [[65656]]


def test_a_crash_leaves_the_earlier_pair_or_none(monkeypatch):
    convert(write_jsonl("a.jsonl", [{"text": "one"}]), *GPT2)
    before = files("o_text_document")
    monkeypatch.setattr(Writer, "add", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        convert(write_jsonl("a.jsonl", [{"text": "two"}]), *GPT2)
    assert files("o_text_document") == before and len(list(Path().iterdir())) == 3


def test_merging_equals_writing_all_at_once():
    docs = [[[1, 2]], [[3], [4, 5]], [[6]], [[7, 8, 9]], [[10]]]
    assert (
        command(
            "megatron",
            "--output-prefix",
            "m",
            "--merge",
            write_with_megatron("a", docs[:2]),
            write_with_megatron("b", docs[2:]),
        )
        == 0
    )
    assert files("m") == files(write_with_megatron("all", docs))
    assert "different types" in command(
        "megatron", "--output-prefix", "m", "--merge", "a", write_with_megatron("c", docs, np.int32)
    )


def test_pointers_do_not_overflow():
    with open("a.idx", "wb") as file:
        Index(np.dtype("<i4"), np.full(3, 400_000_000, np.int32), np.arange(4)).write(file)
    assert np.fromfile("a.idx", "<i8", 3, offset=34 + 12).tolist() == [0, 1_600_000_000, 3_200_000_000]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
@pytest.mark.parametrize("streaming", [False, True])
def test_we_read_megatrons_files_without_a_copy(make, dtype, streaming):
    prefix = write_with_megatron("a.b", [[[5, 6], [7, 2]], [[8, 9, 2]]], dtype)
    rows = make(prefix, stage="pt", max_length=16, streaming=streaming).train_dataset
    assert sorted(ids for ids, _ in documents(rows)) == [[5, 6, 7, 2], [8, 9, 2]]
    assert not list(Path().rglob("*.shard"))


def test_blends_mix_with_text_and_split(make, t5):
    for name, mark in (("a", 5), ("b", 6)):
        write_with_megatron(name, [[[mark] * 7 + [100 + n]] for n in range(300)])
    data = make(
        datasets=["0.3 a 0.5 b.bin", {"path": [{"text": "x " * 900}], "weight": 0.2, "eval_size": 0}],
        stage="pt",
        max_length=8,
        eval_size=10,
    )
    assert [own.share for own in data.report.datasets.values()] == pytest.approx([0.3, 0.5, 0.2], abs=0.005)
    assert not set(map(tuple, data.eval_dataset["a"]["input_ids"])) & set(map(tuple, data.train_dataset["input_ids"]))
    raw = make("a b", t5, stage="ul2", max_length=32).train_dataset["input_ids"]
    assert Counter(index for ids in raw for index in ids)[6] == 2100


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("a.bin", lambda data: data[:-2], "truncated"),
        ("a.idx", lambda data: data[:-8], "truncated"),
        ("a.idx", lambda data: b"nonsense" * 9, "not a Megatron index"),
        ("a.idx", lambda data: data[:17] + b"\7" + data[18:], "integer"),
        ("a.bin", lambda data: b"\xff" * len(data), "65535, beyond the tokenizer's vocabulary"),
        ("a.bin", None, "both"),
    ],
)
def test_a_bad_pair_says_so(make, file, damage, message):
    write_with_megatron("a", [[[1, 2, 3]], [[4, 5]]])
    Path(file).write_bytes(damage(Path(file).read_bytes())) if damage else Path(file).unlink()
    with pytest.raises(DataError, match=message):
        make("a", stage="pt").prepare()


@pytest.mark.parametrize("size", [3, 0.3])
def test_a_streamed_prefix_never_trains_on_its_held_out_documents(make, size):
    prefix = write_with_megatron("a", [[[number] * 4] for number in range(100, 130)])
    data = make(prefix, stage="pt", packing=False, streaming=True, eval_size=size)
    assert sorted(first_ids(data.eval_dataset) + first_ids(data.train_dataset)) == list(range(100, 130))


def test_inspect_tells_two_prefixes_apart(capsys):
    for prefix, first in (("a", 100), ("b", 200)):
        write_with_megatron(prefix, [[[number, 5, 6, 7]] for number in range(first, first + 5)])
    keys = "data.stage=pt", "data.eval_datasets=[b]", "data.cache_dir=cache"
    assert command("inspect", "a", *keys, "--model", "openai-community/gpt2", "--strict") == 0


def test_a_prefix_may_start_at_home(make, monkeypatch, tmp_path):
    write_with_megatron("a", [[[5, 6]]])
    monkeypatch.setenv("HOME", str(tmp_path))
    assert make("~/a", stage="pt").train_dataset["input_ids"] == [[5, 6]]


def test_a_recipes_keys_that_the_command_cannot_honour_are_named(capsys):
    recipe = {"model": "openai-community/gpt2", "data": {"datasets": ["a.jsonl"], "deduplicate": True}}
    Path("r.json").write_text(json.dumps(recipe))
    write_jsonl("a.jsonl", [{"text": "a"}] * 2)
    assert command("megatron", "r.json", "--output-prefix", "o") == 0
    assert "whatever these say: deduplicate" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (GPT2, "Give --input, --hf-dataset, --merge or a recipe"),
        (("--input", "a.jsonl"), "Give --tokenizer-model"),
        (("--input", "a.jsonl", "b.jsonl", *GPT2), "Unexpected argument 'b.jsonl'"),
        (("--input", "a.jsonl", "--tokenizer-model", "a.jsonl"), "pass --tokenizer-type HuggingFaceTokenizer"),
        (("r.yaml", "data.datasets.0.max_samples=1"), "writes whole files as they are"),
    ],
)
def test_a_mistaken_command_writes_nothing(words, message):
    write_jsonl("a.jsonl", [{"text": "one"}])
    Path("r.yaml").write_text(json.dumps({"model": GPT2[3], "data": {"datasets": ["a.jsonl"]}}))
    assert message in command("megatron", *words, "--output-prefix", "o")
    assert not list(Path().glob("*o_text*"))


def test_a_model_without_bos_or_eos_is_not_given_a_wrong_id():
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(50)), model_prefix="bare", vocab_size=40, bos_id=-1, eos_id=-1, minloglevel=2
    )
    source, model = write_jsonl("a.jsonl", [{"text": "river"}]), ("--tokenizer-model", "bare.model")
    words, without_bos = (
        ("megatron", "--input", source, "--output-prefix", "o"),
        ("--tokenizer-type", "GPTSentencePieceTokenizer"),
    )
    assert "has no BOS" in command(*words, *model)
    assert "--append-eod needs an EOS" in command(*words, *model, *without_bos, "--append-eod")
    assert convert(source, *model, *without_bos) == sentencepiece.SentencePieceProcessor("bare.model").encode(["river"])


def test_half_a_character_is_a_bad_line(gpt2, capsys):
    assert convert(write_jsonl("a.jsonl", [{"text": "é\ud83d"}, {"text": "é"}]), *GPT2) == [gpt2.encode("é")]
    assert "a.jsonl:1: `text` holds half of a character" in capsys.readouterr().err


def test_a_file_of_unknown_type_is_read_as_text(gpt2):
    Path("wiki.raw").write_text("one\ntwo\n")
    assert convert("wiki.raw", *GPT2) == gpt2(["one", "two"])["input_ids"]


def test_hf_dataset_wins_over_input_with_a_warning(gpt2, capsys):
    write_jsonl("local/train.jsonl", [{"text": "one"}])
    assert convert(write_jsonl("a.jsonl", [{"text": "two"}]), "--hf-dataset", "local", *GPT2) == [gpt2.encode("one")]
    assert "not --input" in capsys.readouterr().err


def test_an_id_past_a_gap_in_the_vocabulary_never_wraps():
    words = Tokenizer(models.WordLevel({"?": 0, "far": 70_000}, "?"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("gapped")
    source = write_jsonl("a.jsonl", [{"text": "far"}])
    assert "70000 does not fit" in command("megatron", "--input", source, "--output-prefix", "o", *GPT2[:3], "gapped")
    assert not list(Path().glob("*o_text*"))


def test_a_document_too_long_to_count_is_refused(make):
    with open("a.idx", "wb") as index, open("a.bin", "wb") as tokens:
        Index(np.dtype("u1"), np.full(2, 2**30, np.int32), np.array([0, 2])).write(index)
        tokens.truncate(2**31)  # sparse, so it takes no room
    with pytest.raises(DataError, match="over 2 billion tokens"):
        make("a", stage="pt").prepare()


def test_a_prefix_is_for_pt_and_ul2(make):
    with pytest.raises(DataError, match="fits the stages pt and ul2"):
        make(write_with_megatron("a", [[[5, 6]]])).prepare()


def test_a_saved_folder_notices_that_its_prefix_has_changed(make):
    make(write_with_megatron("a", [[[5, 6]]]), stage="pt", tokenized_path="saved").prepare()
    with pytest.raises(DataError, match=r"a\.bin of dataset 'a' is new or has changed"):
        make(write_with_megatron("a", [[[5, 7]]]), stage="pt", tokenized_path="saved").prepare()
