"""`tuning-data trace`, against what the model was given."""

import os
import re
import shutil
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trl
from transformers import ByT5Tokenizer, LlamaForSequenceClassification, Trainer
from trl.experimental import cpo, orpo

from tests.processes import command, log_of, train
from tests.released.inputs import FORMATS
from tests.samples import arguments, chat, numbered, reply, tiny, tiny_llama, user, write_jsonl
from tests.tracked import Witness, trace, two_files

SAVES = {"save_strategy": "steps", "save_steps": 2}


@pytest.fixture
def run(make, llama2, small_shards):
    def run(keys=None, resume=None, tokenizer=llama2, **options):
        keys = {"track": True} | (keys or {})
        data = make(tokenizer=tokenizer, **keys | {"datasets": keys.get("datasets") or two_files()})
        args = arguments(**{"max_steps": 4, "per_device_train_batch_size": 4} | options)
        trainer = Trainer(**data.trainer_kwargs(tiny("llama"), args))
        witness = Witness(trainer, scores=False)
        trainer.train(resume)
        return {step: witness.places(step) for step in witness.inputs}

    return run


def traces(steps):
    return {step: trace("out", step) for step in steps}


def refusal(*words):
    message = command("trace", *words)
    assert isinstance(message, str)
    return message


@pytest.mark.parametrize("strategy", ["random", "group_by_length"])
def test_epochs_that_end_with_a_short_step(run, strategy):
    given = run(max_steps=-1, num_train_epochs=2, gradient_accumulation_steps=4, train_sampling_strategy=strategy)
    assert [len(places) for places in given.values()] == [16, 16, 16, 16, 6] * 2 and traces(given) == given


def test_a_step_that_was_run_twice_gives_the_later_rows(run):
    first = run(max_steps=6, **SAVES)
    later = run(resume="out/checkpoint-4", max_steps=6) | run(resume="out/checkpoint-2", max_steps=5, data_seed=1)
    assert later[3] != first[3] and traces(range(1, 6)) == {step: (first | later)[step] for step in range(1, 6)}
    assert "no record of step 6" in refusal("out", 6) and refusal("out", 6).endswith("are: 1 to 5.")


def test_a_side_track_leaves_the_run_that_goes_on_past_it_alone(run):
    first = run(max_steps=4, **SAVES)
    first |= run(resume="out/checkpoint-4", max_steps=6, **SAVES)
    side = run(resume="out/checkpoint-2", max_steps=3, data_seed=1, save_strategy="no")
    assert traces([2, 3]) == {2: first[2], 3: side[3]} and side[3] != first[3]
    first |= run(resume="out/checkpoint-6", max_steps=8)
    assert traces(range(1, 9)) == first


def test_a_file_that_changed_after_its_folder_was_made(run, make, llama2, capsys):
    make(tokenizer=llama2, datasets=two_files(), tokenized_path="saved").prepare()
    os.utime("saved/tuning_data.json", (1e9, 1e9))
    data = make(tokenizer=llama2, tokenized_path="saved", track=True)
    Trainer(**data.trainer_kwargs(tiny("llama"), arguments(max_steps=1))).train()
    assert trace("out", 1) and "written after its rows were read" in capsys.readouterr().err


@pytest.mark.parametrize("path", ["./d/", "./d/*.jsonl", "./d/a.jsonl", "d"])
def test_paths_are_spelt_as_in_the_recipe(run, path):
    write_jsonl("d/a.jsonl", numbered(1))
    run({"datasets": [path]}, max_steps=1)
    assert trace("out", 1) == [f"{path.partition('d')[0]}d/a.jsonl:1"]


def test_nothing_stale_is_left(run):
    first = run(max_steps=6, **SAVES)
    run({"track": False}, "out/checkpoint-2", **SAVES)
    third = run(resume="out/checkpoint-4", max_steps=5)
    assert traces([2, 5]) == {2: first[2], 5: third[5]} and refusal("out", 3).endswith("are: 1 to 2, 5 to 5.")
    fresh = run(max_steps=1, data_seed=1)
    assert traces([1]) == fresh != {1: first[1]} and refusal("out", 5).endswith("are: 1 to 1.")
    run({"track": False}, max_steps=1)
    assert "Train with `track: true`" in refusal("out", 1) and not Path("out/_track").exists()


def test_a_streams_lines_are_counted_wherever_its_files_are_now(run, capsys, monkeypatch):
    Path("first").mkdir()
    monkeypatch.chdir("first")
    given = run({"streaming": True}, max_steps=1, per_device_train_batch_size=64)[1]
    monkeypatch.chdir("..")
    assert trace("first/out", 1) == given and len(given) == 64
    monkeypatch.chdir(Path("first").rename("moved"))
    assert trace("out", 1) == given and "jsonl" not in capsys.readouterr().err

    Path("a.jsonl").write_text(" " + Path("a.jsonl").read_text())
    Path("b.jsonl").unlink()
    assert {re.sub(r"\d+", "N", line[1:]) for line in trace("out", 1)} == {".jsonl:N", ".jsonl, line N from byte N"}
    said = capsys.readouterr().err
    assert all(each in said for each in ("a.jsonl was written after", "a.jsonl is not the file", "Cannot read b.jsonl"))


def test_a_remote_stream(run):
    fsspec.filesystem("memory").put_file(two_files()[0], "/tracked/a.jsonl")
    given = run(
        {"streaming": True, "datasets": ["memory://tracked/a.jsonl"]}, max_steps=1, per_device_train_batch_size=35
    )
    assert [line.rpartition("/")[2] for line in trace("out", 1)] == given[1]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_file_without_lines_gives_the_rows_number(run, streaming):
    pq.write_table(pa.Table.from_pylist(numbered(9, first=101)), "a.parquet", 2)
    given = run({"datasets": ["./a.parquet", numbered(9, first=201)], "streaming": streaming})
    renamed = {
        step: [each.replace("a.jsonl", "./a.parquet").replace("b.jsonl", "rows") for each in own]
        for step, own in given.items()
    }
    assert traces(given) == renamed


def test_the_command_trains_and_shows_text_as_text(model_folder):
    rows = [chat("Hi \x1b[31m[bold]", "Fine.", "And?", "No."), chat("Who?", "Me.")]
    data = {"track": True, "packing": True, "max_length": 256, "default_system": "Be.", "eval_datasets": ["rows.jsonl"]}
    assert train(model_folder, rows, data=data, training={"logging_steps": 1}) == 0
    assert log_of("out")[0]["loss/rows"] == pytest.approx(log_of("out")[0]["loss"])
    assert command("train", "recipe.json", "training.do_train=false") == 0  # which leaves the record alone
    assert sorted(trace("out", 2)) == ["rows.jsonl:1", "rows.jsonl:2"]
    shown = "\n".join(trace("out", 2, "--text"))
    assert re.search(r"rows.jsonl:1 \(\d+ tokens, \d+ trained\)\n<\|im_start\|>system\nBe.", shown)
    assert re.findall("«(.*?)<", shown) == ["Fine.", "No.", "Me."] and r"Hi \x1b[31m[bold]" in shown


def test_a_tokenizer_that_is_written_in_python(run):
    run({"datasets": [[{"text": "Some bytes."}]], "stage": "pt"}, tokenizer=ByT5Tokenizer(), max_steps=1)
    assert trace("out", 1, "--text")[1] == "S«ome bytes.</s>»"


def questions(count=12, **columns):
    return write_jsonl("q.jsonl", [{"prompt": [user(f"Q{line}?")], **columns} for line in range(1, count + 1)])


def asked(witness, tokenizer, step):
    lines = (line for inputs in witness.inputs[step] for line in tokenizer.decode(inputs["input_ids"]))
    return [f"q.jsonl:{re.search(r'Q([0-9]+)', line)[1]}" for line in lines]


OF_PAIRS = {
    "rm": (trl.RewardTrainer, trl.RewardConfig, {"stage": "rm"}, {}),
    "dpo": (trl.DPOTrainer, trl.DPOConfig, {"stage": "dpo"}, {"precompute_ref_log_probs": True}),
    "dpo stream": (trl.DPOTrainer, trl.DPOConfig, {"stage": "dpo", "streaming": True, "share_prefixes": True}, {}),
    "orpo": (orpo.ORPOTrainer, orpo.ORPOConfig, {"stage": "dpo"}, {}),
    "cpo": (cpo.CPOTrainer, cpo.CPOConfig, {"stage": "dpo", "tokenized_path": "saved"}, {}),
    "kto": (trl.KTOTrainer, trl.KTOConfig, {"stage": "kto"}, {}),
    "kto stream": (trl.KTOTrainer, trl.KTOConfig, {"stage": "kto", "streaming": True}, {}),
}


@pytest.mark.parametrize("name", OF_PAIRS)
def test_pairs_and_judged_replies(make, small_smol, name):
    kind, config, keys, options = OF_PAIRS[name]
    data = make(questions(chosen=[reply("yes")], rejected=[reply("no")]), small_smol, track=True, **keys)
    model = tiny_llama(small_smol, *([LlamaForSequenceClassification] if name == "rm" else []), num_labels=1)
    args = arguments(config, max_steps=2, per_device_train_batch_size=3, activation_checkpointing=False, **options)
    reference = {"ref_model": tiny_llama(small_smol)} if kind in (trl.DPOTrainer, trl.KTOTrainer) else {}
    trainer = kind(**data.trainer_kwargs(model, args), **reference)
    witness = Witness(trainer, scores=False)
    trainer.train()
    assert traces([1, 2]) == {step: asked(witness, small_smol, step)[:3] for step in (1, 2)}
    shown = "\n".join(trace("out", 2, "--text"))
    replies = re.findall(r"assistant\n«(yes|no)<\|im_end\|>", shown)
    assert len(replies) == 3 if kind is trl.KTOTrainer else replies == ["yes", "no"] * 3


def test_what_a_trainer_maps_is_still_cached(make, small_smol, tmp_path):
    path, counts = questions(chosen=[reply("yes")], rejected=[reply("no")]), []
    for _ in range(2):
        kwargs = make(path, small_smol, stage="dpo", track=True).trainer_kwargs(
            tiny_llama(small_smol), arguments(trl.DPOConfig)
        )
        trl.DPOTrainer(**kwargs, ref_model=tiny_llama(small_smol))
        counts.append(len(list(tmp_path.glob("cache/text/*/*.arrow"))))
    assert counts[0] == counts[1] > 1


def by_length(completions, **columns):
    assert not any("origin" in name for name in columns)
    return [float(len(str(each))) for each in completions]


@pytest.fixture
def sampling(make, small_smol):
    def sampling(kind, config, path, keys=None, **options):
        sizes = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 3, "max_steps": 4}
        args = arguments(config, activation_checkpointing=False, **sizes | options)
        data = make(path, small_smol, stage="prompt", track=True, **keys or {})
        trainer = kind(**data.trainer_kwargs(tiny_llama(small_smol), args), reward_funcs=by_length)
        return trainer, Witness(trainer, scores=False)

    return sampling


@pytest.mark.parametrize(
    ("kind", "config", "options"),
    [
        (trl.GRPOTrainer, trl.GRPOConfig, {"steps_per_generation": 3}),
        (trl.RLOOTrainer, trl.RLOOConfig, {"gradient_accumulation_steps": 2, "num_iterations": 2, "beta": 0.0}),
    ],
)
def test_a_step_has_the_prompts_whose_replies_it_trained(sampling, small_smol, kind, config, options):
    trainer, witness = sampling(kind, config, questions(), **options)
    trainer.train()
    assert traces(range(1, 5)) == {step: asked(witness, small_smol, step) for step in range(1, 5)}
    assert "assistant\n«" in "\n".join(trace("out", 1, "--text"))


def test_a_stream_of_prompts_that_resumes_by_skipping(sampling, small_smol):
    path = write_jsonl("q.jsonl", [{"prompt": f"Q{line}?"} for line in range(1, 13)])
    for resume in (None, "out/checkpoint-2"):
        trainer, witness = sampling(trl.GRPOTrainer, trl.GRPOConfig, path, {"streaming": True}, max_steps=3, **SAVES)
        trainer.train(resume)
    assert list(witness.inputs) == [3] and trace("out", 3) == asked(witness, small_smol, 3)


def test_prompts_that_the_trainer_changes(sampling, small_smol, capsys):
    trainer, witness = sampling(
        trl.GRPOTrainer, trl.GRPOConfig, questions(), gradient_accumulation_steps=2, max_steps=1
    )
    original = trainer._tokenize_prompts
    trainer._tokenize_prompts = lambda prompts: original([[user("First,"), *prompt] for prompt in prompts])
    trainer.train()
    assert sorted(trace("out", 1)) == sorted(asked(witness, small_smol, 1))
    assert "changed the prompts" in capsys.readouterr().err
    assert trace("out", 1, "--text")[0].endswith("(its text was not recorded)")


def test_a_forward_pass_that_no_hook_sees(sampling):
    trainer, _ = sampling(trl.GRPOTrainer, trl.GRPOConfig, questions(1), max_steps=1)
    original = trainer.compute_loss
    trainer.compute_loss = lambda model, *more, **options: original(model.forward, *more, **options)
    trainer.train()
    assert trace("out", 1) == ["q.jsonl:1"] * 2


@pytest.mark.parametrize("part", [slice(1), slice(None, None, -1)], ids=["fewer", "reversed"])
def test_a_batch_that_is_not_its_rows_still_has_its_places(make, small_smol, part):
    data = make(questions(2, chosen=[reply("yes")], rejected=[reply("no")]), small_smol, stage="rm", track=True)
    model = tiny_llama(small_smol, LlamaForSequenceClassification, num_labels=1)
    kwargs = data.trainer_kwargs(model, arguments(trl.RewardConfig, max_steps=1))
    trl.RewardTrainer(**kwargs | {"data_collator": lambda rows: data.collator(rows[part])}).train()
    assert sorted(trace("out", 1, "--text")[::3]) == [f"q.jsonl:{line} (its text was not recorded)" for line in (1, 2)]


def test_a_long_run_keeps_all_places_and_the_latest_text(run, monkeypatch):
    monkeypatch.setattr("tuning_data.store.step_log.FILE_STEPS", 3)
    monkeypatch.setattr("tuning_data.store.track_folder.TEXT_FILES", 2)
    given = run(max_steps=8)
    assert traces(given) == given and "only that of the latest steps is kept" in refusal("out", 3, "--text")
    assert [line.split()[0] for line in trace("out", 4, "--text")[::3]] == given[4]
    assert sum(file.stat().st_size for file in Path("out/_track").glob("*/rows-*")) < 8 * 150
    os.truncate(*Path("out/_track").glob("*/rows-0-1"), 30)
    assert "cut short" in refusal("out", 3) and trace("out", 4) == given[4]


SAMPLE = FORMATS / "v1" / "tracked"


def test_the_stored_format():
    assert [trace(SAMPLE, step) for step in (1, 2)] == [["texts.jsonl:1", "texts.jsonl:2"], ["rows:1"]]
    assert trace(SAMPLE, 2, "--text") == ["rows:1 (4 tokens, 3 trained)", "a« blue lamp </s>»", ""]


def test_mistakes_and_damage():
    folder = Path(shutil.copytree(SAMPLE, "out"), "_track", "start-1")
    Path("out/checkpoint-2").mkdir()
    assert "is no folder" in refusal("nowhere", 1) and "Train with `track: true`" in refusal(".", 1)
    assert f"which is {Path.cwd() / 'out'}" in refusal("out/checkpoint-2", 1)
    assert all(refusal("out", step).endswith("are: 1 to 2.") for step in (-1, 0, 3))

    rows = (folder / "rows-0-1").read_bytes()
    for torn in (rows[:-1], rows[:-45], rows[:-9] + b"?" + rows[-8:]):
        (folder / "rows-0-1").write_bytes(torn)
        assert "step 2 in out/_track/start-1 is cut short" in refusal("out", 2) and len(trace("out", 1)) == 2
    (folder / "text-0-1").unlink()
    (folder / "text-0-1").mkdir()
    assert "Cannot read" in refusal("out", 1, "--text")
    shutil.rmtree("out")
    shutil.copytree(SAMPLE, "out")
    os.truncate(folder / "tokenizer.json.gz", 50)
    assert "Cannot read" in refusal("out", 1, "--text")
    (folder / "rows-0-1").write_bytes(b"")
    assert refusal("out", 1).endswith("none so far.")
    for content, message in (('{"version": 2}', "Upgrade tuning-data"), ("{", "Cannot read")):
        (folder / "start.json").write_text(content)
        assert message in refusal("out", 1)
