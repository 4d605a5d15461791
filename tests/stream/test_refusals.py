"""A refusal to resume names what differs, and an edit that cannot change the rows is no difference."""

import copy
import json
import shutil
from itertools import islice
from pathlib import Path

import fsspec
import pytest

from tests.samples import ROOT, chats, numbered, template, write_jsonl
from tuning_data import ConfigError, DataError

LONG_ENOUGH = {"name": "filter_length", "column": "input_ids", "min": 1, "max": 99}


@pytest.fixture
def loader(stream, small_shards):
    for name, first in (("a/one", 100), ("a/two", 200), ("b", 300)):
        write_jsonl(f"{name}.jsonl", numbered(80, first=first))

    def loader(a=(), b=(), **keys):
        entries = [{"path": "a", "weight": 3, "handlers": [LONG_ENOUGH]}, {"path": "b.jsonl", "weight": 1}]
        keys = {"datasets": [entries[0] | dict(a), entries[1] | dict(b)], "buffer_size": 16, "max_length": 64} | keys
        return stream(**keys).train_dataloader(4)

    return loader


def stopped(loader):
    """Its position, as a trainer stores it, and the batches that follow."""
    batches = iter(loader)
    list(islice(batches, 9))
    return json.loads(json.dumps(loader.state_dict(), sort_keys=True)), [each["input_ids"].tolist() for each in batches]


@pytest.mark.parametrize(
    "edit",
    [
        {"on_bad_row": "skip", "trust_remote_code": True, "cache_dir": "elsewhere", "num_workers": 1},
        {"eval_datasets": [numbered(3)], "merge_eval": True},
        {"packing": False, "mix": "interleave", "encoder_decoder": False, "eval_size": 0},
        {"max_length": 9, "a": {"max_length": 64}, "b": {"max_length": 64}},
        {"a": {"weight": 0.3, "repeats": 1}, "b": {"weight": 0.1, "subsample": 1, "subsample_by": "rows"}},
        {"a": {"path": ["./a/one.jsonl", "a/two.jsonl"], "name": "renamed"}, "b": {"file_type": "json"}},
        {"b": {"delimiter": ";"}},
        {"a": {"path": "moved", "handlers": [dict(reversed(LONG_ENOUGH.items()))]}},
    ],
    ids=lambda edit: ", ".join(edit),
)
def test_a_harmless_edit_is_no_difference(loader, caplog, edit):
    state, following = stopped(loader())
    shutil.copytree("a", "moved")
    resumed = loader(**edit)
    resumed.load_state_dict(state)
    assert [batch["input_ids"].tolist() for batch in resumed] == following and "Since the stream" not in caplog.text


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"seed": 1}, "`seed` was 42 and is now 1"),
        ({"buffer_size": 32}, "`buffer_size` was 16 and is now 32"),
        ({"packing": True}, "`packing` was False and is now True"),
        ({"stop": "all_exhausted"}, "`stop` was 'first_exhausted'"),
        ({"b": {"max_length": 32}}, "`max_length` of dataset 'b' was 64 and is now 32"),
        ({"b": {"weight": 2}}, "the `weight` of dataset 'b' gives it a different share"),
        ({"b": {"columns": {"labels": None}}}, "`columns` of dataset 'b' has changed"),
        ({"a": {"handlers": [LONG_ENOUGH | {"min": 2}]}}, "`handlers` of dataset 'a' has changed"),
        ({"chat_template": template("mistral")}, "the `chat_template` of dataset 'a' has changed"),
        ({"datasets": ["a"]}, r"`datasets` was \['a', 'b'\] and is now \['a'\]"),
        ({"a": {"path": "a/one.jsonl", "name": "a"}}, "the file a/two.jsonl of dataset 'a' is gone"),
        ({"b": {"path": ["b.jsonl", "a/two.jsonl"]}}, "the file a/two.jsonl of dataset 'b' is new"),
        ({"a": {"path": ["a/two.jsonl", "a/one.jsonl"], "name": "a"}}, "a/two.jsonl of dataset 'a' comes at another"),
        ({"b": {"path": numbered(80, first=300), "name": "b"}}, "the content of dataset 'b' is new or has changed"),
    ],
)
def test_a_refusal_names_the_key(loader, edit, message):
    state = loader().state_dict()
    with pytest.raises(ConfigError, match=message):
        loader(**edit).load_state_dict(state)


@pytest.mark.parametrize("rows", [numbered(81, first=200), numbered(80, first=200)[::-1]], ids=["longer", "same size"])
def test_a_refusal_names_the_file(loader, rows):
    state = loader().state_dict()
    write_jsonl("a/two.jsonl", rows)
    with pytest.raises(ConfigError, match=r"files: the file a/two\.jsonl of dataset 'a' has changed\. Undo"):
        loader().load_state_dict(state)


def test_many_files_are_named_in_groups(stream):
    for number in range(200):
        write_jsonl(f"many/{number:03}.jsonl", numbered(1))
    state = stream("many").train_dataloader(1).state_dict()
    write_jsonl("many/101.jsonl", numbered(2))
    with pytest.raises(ConfigError, match=r"one of the files from many/100\.jsonl to many/103\.jsonl"):
        stream("many").train_dataloader(1).load_state_dict(state)
    assert len(json.dumps(state)) < 6000
    write_jsonl("many/200.jsonl", numbered(1))
    with pytest.raises(ConfigError, match="had 200 files and now has 201"):
        stream("many").train_dataloader(1).load_state_dict(state)


def test_a_file_is_known_by_its_end_too_and_a_remote_one_by_its_name(stream, tmp_path):
    def loader(last, name):
        write_jsonl("b.jsonl", [*numbered(1) * 4000, *numbered(1, first=last)])
        with fsspec.open(remote := f"memory://{tmp_path.name}/{name}.jsonl", "w") as file:
            file.write('{"input_ids": [5, 6]}')
        return stream({"path": ["a.jsonl", "b.jsonl", remote]}).train_dataloader(1)

    write_jsonl("a.jsonl", numbered(3))
    state = loader(101, "c").state_dict()
    for last, name, named in ((102, "c", "b"), (101, "d", "d")):
        with pytest.raises(ConfigError, match=rf"{named}\.jsonl of dataset 'a'"):
            loader(last, name).load_state_dict(state)


def test_a_source_without_files_is_known_by_its_options(stream):
    Path("rows.py").write_text("def rows():\n    yield {'input_ids': [5, 6]}\n")
    entry = {"path": "rows.py", "trust_remote_code": True}
    state = stream(entry).train_dataloader(1).state_dict()
    with pytest.raises(ConfigError, match="`split` of dataset 'rows' was None and is now 'test'"):
        stream(entry | {"split": "test"}).train_dataloader(1).load_state_dict(state)


def test_what_may_well_be_harmless_gets_a_warning(stream, llama2, caplog):
    def keep(row):
        return row

    def loader(handler, **keys):
        return stream({"path": numbered(9), "handlers": [handler]}, **keys).train_dataloader(1)

    state = loader(lambda row: row).state_dict()
    loader(keep).load_state_dict(state)
    assert not caplog.text
    other = copy.deepcopy(llama2)
    other.eos_token = other.bos_token
    loader(lambda row: dict(row), tokenizer=other).load_state_dict(state)
    assert "the tokenizer's `eos_token`; the code of the handlers of dataset 'rows'" in caplog.text


def test_the_same_rows_in_other_parts_are_refused(stream, small_shards):
    state = stream(write_jsonl("a.jsonl", numbered(80))).train_dataloader(1).state_dict()
    state["fingerprint"]["datasets"][0]["parts"] += 1
    with pytest.raises(ConfigError, match="files of dataset 'a' are read in another way"):
        stream("a.jsonl").train_dataloader(1).load_state_dict(state)


def test_another_tokenizer_is_refused(stream, gpt2):
    state = stream(numbered(9)).train_dataloader(1).state_dict()
    with pytest.raises(ConfigError, match="the tokenizer has changed"):
        stream(numbered(9), tokenizer=gpt2).train_dataloader(1).load_state_dict(state)


def test_another_saved_folder_is_refused(stream):
    state = stream(numbered(9), tokenized_path="one").train_dataloader(1).state_dict()
    with pytest.raises(ConfigError, match="the `tokenized_path` has changed"):
        stream(numbered(9, first=200), tokenized_path="two").train_dataloader(1).load_state_dict(state)


def test_version_1_cannot_tell_what_differs(make):
    state = json.loads((ROOT / "tests" / "formats" / "v1" / "stream.json").read_text())["position"]
    loader = make(write_jsonl("a.jsonl", numbered(20)), streaming=True, buffer_size=8).train_dataloader(2)
    with pytest.raises(ConfigError, match="another tokenizer or chat template"):
        loader.load_state_dict(state | {"encoding": "other"})
    with pytest.raises(DataError, match="it has 70000 lanes"):
        loader.load_state_dict(state | {"layout": {"workers": 70000}})
    with pytest.raises(ConfigError, match="did not record which"):
        make(chats(3), streaming=True).train_dataloader(2).load_state_dict(state)


def marked(state, rows=0):
    return {"lanes": 1, "stride": 2, "marks": {"0": {"buffer": {"state": state, "rows": rows}}}}


@pytest.mark.parametrize(
    ("saved", "damage", "message"),
    [
        (None, marked({"feeds": [{"cursor": {"open": [[9, 0, 0]]}}]}), "lies outside this data"),
        ("saved", marked({"feeds": []}), "does not belong to a `tokenized_path`"),
        (None, marked(None, rows=5), "starts after its rows"),
        (None, {"served": 4}, "lacks `lanes`"),
        (None, {"rules": {}}, "saved for other datasets"),
        ("saved", {"rules": {"token_batches": {"budget": 9, "flatten": False}}}, "another `batch_tokens`"),
        (None, {"version": 3}, "version 3.*Upgrade"),
    ],
)
def test_a_damaged_position_is_refused(stream, saved, damage, message):
    loader = stream(numbered(20), tokenized_path=saved).train_dataloader(2)
    with pytest.raises(DataError, match=message):
        loader.load_state_dict(loader.state_dict() | damage)
        list(loader)
