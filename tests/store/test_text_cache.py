"""The trainers that tokenize are served from a file in the cache, so that their own work is cached too."""

import json
import os
from pathlib import Path

import pyarrow as pa
import pytest
import trl

from tests.processes import command, fork_two, log_of
from tests.samples import ROOT, arguments, reply, template, tiny_llama, user, write_jsonl
from tuning_data import DataError

PAIRS = [{"prompt": [user(f"q{n}")], "chosen": [reply("yes")], "rejected": [reply("no")]} for n in range(8)]


@pytest.fixture
def smol(small_smol):
    """TRL hashes the whole tokenizer for each map."""
    return small_smol


def text_files():
    return sorted(file for file in Path("cache/text").rglob("*.arrow") if not file.name.startswith("cache-"))


@pytest.mark.parametrize("saved", [None, "saved"])
@pytest.mark.parametrize("name", ["DPO", "KTO"])
def test_a_second_start_does_not_tokenize_again(make, smol, monkeypatch, name, saved):
    calls = []

    def start():
        data = make(write_jsonl("a.jsonl", PAIRS), stage=name.lower(), eval_size=2, tokenized_path=saved)
        kwargs = data.trainer_kwargs(tiny_llama(smol), arguments(getattr(trl, f"{name}Config")))
        return getattr(trl, f"{name}Trainer")(**kwargs, ref_model=tiny_llama(smol)).train_dataset.to_list()

    apply = type(smol).apply_chat_template
    monkeypatch.setattr(
        type(smol), "apply_chat_template", lambda *given, **more: calls.append(more) or apply(*given, **more)
    )
    first = start()
    assert sum(call.get("tokenize", True) for call in calls) >= 16
    calls.clear()
    assert start() == first and not any(call.get("tokenize", True) for call in calls)
    assert not list(Path("saved").rglob("cache-*"))


def test_dpo_tokenizes_many_pairs_on_several_cores_and_only_once(make, smol, monkeypatch):
    def start(name="DPO", own=None, **keys):
        args = arguments(getattr(trl, f"{name}Config"), dataset_num_proc=own)
        return make(PAIRS, stage=name.lower(), **{"num_workers": 2} | keys).trainer_kwargs(tiny_llama(smol), args)

    def rows(**keys):
        return trl.DPOTrainer(**start(**keys), ref_model=tiny_llama(smol)).train_dataset.to_list()

    alone = rows(cache_dir="alone")
    monkeypatch.setattr("tuning_data.adapters.settings._ROWS_WORTH_A_PROCESS", 4)
    assert rows() == alone and len(files := set(Path("cache/text").rglob("cache-*_of_00002.arrow"))) == 4
    assert rows() == alone and set(Path("cache/text").rglob("cache-*")) == files
    others = start(own=3), start(num_workers=0), start("KTO")
    assert [each["args"].dataset_num_proc for each in others] == [3, None, None]


def test_another_template_or_row_is_tokenized_anew(make, smol):
    def first_row(rows=PAIRS, **keys):
        kwargs = make(rows, stage="dpo", **keys).trainer_kwargs(tiny_llama(smol), arguments(trl.DPOConfig))
        row = trl.DPOTrainer(**kwargs, ref_model=tiny_llama(smol)).train_dataset[0]
        return smol.decode(row["prompt_ids"])

    assert "q0<|im_end|>" in first_row() and "q7" in first_row(PAIRS[::-1])
    assert "q0<|eot_id|>" in first_row(chat_template=template("llama3"))


def test_the_fingerprint_follows_the_rows_alone(make):
    def fingerprint(rows=PAIRS, **keys):
        return make(rows, stage="dpo", **keys).train_dataset._fingerprint

    assert fingerprint() == fingerprint(cache_dir="elsewhere") == fingerprint(max_length=999)
    assert len({fingerprint(), fingerprint(PAIRS[1:]), fingerprint(eval_size=2), fingerprint(eval_size=2, seed=1)}) == 4


def test_rows_are_mapped_and_not_held(make):
    rows = [PAIRS[0] | {"chosen": [reply(f"{n} " + "word " * 300)]} for n in range(300)]
    before = pa.total_allocated_bytes()
    dataset = make(rows, stage="dpo").train_dataset
    assert [Path(file["filename"]) for file in dataset.cache_files] == [file.absolute() for file in text_files()]
    assert pa.total_allocated_bytes() - before < 50_000 and dataset.data.nbytes > 450_000


def test_a_damaged_file_is_written_again(make):
    make(PAIRS, stage="dpo").prepare()
    (file,) = text_files()
    file.write_bytes(file.read_bytes().replace(b"yes", b"yep"))
    assert make(PAIRS, stage="dpo").train_dataset.to_list() == PAIRS


def test_a_folder_serves_without_a_cache_that_can_be_written(make, caplog):
    make(PAIRS, stage="dpo", tokenized_path="saved").prepare()
    Path("file").touch()
    assert make(tokenized_path="saved", cache_dir="file/cache").train_dataset.to_list() == PAIRS
    assert "Cannot write to" in caplog.text and "tokenizes on every rank" in caplog.text


def test_the_cache_command_lists_and_prunes_text_and_what_was_made_of_it(make, capsys):
    make({"path": PAIRS, "name": "pairs"}, stage="dpo").train_dataset.map(lambda row: {"more": 1})
    assert command("cache", "--cache-dir", "cache") == 0
    assert any("2 files" in line and line.endswith("pairs") for line in capsys.readouterr().out.splitlines())
    for file in Path("cache/text").rglob("*.arrow"):
        os.utime(file, (1, 1))
    make(PAIRS, stage="dpo").prepare()  # which counts as a use of both
    assert (
        command("cache", "prune", "--cache-dir", "cache") == 0 and len(list(Path("cache/text").rglob("*.arrow"))) == 2
    )
    assert command("cache", "prune", "--all", "--cache-dir", "cache") == 0 and not list(Path("cache/text").iterdir())


@pytest.mark.parametrize("data", [{"stage": "dpo"}, {"stage": "kto", "tokenized_path": "saved"}], ids=["dpo", "kto"])
def test_two_ranks_share_the_reference_models_scores(model_folder, data):
    training = {"max_steps": 1, "logging_steps": 1, "per_device_train_batch_size": 2, "precompute_ref_log_probs": True}
    data = data | {"datasets": [write_jsonl("a.jsonl", PAIRS)], "eval_size": 2, "cache_dir": "cache"}
    recipe = {"model": model_folder, "data": data, "training": training | {"report_to": "none"}}
    Path("r.json").write_text(json.dumps(recipe))
    fork_two(ROOT / "tuning_data" / "__main__.py", "train", "r.json")
    assert Path("out/checkpoint-1/rng_state_1.pth").exists()  # the second rank took part
    # The model is its own reference at the first step, so any other loss means that rows got each other's scores.
    assert log_of("out")[0]["loss"] == pytest.approx({"dpo": 0.6931, "kto": 0.5}[data["stage"]], abs=0.02)


def test_numbers_stay_as_written_when_a_users_map_is_found_in_the_cache(make):
    rows = [{"prompt": "a", "answer": {"x": 0.3}}, {"prompt": "b", "answer": {"x": 0.3}}]
    for _ in range(2):
        dataset = make(rows, stage="prompt").train_dataset
        mapped = dataset.map(lambda _: {"more": 1}).shuffle(seed=0).map(lambda _: {"most": 2})
        assert list(mapped["answer"]) == [{"x": 0.3}] * 2 and "cache-" in mapped.cache_files[0]["filename"]


def test_prompts_of_two_kinds_are_refused(make):
    with pytest.raises(DataError, match="Some prompts are text and others are conversations"):
        make([{"prompt": "a"}, {"prompt": [user("b")]}], stage="prompt").prepare()


def test_a_pair_with_images_asks_for_the_processor(make):
    with pytest.raises(DataError, match="Pass the model's processor"):
        make([PAIRS[0] | {"images": ["a.png"]}], stage="dpo").prepare()
