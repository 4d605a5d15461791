import copy
import gzip
import json
import pickle
import shutil
from collections import Counter
from itertools import islice
from pathlib import Path

import datasets
import pytest
import torch
from accelerate import Accelerator
from datasets.distributed import split_dataset_by_node
from transformers import Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from tests.samples import ROOT, arguments, chats, documents, first_ids, numbered, tiny_llama, write_jsonl
from tuning_data import ConfigError, DataError


def ids_in(batches):
    return [batch["input_ids"].tolist() for batch in batches]


@pytest.mark.parametrize("packing", [False, True])
def test_a_pass_holds_what_indexed_data_holds(make, small_shards, packing):
    keys = {"datasets": [write_jsonl("a.jsonl", chats(90)), chats(20, seed=1)], "packing": packing, "max_length": 80}
    data, indexed = make(**keys, streaming=True, buffer_size=32), make(**keys)
    assert isinstance(data.train_dataset, datasets.IterableDataset)
    assert sorted(documents(data.train_dataset)) == sorted(documents(indexed.train_dataset))
    for name, own in data.report.datasets.items():
        expected = indexed.report.datasets[name]
        assert (own.rows_read, own.rows_cut, own.dropped, own.trained_tokens) == (
            expected.rows_read,
            expected.rows_cut,
            expected.dropped,
            expected.trained_tokens,
        )


def test_streamed_text_loses_no_token(stream):
    rows = stream(numbered(40, 11), stage="pt", max_length=8, buffer_size=16).train_dataset
    assert Counter(index for row in rows for index in row["input_ids"]) == dict.fromkeys(range(100, 140), 11)


@pytest.mark.parametrize(("lanes", "count"), [(2, 7), (3, 50), (4, 9000)])
def test_each_lane_tokenizes_only_its_share_of_one_file(make, encoded, small_shards, lanes, count):
    dataset = make(write_jsonl("a.jsonl", numbered(count)), streaming=True, buffer_size=count // 3).train_dataset
    shares = [first_ids(split_dataset_by_node(dataset, rank, lanes)) for rank in range(lanes)]
    assert sorted(index for share in shares for index in share) == list(range(100, 100 + count))
    assert len(encoded) == count
    assert max(map(len, shares)) - min(map(len, shares)) <= max(count // 100, 1)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_share_a_rank_and_never_see_held_out_rows(stream, start):
    data = stream({"path": write_jsonl("a.jsonl", numbered(24)), "handlers": [lambda row: row]}, eval_size=4)
    loader = torch.utils.data.DataLoader(
        data.train_dataset.shard(2, 0), None, num_workers=2, multiprocessing_context=start
    )
    assert first_ids(data.eval_dataset) == [100, 101, 102, 103]
    assert sorted(first_ids(loader) + first_ids(data.train_dataset.shard(2, 1))) == list(range(104, 124))


def test_a_fraction_is_held_out_by_content(stream):
    data = stream(numbered(200) * 2, eval_size=0.2)
    held, kept = Counter(first_ids(data.eval_dataset)), Counter(first_ids(data.train_dataset))
    assert 25 < len(held) < 55 and not held & kept and held + kept == Counter(first_ids(numbered(200) * 2))


@pytest.mark.parametrize("paths", [[["a.jsonl", "b.jsonl"]], ["a.jsonl", "b.jsonl"]])
def test_files_are_mixed_from_the_start(stream, paths):
    write_jsonl("a.jsonl", numbered(1, first=10) * 500)
    write_jsonl("b.jsonl", numbered(1, first=20) * 500)
    assert 30 < first_ids(islice(stream(datasets=paths, buffer_size=20).train_dataset, 100)).count(10) < 70


def test_epochs_differ_and_repeat_under_persistent_workers(stream):
    dataset = stream(numbered(30)).train_dataset
    loader, orders = torch.utils.data.DataLoader(dataset, None, num_workers=2, persistent_workers=True), []
    for epoch in (0, 1, 0, 1):
        dataset.set_epoch(epoch)
        orders.append(first_ids(loader))
    assert orders[0] != orders[1] and orders[:2] == orders[2:] and sorted(orders[1]) == list(range(100, 130))


@pytest.mark.parametrize(
    ("stop", "counts"),
    [("first_exhausted", (90, 30)), ("all_exhausted", (300, 100)), ("all_exhausted_without_replacement", (90, 100))],
)
@pytest.mark.parametrize("buffer_size", [16, 16384])
def test_weights_and_stop_rules(stream, stop, counts, buffer_size):
    entries = [{"path": numbered(90), "weight": 3}, {"path": numbered(100, first=200), "weight": 1}]
    served = Counter(
        index // 100 for index in first_ids(stream(datasets=entries, stop=stop, buffer_size=buffer_size).train_dataset)
    )
    assert (served[1], served[2]) == pytest.approx(counts, abs=2)


def test_limits_bad_rows_and_emptiness(stream):
    path = write_jsonl("a.jsonl", [*numbered(5), {"x": 1}])
    assert sorted(first_ids(stream({"path": path, "max_samples": 3}).train_dataset)) == [100, 101, 102]
    with pytest.raises(DataError, match=r"a\.jsonl:6"):
        list(stream(path).train_dataset)
    skipping = stream(path, on_bad_row="skip")
    assert len(list(skipping.train_dataset)) == 5 and skipping.report.datasets["a"].dropped == {"bad row": 1}
    with pytest.raises(DataError, match="left empty"):
        list(stream(numbered(3, length=1)).train_dataset)


def test_a_saved_folder_streams(stream, make, llama2):
    rows = make(numbered(30), llama2, packing=True, max_length=8, tokenized_path="saved").train_dataset.to_list()
    streamed = list(stream(tokenized_path="saved").train_dataset)
    assert streamed != rows and sorted(map(str, streamed)) == sorted(map(str, rows))


@pytest.mark.parametrize("stop", ["first_exhausted", "all_exhausted"])
def test_a_loop_resumes_at_every_batch(stream, small_shards, stop):
    lines = "".join(json.dumps({"input_ids": [n] * (2 + n % 5)}) + "\n" for n in range(10, 70))
    Path("b.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    entries = [{"path": write_jsonl("a.jsonl", numbered(50)), "weight": 2}, {"path": "b.jsonl.gz", "weight": 1}]
    data = stream(datasets=entries, packing=True, max_length=12, buffer_size=8, stop=stop)
    loader, whole, states = data.train_dataloader(2), [], []
    for batch in loader:
        whole.append(batch["input_ids"].tolist())
        states.append(json.loads(json.dumps(loader.state_dict())))
    following = ids_in(loader)
    for done, state in enumerate(states, 1):
        resumed = data.train_dataloader(2)
        resumed.load_state_dict(state)
        assert ids_in(resumed) == whole[done:]
    assert ids_in(resumed) == following != whole


def test_accelerate_saves_and_loads_the_position(stream):
    def prepared():
        accelerator = Accelerator(cpu=True)
        loader = accelerator.prepare(stream(numbered(50), buffer_size=8).train_dataloader(1, num_workers=2))
        accelerator.register_for_checkpointing(loader)
        return accelerator, loader

    accelerator, loader = prepared()
    batches = iter(loader)
    list(islice(batches, 13))
    accelerator.save_state("state")
    accelerator, resumed = prepared()
    accelerator.load_state("state")
    assert ids_in(resumed) == ids_in(batches)


def test_resuming_does_not_tokenize_what_it_skips(make, encoded, small_shards):
    data = make(write_jsonl("a.jsonl", numbered(5000)), streaming=True, buffer_size=64)
    loader = data.train_dataloader(100)
    list(islice(loader, 45))
    resumed = data.train_dataloader(100)
    resumed.load_state_dict(loader.state_dict())
    encoded.clear()
    assert len(list(resumed)) == 5 and len(encoded) < 600


def test_a_lane_that_was_dealt_only_dropped_rows_goes_on(stream, llama2):
    data = stream([{"input_ids": [n] * (50 if n % 2 else 3)} for n in range(10, 50)], max_length=10, overflow="drop")
    args = arguments(max_steps=6, dataloader_num_workers=2)
    assert Trainer(**data.trainer_kwargs(tiny_llama(llama2), args)).train().global_step == 6


def test_concatenated_datasets_advance_by_their_sizes(stream):
    paths = [write_jsonl("a.jsonl", numbered(1, first=10) * 2000), write_jsonl("b.jsonl", numbered(1, first=20) * 200)]
    assert first_ids(islice(stream(datasets=paths, buffer_size=64).train_dataset, 550)).count(20) == pytest.approx(
        50, abs=8
    )


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_each_version_of_the_position_opens(make, version):
    state = json.loads((ROOT / "tests" / "formats" / version / "stream.json").read_text())
    loader = make(write_jsonl("a.jsonl", numbered(20)), streaming=True, buffer_size=8).train_dataloader(2)
    loader.load_state_dict(state["position"])
    assert ids_in(loader) == state["remaining"]


def run(stream, tokenizer, kinds, resume=None, **options):
    data = stream([{"input_ids": [n] * (2 + n % 7)} for n in range(10, 50)], packing=True, max_length=12, buffer_size=8)
    model, seen = tiny_llama(tokenizer, attention_dropout=0.3), []
    model.model.register_forward_pre_hook(
        lambda module, _, inputs: seen.append(inputs["input_ids"].tolist()) if module.training else None,
        with_kwargs=True,
    )
    keys = {
        "max_steps": 9,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "save_strategy": "steps",
        "save_steps": 5,
    }
    kinds[0](**data.trainer_kwargs(model, arguments(kinds[1], **keys | options))).train(resume)
    return seen, model.state_dict()


@pytest.mark.parametrize("kinds", [(Trainer, TrainingArguments), (SFTTrainer, SFTConfig)])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_trainer_resumes_to_the_same_bits_after_the_stream_has_wrapped(stream, llama2, kinds, workers):
    batches, weights = run(stream, llama2, kinds, dataloader_num_workers=workers)
    shutil.move("out/checkpoint-5", "moved")
    resumed_batches, resumed_weights = run(stream, llama2, kinds, "moved", dataloader_num_workers=workers)
    assert len(batches) == 27 and resumed_batches == batches[15:]
    assert all(torch.equal(weights[name], resumed_weights[name]) for name in weights)


def test_a_trainer_resumes_with_other_accumulation_or_from_the_start(stream, llama2, caplog):
    kinds = Trainer, TrainingArguments
    batches, _ = run(stream, llama2, kinds)
    assert run(stream, llama2, kinds, "out/checkpoint-5", gradient_accumulation_steps=1)[0] == batches[15:19]
    assert run(stream, llama2, kinds, "out/checkpoint-5", ignore_data_skip=True)[0] == batches[:12]
    assert caplog.text.count("read from its start again") == 1
    with pytest.raises(ConfigError, match="max_steps"):
        run(stream, llama2, kinds, max_steps=-1)


def test_held_out_rows_are_counted_as_indexed_data_counts_them(stream):
    data = stream(numbered(20), eval_size=3)
    assert len(list(data.train_dataset)) == 17
    report = data.report.datasets["rows"]
    assert (report.rows_read, report.rows_kept, report.rows_held_out, report.dropped) == (20, 20, 3, {})


@pytest.mark.parametrize("size", [0.0001, 5])
def test_a_split_that_leaves_a_side_empty_names_the_option(stream, size):
    with pytest.raises(DataError, match="eval_size"):
        list(stream(numbered(5), eval_size=size).train_dataset)


def test_an_empty_file_and_a_long_row_are_named(stream):
    with pytest.raises(DataError, match="'a' is empty"):
        stream(write_jsonl("a.jsonl", [])).prepare()
    path = write_jsonl("a.jsonl", [*numbered(7), *numbered(1, length=9)])
    with pytest.raises(DataError, match=r"^a\.jsonl:8: the row has 9 tokens"):
        list(stream(path, max_length=8, overflow="error", buffer_size=16).train_dataset.shard(2, 1))


def test_bad_rows_of_every_buffer_are_written(stream):
    data = stream(write_jsonl("a.jsonl", [*numbered(3), {"x": 1}] * 8), on_bad_row="skip", buffer_size=8)
    assert len(list(data.train_dataset)) == 24
    lines = Path(data.report.datasets["a"].rejected_file).read_text().splitlines()
    assert [json.loads(line)["place"] for line in lines] == [f"a.jsonl:{line}" for line in range(4, 33, 4)]


def test_a_stream_is_the_same_when_pickled_or_resharded(stream):
    dataset = stream({"path": numbered(20), "handlers": [lambda row: row]}).train_dataset
    assert first_ids(pickle.loads(pickle.dumps(dataset))) == first_ids(dataset.reshard()) == first_ids(dataset)


def test_a_loop_may_choose_its_epoch_without_losing_its_position(stream):
    data = stream(numbered(20))
    loader, resumed = data.train_dataloader(2), data.train_dataloader(2)
    first, second = ids_in(loader), ids_in(loader)
    loader.set_epoch(1)
    assert ids_in(islice(loader, 3)) == second[:3] != first[:3]
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(1)
    assert ids_in(resumed) == second[3:]
    with pytest.raises(ConfigError, match="Remove `drop_last`, `shuffle` and `sampler`"):
        data.train_dataloader(2, shuffle=True)


def test_a_rank_that_runs_out_of_prompts_gets_empty_batches(stream, monkeypatch):
    other_rank = iter([0, 1, None])
    monkeypatch.setattr("tuning_data.adapters.stream_in_loop.from_all_ranks", lambda own: [own, next(other_rank)])
    loader = stream([{"prompt": "a"}], stage="prompt").train_dataloader(1, rank=0, world_size=2)
    assert list(loader) == [[{"prompt": "a"}], []]


def test_a_saved_folder_gives_a_trainer_pass_after_pass(stream, llama2):
    args = arguments(max_steps=9, dataloader_num_workers=2)
    dataset = stream(numbered(10), tokenized_path="saved").trainer_kwargs(tiny_llama(llama2), args)["train_dataset"]
    served = first_ids(islice(dataset, 20))
    assert sorted(served[:10]) == sorted(served[10:]) == list(range(100, 110)) and served[:10] != served[10:]


def test_a_copy_of_the_trainers_dataset_resumes_too(stream, llama2):
    def copying(train_dataset, **others):
        return Trainer(train_dataset=copy.deepcopy(train_dataset), **others)

    batches, _ = run(stream, llama2, (copying, TrainingArguments))
    assert run(stream, llama2, (copying, TrainingArguments), "out/checkpoint-5")[0] == batches[15:]
