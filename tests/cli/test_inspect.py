import json
from pathlib import Path

import datasets
import pytest

from tests.processes import ENVIRONMENT, command, python
from tests.samples import SMOL, chat, chats, reply, sentences, template, user, write_jsonl

CACHE = "data.cache_dir=cache"
PAIR = {"prompt": [user("q")], "chosen": [reply("yes")], "rejected": [reply("no")]}


@pytest.fixture
def inspected(capsys, smol_folder):
    def inspected(source, *overrides, model=smol_folder):
        assert command("inspect", source, "--model", model, CACHE, *overrides, "--json") == 0
        return json.loads(capsys.readouterr().out)

    return inspected


def test_skipped_rows_are_a_finding(inspected):
    path = write_jsonl("a.jsonl", [chat("a", "b"), {"x": 1}, {"x": 2}])
    (finding,) = inspected(path, "data.on_bad_row=skip")["findings"]
    assert (finding["kind"], finding["rows"]) == ("bad_rows", 2) and "a.jsonl:2" in finding["message"]


def test_a_long_stretch_is_shown_by_its_two_ends(capsys, smol_folder):
    path = write_jsonl("a.jsonl", [chat("q", f"first {'word ' * 100}middle {'word ' * 100}last")])
    assert command("inspect", path, "--model", smol_folder, CACHE) == 0
    shown = capsys.readouterr().out
    assert "«first word" in shown and " … " in shown and "word last<|im_end|>»" in shown and "middle" not in shown


@pytest.mark.parametrize(
    ("tokenizer", "entry", "keys"),
    [
        ("smol", {"path": chats(3)}, {"packing": True}),
        ("smol", {"path": [chat("q", "word " * 99)], "max_length": 200}, {"max_length": 64}),
        ("smol", {"path": [{"text": "a b"}, {"text": "c d"}]}, {"stage": "pt", "packing": False}),
        ("smol", {"path": [PAIR]}, {"stage": "rm"}),
        ("smol", {"path": [PAIR]}, {"stage": "dpo", "chat_template": template("llama3")}),
        ("smol", {"path": [chat("q", "<|im_end|> a") | {"label": True}]}, {"stage": "kto", "control_tokens": "keep"}),
        ("t5", {"path": [chat("the river", "the stone")]}, {}),
    ],
    ids=["packed", "own length", "unpacked text", "rm", "own template", "control tokens", "encoder-decoder"],
)
def test_a_tokenized_path_alone_shows_what_its_recipe_showed(make, request, inspected, tokenizer, entry, keys):
    def shown(data):
        Path("r.json").write_text(json.dumps({"data": data}))
        result = inspected("r.json", **model)
        return sorted(str((each["place"], each["runs"])) for each in result["samples"]), result["report"]["train_rows"]

    model = {"model": "google-t5/t5-small"} if tokenizer == "t5" else {}
    tokenizer = request.getfixturevalue(tokenizer)
    make(entry, tokenizer, tokenized_path="saved", **keys).prepare()
    assert shown({"tokenized_path": "saved"}) == shown({"datasets": [entry], **keys})


def test_the_evaluation_sets_of_a_tokenized_path_are_inspected_too(make, inspected):
    make(chats(3), eval_datasets=[chats(1)], tokenized_path="saved").prepare()
    Path("r.yaml").write_text("tokenized_path: saved")
    assert [(each["kind"], each["rows"]) for each in inspected("r.yaml")["findings"]] == [("eval_in_train", 1)]


def test_rows_that_datasets_saved_are_shown(inspected):
    datasets.Dataset.from_list(chats(2)).save_to_disk("saved")
    Path("r.yaml").write_text("tokenized_path: saved")
    assert len(inspected("r.yaml")["samples"]) == 2


def test_a_folder_stands_in_for_raw_files_that_are_gone(make, inspected):
    keys = {"eval_size": 2, "tokenized_path": "saved", "deduplicate": True}
    make(write_jsonl("a.jsonl", chats(7)), **keys).prepare()
    Path("r.json").write_text(json.dumps({"datasets": ["a.jsonl"], **keys}))
    Path("a.jsonl").unlink()
    result = inspected("r.json")
    assert (result["report"]["train_rows"], result["report"]["eval_rows"]) == (5, {"a": 2})
    assert len(result["samples"]) == 5 and all(each["place"].startswith("a.jsonl:") for each in result["samples"])
    assert "`max_length` of dataset 'a' was 2048" in command("inspect", "r.json", "--model", SMOL, "data.max_length=9")


@pytest.mark.parametrize("keys", [{}, {"encoder_decoder": False}, {"tokenized_path": "saved"}], ids=str)
def test_denoising_is_shown_as_input_and_target(make, t5, inspected, keys):
    keys = {"stage": "ul2", "max_length": 40, "ul2": {"denoisers": "t5"}} | keys
    data = make(write_jsonl("a.jsonl", [{"text": text} for text in sentences(30)]), t5, **keys).prepare()
    Path("r.json").write_text(json.dumps({"datasets": ["a.jsonl"], **keys}))
    if "tokenized_path" in keys:
        Path("a.jsonl").unlink()
    result = inspected("r.json", model=t5.name_or_path)
    source, target, *others = result["samples"]
    batch = data.collator([data.train_dataset[0]])
    assert "".join(side["runs"][0]["text"] for side in (source, target)).endswith(
        t5.decode([label for label in batch["labels"][0].tolist() if label != -100])
    )
    assert t5.decode(batch["input_ids"][0]).startswith(source["runs"][0]["text"])
    assert [(side["side"], side["trained_tokens"]) for side in (source, target)] == [
        ("input", 0),
        ("target", target["tokens"]),
    ]
    assert source["place"].startswith("a.jsonl:1 (joined with ") and len(others) == 4
    assert result["report"]["train_rows"] == len(data.train_dataset)


@pytest.mark.parametrize(("encoding", "shown"), [("gbk", "潮水 \\U0001f642"), ("ascii", "\\u6f6e\\u6c34 \\U0001f642")])
def test_a_pipe_of_another_encoding(smol_folder, encoding, shown):
    path = write_jsonl("a.jsonl", [chat("word " * 200, "潮水 🙂")])
    options = {"env": ENVIRONMENT | {"PYTHONIOENCODING": encoding}, "encoding": encoding}
    result = python("-m", "tuning_data", "inspect", path, "--model", smol_folder, CACHE, **options)
    assert f"[trained: {shown}<|im_end|>]" in result.stdout and "\\u2" not in result.stdout, result.stderr


def test_convert_writes_utf8_into_any_pipe():
    Path("r.json").write_text(json.dumps({"datasets": ["潮水.jsonl"]}))
    result = python("-m", "tuning_data", "convert", "r.json", env=ENVIRONMENT | {"PYTHONIOENCODING": "ascii"})
    assert "潮水.jsonl" in result.stdout


def test_messages_point_at_the_real_cause(smol_folder, capsys):
    def said(rows, *keys):
        error = command("inspect", write_jsonl("a.jsonl", rows), "--model", smol_folder, CACHE, *keys)
        return error or capsys.readouterr().out

    good, bad, long = chat("q", "a"), {"txet": "a"}, chat("word " * 99, "a")
    assert "on_bad_row: skip" in said([good, bad]) and "on_bad_row" not in said([bad, bad])
    assert "Its other rows were dropped: 2 as" in said([good, long, long], "data.max_length=64", "data.eval_size=1")
    assert "Do read the notes" in said([chat("q", "")]) and "Do read the notes" not in said([good])
