"""`resume_from_checkpoint: true`, for a job that was killed at any moment and queued again."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from tests.processes import log_of, train
from tests.samples import numbered
from tuning_data.adapters.checkpoints import checkpoint_to_resume

ROWS = numbered(12)
KEYS = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "resume_from_checkpoint": True}
KEYS |= {"per_device_train_batch_size": 2, "learning_rate": 1e-2, "lr_scheduler_type": "constant"}


def weights(folder="out"):
    return {name: values.tolist() for name, values in load_file(f"{folder}/model.safetensors").items()}


def forget_the_end():
    """As if the job had been killed after its last checkpoint."""
    for file in Path("out").glob("*.*"):
        file.unlink()


@pytest.mark.parametrize(
    ("file", "size", "fault"),
    [
        ("trainer_state.json", None, "trainer_state.json is missing"),
        ("trainer_state.json", 30, "trainer_state.json is missing or cut short"),
        ("model.safetensors", 5000, "model.safetensors is cut short"),
        ("model.safetensors", None, "it has no weights"),
        ("optimizer.pt", 5000, "optimizer.pt is cut short"),
        ("scheduler.pt", None, "it has no scheduler"),
        ("rng_state.pth", None, "it has no RNG state"),
    ],
)
def test_a_half_written_checkpoint_is_passed_over(base_folder, capsys, file, size, fault):
    assert train(base_folder, ROWS, training=KEYS) == 0
    whole, path = weights(), Path("out/checkpoint-4", file)
    forget_the_end()
    path.unlink() if size is None else os.truncate(path, size)
    assert train(base_folder, ROWS, training=KEYS) == 0
    said = capsys.readouterr().err
    assert f"checkpoint-4, which is incomplete: {fault}" in said and "Resuming from out/checkpoint-2" in said
    assert weights() == whole


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("steps", [4, 5], ids=["ends at a checkpoint", "ends between two"])
def test_a_finished_job_trains_no_further_step(base_folder, capsys, streaming, steps):
    keys = {"data": {"streaming": streaming}, "training": KEYS | {"max_steps": steps}}
    assert train(base_folder, ROWS, **keys) == 0
    whole, written = weights(), Path("out/model.safetensors").stat().st_mtime_ns
    assert train(base_folder, ROWS, **keys) == 0
    assert "has finished already" in capsys.readouterr().out
    assert Path("out/model.safetensors").stat().st_mtime_ns == written

    forget_the_end()
    assert train(base_folder, ROWS, **keys) == 0
    assert "no step is trained" in capsys.readouterr().out and weights() == whole

    keys["training"]["max_steps"] += 2
    assert train(base_folder, ROWS, **keys) == 0
    assert log_of("out")[-1]["step"] == steps + 2 and weights() != whole


def test_a_job_counted_in_epochs_is_finished_too(base_folder, capsys):
    keys = KEYS | {"max_steps": -1, "num_train_epochs": 1, "gradient_accumulation_steps": 4}
    for expected in ("Saved the model", "has finished already"):
        assert train(base_folder, ROWS, training=keys) == 0
        assert expected in capsys.readouterr().out


def test_a_job_killed_before_it_saved_its_best_model_still_saves_that(base_folder):
    data = {"eval_datasets": ["rows.jsonl"]}
    keys = KEYS | {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    keys |= {"greater_is_better": True}  # so that the first checkpoint is the best
    assert train(base_folder, ROWS, data=data, training=keys) == 0
    best = weights()
    assert best != weights("out/checkpoint-4")
    forget_the_end()
    assert train(base_folder, ROWS, data=data, training=keys) == 0 and weights() == best


def test_with_no_whole_checkpoint_the_job_starts_again(base_folder):
    assert train(base_folder, ROWS, training=KEYS) == 0
    whole = weights()
    shutil.rmtree("out")
    Path("out/checkpoint-2").mkdir(parents=True)
    assert train(base_folder, ROWS, training=KEYS) == 0 and weights() == whole


@pytest.mark.parametrize(("ranks_before", "taken"), [(2, "checkpoint-2"), (1, "checkpoint-4")])
def test_a_checkpoint_that_one_rank_did_not_finish_is_passed_over(base_folder, ranks_before, taken):
    assert train(base_folder, ROWS, training=KEYS) == 0
    if ranks_before == 2:
        shutil.copy("out/checkpoint-2/rng_state.pth", "out/checkpoint-2/rng_state_1.pth")
    args = SimpleNamespace(
        resume_from_checkpoint=True, output_dir="out", save_only_model=False, process_index=0, world_size=2
    )
    assert checkpoint_to_resume(args).name == taken


def test_a_job_killed_during_its_last_evaluation_makes_up_for_it(base_folder, capsys):
    keys = {"data": {"eval_size": 2}, "training": KEYS}
    assert train(base_folder, ROWS, **keys) == 0
    whole, loss = weights(), json.loads(Path("out/eval_results.json").read_text())["eval_loss"]
    Path("out/eval_results.json").unlink()
    capsys.readouterr()
    assert train(base_folder, ROWS, **keys) == 0 and "Resuming" not in capsys.readouterr().err
    assert json.loads(Path("out/eval_results.json").read_text())["eval_loss"] == loss and weights() == whole


def test_a_finished_job_without_checkpoints_says_what_it_cannot_do(base_folder, capsys):
    keys = {"data": {"eval_size": 2}, "training": KEYS | {"save_strategy": "no"}}
    assert train(base_folder, ROWS, **keys) == 0
    assert "no whole checkpoint, so training starts at step 0" in capsys.readouterr().err
    Path("out/eval_results.json").unlink()
    assert train(base_folder, ROWS, **keys) == 0
    said = capsys.readouterr().out
    assert "name that folder as the model" in said and "neither evaluated nor pushed" in said


@pytest.mark.parametrize("stores_layout", [True, False], ids=["today's", "of the first release"])
def test_batches_by_token_count_that_were_grouped_otherwise_are_named(base_folder, capsys, stores_layout):
    data = {"batch_tokens": 8, "max_length": 8}
    assert train(base_folder, ROWS, data=data, training=KEYS | {"max_steps": 2}) == 0
    if not stores_layout:
        state = json.loads((file := Path("out/checkpoint-2/trainer_state.json")).read_text())
        del state["stateful_callbacks"]["tuning_data_batch_layout"]
        file.write_text(json.dumps(state))
    assert train(base_folder, ROWS, data=data, training=KEYS) == 0
    assert ("may repeat some rows" in capsys.readouterr().err) != stores_layout
