"""A stream is one sequence of rows, whichever ranks and workers serve it. Real ranks are in `test_replicas.py`."""

import json
import random
from collections import Counter
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainerCallback, TrainingArguments
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from tests.released import positions
from tests.released.inputs import write_inputs
from tests.samples import arguments, first_ids, numbered, template, tiny_llama, tiny_t5, write_jsonl
from tests.stream.steps import MIX, UNEVEN, hardware, rows_of, steps_of
from tuning_data import ConfigError
from tuning_data.stream.lanes import Turns, Worker

RECIPES = {
    "rows": {"datasets": [UNEVEN]},
    "packed mix": {"datasets": MIX, "packing": True, "max_length": 12, "stop": "all_exhausted"},
    "text": {"datasets": [UNEVEN], "stage": "pt", "max_length": 7},
    "saved": {"datasets": [UNEVEN], "tokenized_path": "saved"},
}


def loaders(data, ranks, batch_size, state=None, workers=0):
    found = [
        data.train_dataloader(batch_size, rank=rank, world_size=ranks, num_workers=workers) for rank in range(ranks)
    ]
    for loader in found if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return found


def in_steps(own_loaders, steps):
    return [row for step in islice(zip(*own_loaders), steps) for batch in step for row in rows_of(batch)]


@pytest.mark.parametrize("seed", range(200))
def test_the_arithmetic_agrees_with_the_slots_written_out(seed):
    lanes, stride, workers, batch_size, start = (random.Random(seed + part / 10).randint(1, 6) for part in range(5))
    turns = Turns(lanes, stride)
    slots = [(lane, turn * stride + row) for turn in range(50) for lane in range(lanes) for row in range(stride)]
    assert all(turns.slot_of(*own) == slot for slot, own in enumerate(slots))
    assert [turns.rows_before(start, lane) for lane in range(lanes)] == [
        sum(own == lane for own, _ in slots[:start]) for lane in range(lanes)
    ]
    runs = turns.rows_in(start, start + 20)
    assert [(lane, row) for lane, first, stop in runs for row in range(first, stop)] == slots[start : start + 20]
    needed = [set() for _ in range(workers)]
    for slot in range(lanes * stride * workers * batch_size):
        needed[slot // batch_size % workers].add((start + slot) // stride % lanes)
    assert [set(turns.lanes_of(Worker(index, workers), start, batch_size)) for index in range(workers)] == needed
    assert turns.are_apart(workers, start, batch_size) == (sum(map(len, needed)) == lanes)


@pytest.mark.parametrize("name", ["rows", "packed mix"])
def test_fixed_lanes_give_the_same_batches_with_any_workers(stream, name):
    data = stream(**RECIPES[name], lanes=4, buffer_size=40)
    passes = [[rows_of(batch) for batch in data.train_dataloader(3, num_workers=workers)] for workers in (0, 2, 3)]
    assert passes[0] == passes[1] == passes[2] and len(passes[0]) > 40


def test_lanes_default_to_ranks_times_workers(stream):
    default, fixed = (stream(UNEVEN, buffer_size=16, lanes=lanes) for lanes in (None, 4))
    assert in_steps(loaders(default, 2, 3, workers=2), 30) == in_steps(loaders(fixed, 1, 3), 60)


@pytest.mark.parametrize(("ranks", "is_once"), [(1, True), (2, True), (4, True), (3, False), (8, False)])
def test_no_row_is_tokenized_twice_where_ranks_divide_the_lanes(stream, encoded, caplog, ranks, is_once):
    data = stream(numbered(120), lanes=4, buffer_size=16)
    served = [row[0] for loader in loaders(data, ranks, 3) for batch in loader for row in rows_of(batch)]
    assert sorted(served) == list(range(100, 220)) and data.report.datasets["rows"].rows_read <= 120
    assert (len(encoded) == 120) == is_once == ("tokenized more than once" not in caplog.text)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("seed", range(3))
def test_a_loop_goes_on_with_the_sequence_through_any_changes_of_hardware(stream, name, seed):
    rng = random.Random(seed)
    data = stream(**RECIPES[name], lanes=rng.randint(1, 5), buffer_size=None if name == "saved" else 40)
    stride = rng.randint(1, 4)
    (whole,), (unbroken,) = loaders(data, 1, stride), loaders(data, 1, stride)
    expected = [row for batch in whole for row in rows_of(batch)]
    served, state = in_steps([unbroken], 2), unbroken.state_dict()
    for _ in range(3):
        own = loaders(data, rng.randint(1, 3), rng.randint(1, 4), state)
        served += in_steps(own, 3)
        state = rng.choice(own).state_dict()  # with no process group, it knows only its own lanes' buffers
    assert served == expected[: len(served)]
    rest = [row for loader in loaders(data, 2, 5, state) for batch in loader for row in rows_of(batch)]
    assert Counter(served + rest) == Counter(expected)


def test_the_next_epoch_keeps_the_lanes_and_other_lanes_are_warned_of(stream, caplog):
    data = stream(UNEVEN, buffer_size=16)
    first = loaders(data, 2, 3)
    in_steps(first, 1)
    (resumed,) = loaders(stream(UNEVEN, buffer_size=16, lanes=5), 1, 6, first[0].state_dict())
    for loader in (*first, resumed):
        loader.set_epoch(1)
    assert in_steps([resumed], 20) == in_steps(first, 20)
    assert "`lanes` has no effect on a resumed stream, which keeps its 2" in caplog.text


def test_a_resumed_lane_makes_only_one_buffer_again_on_other_hardware(make, encoded, small_shards):
    data = make(write_jsonl("a.jsonl", numbered(4000)), streaming=True, lanes=4, buffer_size=32)
    (loader,) = loaders(data, 1, 50)
    list(islice(loader, 70))
    encoded.clear()
    assert len(in_steps(loaders(data, 3, 7, loader.state_dict()), 10)) == 210 and len(encoded) < 1200


def test_a_dataset_with_fixed_lanes_is_one_sequence_however_it_is_split(stream):
    dataset = stream(numbered(60), lanes=4, buffer_size=8).train_dataset
    shards = [first_ids(dataset.shard(3, index)) for index in range(3)]
    assert list(chain(*zip(*shards))) == first_ids(dataset)


def test_a_version_1_position_resumes_on_other_hardware(smol):
    write_inputs()
    data, state = positions.data_of("two_ranks", {"smol": smol}), positions.sample_of("two_ranks")["position"]
    assert in_steps(loaders(data, 1, 4, state), 9) == in_steps(loaders(data, 2, 2, state), 9)


def test_a_version_1_position_under_tensor_parallelism_has_a_lane_for_each_replica(smol):
    write_inputs()
    name = "two_ranks_trainer"
    data, state = positions.data_of(name, {"smol": smol}), positions.sample_of(name)["position"]
    of_four_ranks = state | {"layout": state["layout"] | {"ranks": 4}}
    assert loaders(data, 1, 2, of_four_ranks)[0].state_dict() == loaders(data, 1, 2, state)[0].state_dict()


@pytest.mark.parametrize("kinds", [(Trainer, TrainingArguments), (SFTTrainer, SFTConfig)])
def test_a_trainers_steps_hold_the_same_rows_with_other_workers_and_batch_sizes(stream, llama2, kinds):
    def run(resume, *layout, **options):
        data = stream(**RECIPES["packed mix"], buffer_size=16)
        return steps_of(kinds, data, tiny_llama(llama2), resume, **hardware(*layout), **options)

    whole = run(None, 2, 3, 2)
    assert run("out/checkpoint-3", 0, 2, 3, save_strategy="steps", output_dir="second") == whole[3:]
    assert run("second/checkpoint-6", 3, 6, 1) == whole[6:]
    assert list(chain(*run("out/checkpoint-3", 0, 5, 1))) == list(chain(*whole[3:]))[:25]


def test_reading_the_stream_while_a_trainer_does_leaves_its_position_alone(stream, llama2):
    data = stream(UNEVEN, buffer_size=8)

    class Curious(TrainerCallback):
        def on_step_begin(self, *_, **__):
            list(data.train_dataset.shuffle(seed=0, buffer_size=2).take(2))
            (loader := data.train_dataloader(4)).set_epoch(1)
            list(islice(loader, 9))

    kinds = lambda callbacks, **keys: Trainer(callbacks=[*callbacks, Curious()], **keys), TrainingArguments
    whole = steps_of(kinds, data, tiny_llama(llama2), max_steps=5, **hardware(0, 4, 1))
    assert steps_of(kinds, data, tiny_llama(llama2), "out/checkpoint-3", max_steps=5, **hardware(0, 4, 1)) == whole[3:]


@pytest.mark.parametrize(
    ("ranks", "batch_size", "served", "cause"),
    [
        (3, 3, 6, "evenly among the 3 DataLoader workers"),
        (2, 2, 6, "batches have 2 rows"),
        (2, 3, 7, "middle of a lane's turn"),
    ],
)
def test_the_warning_of_shared_lanes_names_the_cause(stream, caplog, ranks, batch_size, served, cause):
    data = stream(numbered(30))
    state = data.train_dataloader(3).state_dict() | {"lanes": 2, "stride": 3, "served": served}
    in_steps(loaders(data, ranks, batch_size, state), 1)
    assert cause in caplog.text


def test_the_noise_of_ul2_is_the_same_on_other_hardware(make, t5):
    def run(resume, *layout):
        data = make(numbered(60, 30), t5, stage="ul2", max_length=32, streaming=True, buffer_size=8)
        return steps_of((Seq2SeqTrainer, Seq2SeqTrainingArguments), data, tiny_t5(t5), resume, **hardware(*layout))

    whole = run(None, 2, 2, 1)
    assert run("out/checkpoint-3", 0, 1, 2) == whole[3:] and len(set(chain(*whole))) == 16


def test_a_trainer_that_tokenizes_resumes_on_other_hardware_and_its_looks_cost_one_buffer(stream, llama2):
    pairs = [{"prompt": f"{number} + 1?", "chosen": f"{number + 1}", "rejected": "no"} for number in range(90)]
    read = []

    def run(resume, *layout):
        entry = {"path": pairs, "handlers": [lambda row: read.append(row) or row]}
        data = stream(entry, stage="dpo", chat_template=template("mistral"), buffer_size=40)
        tiny_llama(llama2).save_pretrained("model")
        steps = steps_of((DPOTrainer, DPOConfig), data, "model", resume, "input_ids", **hardware(*layout))
        return list(map(sorted, steps))

    whole = run(None, 2, 4, 1)
    assert len(read) <= 90 + 45  # by this process: the sample of replies, and one buffer
    assert run("out/checkpoint-3", 0, 2, 2) == whole[3:]


def test_token_batches_resume_in_a_trainer_and_stay_grouped_as_they_were(stream, llama2):
    def run(resume, workers, **options):
        data = stream(UNEVEN, max_length=8, batch_tokens=24, buffer_size=16)
        keys = {"dataloader_num_workers": workers, "gradient_accumulation_steps": 2} | options
        return steps_of((SFTTrainer, SFTConfig), data, tiny_llama(llama2), resume, **keys)

    whole = run(None, 2)
    assert run("out/checkpoint-3", 0, pad_to_multiple_of=8) == whole[3:] and min(map(len, whole)) > 2
    state = json.loads((file := Path("out/checkpoint-3/trainer_state.json")).read_text())
    state["stateful_callbacks"][positions.STATE_KEY]["rules"]["token_batches"]["flatten"] = True
    file.write_text(json.dumps(state))
    with pytest.raises(ConfigError, match="one long sequence.*same attention"):
        run("out/checkpoint-3", 0)


def test_under_ulysses_a_loaded_batch_lasts_for_several_steps(stream, llama2, monkeypatch):
    monkeypatch.setattr("tuning_data.adapters.stream_in_trainer.parallelism_of", lambda _: SimpleNamespace(sp_size=2))
    steps_of((Trainer, TrainingArguments), stream(UNEVEN), tiny_llama(llama2), **hardware(0, 5, 2))
    state = json.loads(Path("out/checkpoint-6/trainer_state.json").read_text())
    assert state["stateful_callbacks"][positions.STATE_KEY]["served"] == 6 * 5


def test_the_trainers_dataset_is_the_real_stream_for_whoever_reads_it(stream, llama2):
    data = stream(UNEVEN, packing=True, max_length=12, buffer_size=16)
    dataset = data.trainer_kwargs(tiny_llama(llama2), arguments(max_steps=1, dataloader_num_workers=2))["train_dataset"]
    expected = [row["input_ids"] for row in islice(data.train_dataset, 20)]
    for _ in range(2):
        assert [row["input_ids"].tolist() for row in islice(dataset, 20)] == expected


@pytest.mark.parametrize("streaming", [False, True])
def test_a_loop_may_give_its_own_rank(make, streaming):
    data = make(numbered(12), streaming=streaming)
    own, (alone,) = loaders(data, 3, 2), loaders(data, 1, 6)
    first, second = in_steps(own, 9), in_steps(loaders(data, 3, 2), 9)
    assert sorted(first) == sorted(in_steps([alone], 9)) and len(set(first)) == 12 and first == second
    for loader in own:
        loader.set_epoch(4)
    assert in_steps(own, 9) != first and (streaming or len(own[0]) == 2)
    for given in ({"rank": 0}, {"rank": 2, "world_size": 2}, {"rank": "0", "world_size": 2}):
        with pytest.raises(ConfigError, match="both `rank` and `world_size`"):
            data.train_dataloader(2, **given)


def test_a_batch_size_of_nothing_is_refused(stream):
    with pytest.raises(ConfigError, match="above 0"):
        stream(UNEVEN).train_dataloader(0)
