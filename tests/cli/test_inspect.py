import json
from pathlib import Path

import datasets
import pytest

from tests.processes import command
from tests.samples import SMOL, chat, chats, reply, template, user, write_jsonl

CACHE = "data.cache_dir=cache"
PAIR = {"prompt": [user("q")], "chosen": [reply("yes")], "rejected": [reply("no")]}


def inspected(capsys, source, *overrides, model=SMOL):
    assert command("inspect", source, "--model", model, CACHE, *overrides, "--json") == 0
    return json.loads(capsys.readouterr().out)


def test_skipped_rows_are_a_finding(capsys):
    path = write_jsonl("a.jsonl", [chat("a", "b"), {"x": 1}, {"x": 2}])
    (finding,) = inspected(capsys, path, "data.on_bad_row=skip")["findings"]
    assert (finding["kind"], finding["rows"]) == ("bad_rows", 2) and "a.jsonl:2" in finding["message"]


def test_a_long_stretch_is_shown_by_its_two_ends(capsys):
    path = write_jsonl("a.jsonl", [chat("q", f"first {'word ' * 100}middle {'word ' * 100}last")])
    assert command("inspect", path, "--model", SMOL, CACHE) == 0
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
def test_a_tokenized_path_alone_shows_what_its_recipe_showed(make, request, capsys, tokenizer, entry, keys):
    def shown(data):
        Path("r.json").write_text(json.dumps({"data": data}))
        result = inspected(capsys, "r.json", model=tokenizer.name_or_path)
        return sorted(str((each["place"], each["runs"])) for each in result["samples"]), result["report"]["train_rows"]

    tokenizer = request.getfixturevalue(tokenizer)
    make(entry, tokenizer, tokenized_path="saved", **keys).prepare()
    assert shown({"tokenized_path": "saved"}) == shown({"datasets": [entry], **keys})


def test_the_evaluation_sets_of_a_tokenized_path_are_inspected_too(make, capsys):
    make(chats(3), eval_datasets=[chats(1)], tokenized_path="saved").prepare()
    Path("r.yaml").write_text("tokenized_path: saved")
    assert [(each["kind"], each["rows"]) for each in inspected(capsys, "r.yaml")["findings"]] == [("eval_in_train", 1)]


def test_rows_that_datasets_saved_are_shown(capsys):
    datasets.Dataset.from_list(chats(2)).save_to_disk("saved")
    Path("r.yaml").write_text("tokenized_path: saved")
    assert len(inspected(capsys, "r.yaml")["samples"]) == 2
