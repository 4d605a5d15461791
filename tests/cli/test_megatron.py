import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from tokenizers import Tokenizer, models
from transformers import GPT2Config, PreTrainedTokenizerFast

from tests.megatron_core import read_with_megatron, write_with_megatron
from tests.processes import command
from tests.samples import AWKWARD, WORDS, saved, sentences, write_jsonl
from tuning_data.store.megatron import Writer

TEXTS = sentences(60, words=[*WORDS, *AWKWARD, "<s>", "</s>"])
GPT2 = ("--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", "../gpt2")


@pytest.fixture(scope="module", autouse=True)
def gpt2_folder(tmp_path_factory, gpt2):
    """Beside each test's own folder. By its name, each command would ask the Hub about every file."""
    saved(tmp_path_factory.getbasetemp() / "gpt2", GPT2Config(), gpt2)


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


def test_inspect_tells_two_prefixes_apart(capsys):
    for prefix, first in (("a", 100), ("b", 200)):
        write_with_megatron(prefix, [[[number, 5, 6, 7]] for number in range(first, first + 5)])
    keys = "data.stage=pt", "data.eval_datasets=[b]", "data.cache_dir=cache"
    assert command("inspect", "a", *keys, "--model", "openai-community/gpt2", "--strict") == 0


def test_a_recipes_keys_that_the_command_cannot_honour_are_named(capsys):
    recipe = {"model": "openai-community/gpt2", "data": {"datasets": ["a.jsonl"], "deduplicate": True}}
    Path("r.json").write_text(json.dumps(recipe))
    write_jsonl("a.jsonl", [{"text": "a"}] * 2)
    assert command("megatron", "r.json", "--output-prefix", "o") == 0
    assert "are ignored: deduplicate" in capsys.readouterr().err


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


def test_workers_give_a_sentencepiece_models_own_ids(sentencepiece_model):
    source = write_jsonl("a.jsonl", [{"text": text, "filler": "x" * 10_000} for text in TEXTS])  # enough to start them
    expected = sentencepiece.SentencePieceProcessor(str(sentencepiece_model)).encode(TEXTS, add_bos=True)
    assert convert(source, "--tokenizer-model", sentencepiece_model, "--workers", "2") == expected


def test_a_file_with_no_readable_line_names_the_first():
    Path("a.jsonl").write_text('{"text": \n{"text": \n')
    assert "a.jsonl:1" in command("megatron", "--input", "a.jsonl", "--output-prefix", "o", *GPT2)
