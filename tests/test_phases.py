"""`phases`, for indexed, saved and streamed data alike. Trainers are in `adapters/test_phases.py`."""

import json
import random
from collections import Counter
from itertools import chain, islice
from pathlib import Path

import datasets
import pytest

from tests.phased import DATASETS, FIRST_OF_MATH, KINDS_OF_DATA, PHASED, PHASES, check_phases, math_in
from tests.processes import command
from tests.samples import chats, documents, first_ids, numbered, write_jsonl
from tuning_data import ConfigError, DataError

STREAMED = {"streaming": True}
BOTH = pytest.mark.parametrize("kind", [{}, STREAMED], ids=["indexed", "streamed"])
ALL_KINDS = pytest.mark.parametrize("kind", KINDS_OF_DATA.values(), ids=KINDS_OF_DATA)
APART = [{"size": 60, "weights": {"web": 1}}, {"size": 30, "weights": {"math": 2, "web": 0}}]
UNEVEN = [
    {"name": name, "path": [{"input_ids": [first + at] * (2 + at % 7)} for at in range(100)]}
    for name, first in (("web", 10), ("math", FIRST_OF_MATH))
]


@pytest.fixture
def phased(make, llama2):
    return lambda **keys: make(**{"tokenizer": llama2, **PHASED, **keys})


def ids_of(batches):
    return [first for batch in batches for first in batch["input_ids"][:, 0].tolist()]


def with_math(rows):
    return [DATASETS[0], {"name": "math", "path": numbered(rows, first=FIRST_OF_MATH)}]


@ALL_KINDS
def test_each_phase_has_its_size_and_its_weights_and_no_row_comes_twice(phased, kind, caplog):
    data = phased(**kind)
    check_phases(first_ids(data.train_dataset))
    check_phases(ids_of(data.train_dataloader(8)))
    assert "Phase" not in caplog.text and "no effect" not in caplog.text


@pytest.mark.parametrize("seed", range(16))
def test_a_phase_ends_at_the_same_row_whatever_the_lanes_and_batches(phased, seed):
    rng = random.Random(seed)
    kind = KINDS_OF_DATA["saved and streamed"] if seed % 4 == 0 else STREAMED | {"buffer_size": rng.choice([24, 99])}
    data, ranks, size = phased(**kind, lanes=rng.randint(1, 5)), rng.choice([1, 2, 4]), rng.choice([1, 2, 5])
    loaders = [data.train_dataloader(size, rank=rank, world_size=ranks) for rank in range(ranks)]
    check_phases(ids_of(chain.from_iterable(zip(*loaders))))


@pytest.mark.parametrize("seed", range(12))
def test_a_stream_resumes_anywhere_in_its_phases(phased, seed):
    rng = random.Random(seed)
    keys = {"tokenized_path": "saved"} if seed % 4 == 0 else {"buffer_size": rng.choice([24, 50])}
    keys |= {"datasets": UNEVEN, "lanes": rng.randint(1, 3), "packing": seed % 2 == 1, "max_length": 11}
    keys |= {"stop": rng.choice(["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"])}
    keys |= {"mix_by": rng.choice(["rows", "tokens"]), "stage": rng.choice(["sft", "pt"]), **STREAMED}
    loader = phased(**keys).train_dataloader(2)
    steps = [(batch["input_ids"].tolist(), json.loads(json.dumps(loader.state_dict()))) for batch in loader]
    for done in rng.sample(range(len(steps)), 2):
        loader = phased(**keys).train_dataloader(2)
        loader.load_state_dict(steps[done][1])
        assert [batch["input_ids"].tolist() for batch in loader] == [batch for batch, _ in steps[done + 1 :]]


@ALL_KINDS
@pytest.mark.parametrize(
    "keys",
    [
        {"packing": True},
        {"batch_tokens": 24},
        {"batch_tokens": 24, "packing": True},
        {"packing": True, "share_prefixes": True},
    ],
)
def test_no_pack_or_batch_crosses_the_end_of_a_phase(phased, kind, keys):
    loader = phased(datasets=UNEVEN, phases=APART, max_length=12, **kind, **keys).train_dataloader(1)
    batches = [{first for first in batch["input_ids"].flatten().tolist() if first >= 10} for batch in loader]
    sides = [{first >= FIRST_OF_MATH for first in batch} for batch in batches]
    end = sides.index({True})
    assert sides == [{False}] * end + [{True}] * (len(sides) - end)
    assert sum(map(len, batches[:end])) == 60 > end


def test_packs_are_not_served_by_length(phased):
    packs = phased(datasets=UNEVEN, phases=APART[:1], packing=True, max_length=12).train_dataset
    longest = [max(lengths) for lengths in packs["seq_lengths"]]
    assert longest not in (sorted(longest), sorted(longest, reverse=True))


@BOTH
@pytest.mark.parametrize("unit", ["tokens", "trained_tokens"])
def test_sizes_and_weights_are_in_the_unit_of_mix_by(make, smol, kind, unit):
    sets = [{"name": "short", "path": chats(200)}, {"name": "long", "path": chats(99, seed=1, low=30, high=40)}]
    phases = [{"size": 3000, "weights": {"short": 3, "long": 1}}, {"size": 2000, "weights": {"long": 1}}]
    data = make(datasets=sets, phases=phases, mix_by=unit, **kind)
    rows, column = list(data.train_dataset), "input_ids" if unit == "tokens" else "labels"
    costs, first = [sum(index != -100 for index in row[column]) for row in rows], data.report.phases[0]
    end = next(at for at in range(len(rows)) if sum(costs[:at]) == first.served)
    assert abs(first.served - 3000) <= max(costs) / 2 and first.datasets["short"].share == pytest.approx(0.75, abs=0.06)
    is_long = [min(len(turn) for turn in smol.decode(row["input_ids"]).split("<|im_end|>")[1:-1]) > 140 for row in rows]
    assert all(is_long[end:]) and not all(is_long[:end])


def test_the_rounding_of_many_lanes_cancels(phased, caplog):
    data = phased(phases=[{"size": 16 * 5, "weights": {"web": 1}}, APART[1]], mix_by="tokens", lanes=16, **STREAMED)
    assert sum(first < FIRST_OF_MATH for first in first_ids(data.train_dataset)) == 20
    assert "longer than a lane's part of phase 2" in caplog.text and "of phase 1" not in caplog.text


@pytest.mark.parametrize(("weight", "tokens"), [(9, 3200), (4, 6400)])
def test_long_documents_keep_their_share_on_many_lanes(phased, weight, tokens, caplog):
    sets = [
        {"name": "web", "path": numbered(99, 320, 10)},
        {"name": "math", "path": numbered(99, 8, FIRST_OF_MATH) * 99},
    ]
    phases = [{"size": 32000, "weights": {"web": 1, "math": weight}}] * 2
    data = phased(datasets=sets, phases=phases, stage="pt", mix_by="tokens", lanes=32, **STREAMED)
    list(data.train_dataset)
    for phase in data.report.phases[:2]:
        assert phase.datasets["web"].served == pytest.approx(tokens, rel=0.21) and abs(phase.served - 32000) < 1500
    assert "rough" not in caplog.text


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize(("unit", "size"), [("tokens", 6400), ("rows", 200)])
def test_a_stream_counts_overlap_as_indexed_data_does(phased, packing, unit, size):
    sets = [{"name": name, "path": numbered(99, 70, first)} for name, first in (("web", 10), ("math", FIRST_OF_MATH))]
    keys = {"stage": "pt", "max_length": 32, "overlap": 8, "mix_by": unit, "packing": packing}
    keys |= {"datasets": sets, "phases": [APART[0] | {"size": size}, {"weights": {"math": 1}}]}
    indexed, streamed = (first_ids(phased(**keys, **kind).train_dataset) for kind in ({}, STREAMED))
    assert abs((len(indexed) - math_in(indexed)) - (len(streamed) - math_in(streamed))) <= 3


@BOTH
def test_with_repeats_every_row_still_comes_once_before_any_comes_again(phased, kind):
    phases = [{"size": size, "weights": {"math": 1}} for size in (55, 55, 165)]
    data = phased(datasets=[DATASETS[1] | {"repeats": 2.5}], phases=phases, **kind)
    ids = first_ids(data.train_dataset)
    assert len(set(ids[:110])) == 110
    assert [own.datasets["math"].repeats for own in data.report.phases] == pytest.approx([0.5, 0.5, 1.5], abs=0.01)


def test_a_registrys_name_may_have_a_dot(phased):
    write_jsonl("registry/a.jsonl", [{"instruction": "a", "output": "b"}] * 9)
    Path("registry/dataset_info.json").write_text('{"a.v1": {"file_name": "a.jsonl"}}')
    keys = {"dataset_dir": "registry", "datasets": ["a.v1"], "chat_template": "chatml"}
    assert len(phased(**keys, phases=[{"size": 4, "weights": {"a.v1": 1}}]).train_dataset) == 4


@pytest.mark.parametrize("stage", ["pt", "ul2"])
def test_a_stream_of_text_has_about_as_many_rows_in_a_phase_as_indexed_text(make, t5, stage):
    sets = [{"name": name, "path": [{"text": f"{name} " * 30}] * 900} for name in ("web", "math")]
    keys = {"datasets": sets, "stage": stage, "max_length": 64, "phases": [{**APART[0], "size": 150}, APART[1]]}
    (math,) = t5("math", add_special_tokens=False)["input_ids"][-1:]
    for kind, error in (({}, 0), (STREAMED, 10)):
        rows = make(tokenizer=t5, **keys, **kind).train_dataset
        assert abs(next(at for at, row in enumerate(rows) if math in row["input_ids"]) - 150) <= error


def test_another_epoch_of_indexed_data_repeats_the_phases(phased):
    loader = phased().train_dataloader(8)
    first, second = ids_of(loader), ids_of(loader)
    assert first != second and set(first[:160]) == set(second[:160]) and len(second) == 200


def test_a_stream_goes_on_with_the_last_weights(phased, caplog):
    loader = (data := phased(**STREAMED, buffer_size=20)).train_dataloader(4)
    first = ids_of(loader)
    assert math_in(first[200:280]) == 60 and len(set(first)) == len(first) and math_in(first) == 110
    assert "epoch 0" not in caplog.text
    assert [(own.name, own.served) for own in data.report.phases[1:]] == [
        ("phase 2", 40),
        ("afterwards", len(first) - 200),
    ]
    assert math_in(ids_of(loader)[:80]) == 60 and "epoch 0" in caplog.text


def test_a_saved_stream_goes_on_with_the_rows_of_the_last_phase(phased, caplog):
    loader = phased(**KINDS_OF_DATA["saved and streamed"]).train_dataloader(4)
    first, second = ids_of(loader), ids_of(loader)
    assert sorted(first[160:]) == sorted(second) and first[160:] != second and "epoch 0" in caplog.text


@BOTH
@pytest.mark.parametrize(
    ("stop", "served", "words"),
    [
        ("first_exhausted", [[144, 16], [3, 9]], "ends early"),
        ("all_exhausted", [[144, 16], [10, 30]], "rows are repeated"),
        ("all_exhausted_without_replacement", [[144, 16], [31, 9]], "fill in"),
    ],
)
def test_a_phase_that_asks_for_too_much_follows_stop_and_says_so(phased, caplog, kind, stop, served, words):
    last = {"size": 20, "weights": {"web": 1}}
    data = phased(datasets=with_math(25), phases=[*PHASES, last], stop=stop, **kind)
    ids, end = first_ids(data.train_dataset), sum(map(sum, served))
    assert [math_in(ids[:160]), math_in(ids[160:end]), math_in(ids[end:])] == [16, served[1][1], 0]
    assert max(Counter(ids[: end + 20]).values()) == (2 if stop == "all_exhausted" else 1) and len(ids) >= end + 20
    first, second, third = data.report.phases[:3]
    assert [[own.served for own in phase.datasets.values()] for phase in (first, second)] == served
    assert second.datasets["math"].repeats == served[1][1] / 25
    assert (first.note, third.note) == (None, None) and words in second.note and "'math'" in second.note
    assert caplog.text.count(second.note) == 1 and second.note in str(data.report)


@BOTH
@pytest.mark.parametrize(
    ("stop", "web", "math"),
    [("first_exhausted", 175, 110), ("all_exhausted", 280, 424), ("all_exhausted_without_replacement", 280, 110)],
)
def test_a_last_phase_without_a_size_runs_until_stop(phased, kind, stop, web, math):
    data = phased(phases=[PHASES[0], {"weights": PHASES[1]["weights"]}], stop=stop, **kind)
    ids = first_ids(data.train_dataset)
    assert (len(ids) - math_in(ids), math_in(ids)) == (web, math) and data.report.phases[1].note is None


@pytest.mark.parametrize("stop", ["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"])
def test_a_dataset_with_fewer_rows_than_lanes_holds_nothing_up(phased, stop):
    data = phased(datasets=with_math(2), stop=stop, lanes=4, **STREAMED)
    ids = first_ids(data.train_dataset)
    assert set(ids) >= {FIRST_OF_MATH, FIRST_OF_MATH + 1} and len(ids) > 100 and data.report.phases[0].note


@pytest.mark.parametrize("stop", ["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"])
@pytest.mark.parametrize("keys", [{"lanes": 1}, {"lanes": 8}, {"lanes": 8, "tokenized_path": "saved"}])
def test_a_phase_has_its_rows_of_a_tiny_dataset_or_a_warning(phased, stop, keys, caplog):
    phases = [{"size": 40, "weights": {"web": 19, "math": 1}}, {"weights": {"web": 9, "math": 1}}]
    ids = first_ids(phased(datasets=with_math(2), phases=phases, stop=stop, **keys, **STREAMED).train_dataset)
    is_short = keys == {"lanes": 8} and stop != "all_exhausted"
    assert (math_in(ids[:40]) < 2) == is_short and caplog.text.count("'math' has too few rows") == is_short


def test_the_report_shows_each_phase(phased):
    report = phased(packing=True, max_length=16, tokenized_path="saved").report
    lines = [line.split() for line in str(report).splitlines()]
    assert ["phase", "2", "40", "40"] in lines and ["math", "30", "75.0%", "0.27"] in lines
    assert [phase["train_rows"] for phase in report.to_dict()["phases"]] == [40, 10]
    web = report.datasets["web"]
    assert (web.rows_kept, web.dropped, web.share) == (154, {"not reached by the phases": 126}, 0.77)
    assert 'args.train_sampling_strategy = "sequential"' in Path("saved/README.md").read_text()


def test_the_report_of_a_stream_sums_its_lanes(phased):
    data = phased(lanes=4, **STREAMED)
    assert len(list(islice(data.train_dataloader(8), 25))) == 25
    served = [{name: own.served for name, own in phase.datasets.items()} for phase in data.report.phases]
    assert served[:2] == [{"web": 144, "math": 16}, {"web": 10, "math": 30}]
    assert data.report.phases[0].datasets["web"].repeats is None and "phase 2" in str(data.report)


def test_a_folder_keeps_its_phases_and_refuses_others(phased, make, llama2):
    ids = first_ids(phased(tokenized_path="saved").train_dataset)
    assert first_ids(datasets.load_from_disk("saved")["train"]) == ids
    for keys in ({}, STREAMED, {"phases": PHASES}):
        check_phases(ids_of(make(tokenizer=llama2, tokenized_path="saved", **keys).train_dataloader(8)))
    with pytest.raises(DataError, match="`phases` was"):
        phased(tokenized_path="saved", phases=PHASES[::-1]).prepare()


@pytest.mark.parametrize("path", ["saved", "saved/train"])
def test_a_folder_that_is_read_as_a_dataset_is_said_to_lose_its_phases(phased, make, llama2, path, caplog):
    make(numbered(3), llama2, tokenized_path="plain").prepare()
    phased(tokenized_path="saved").prepare()
    assert len(make(path.replace("saved", "plain"), llama2).train_dataset) == 3 and "loses the order" not in caplog.text
    assert len(make(path, llama2).train_dataset) == 200 and "loses the order of its `phases`" in caplog.text


def test_a_stream_resumes_only_with_its_own_phases(phased):
    loader = phased(**STREAMED).train_dataloader(4)
    next(iter(loader))
    state = loader.state_dict()
    with pytest.raises(ConfigError, match="`phases` has changed"):
        phased(**STREAMED, phases=PHASES[::-1]).train_dataloader(4).load_state_dict(state)
    state["marks"]["0"]["buffer"]["state"]["phases"]["phase"] = 3
    loader.load_state_dict(state)
    with pytest.raises(DataError, match="outside this data"):
        next(iter(loader))


@BOTH
def test_held_out_rows_are_in_no_phase(phased, kind):
    data = phased(eval_size=10, **kind)
    held_out = {ids[0] for own in data.eval_dataset.values() for ids, _ in documents(own)}
    check_phases(ids := first_ids(data.train_dataset))
    assert len(held_out) == 20 and not held_out & set(ids)


@BOTH
def test_one_dataset_may_have_phases(phased, kind, caplog):
    keys = {"phases": [{"size": 300, "weights": {"web": 1}}], "stop": "all_exhausted"}
    ids = first_ids(phased(datasets=DATASETS[:1], **keys, **kind).train_dataset)
    assert (len(ids), len(set(ids))) == (300, 280) and "no effect" not in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"phases": [{"size": 5, "weights": {"maths": 1}}]}, "Phase 1 has a weight for 'maths'.*'math'"),
        ({"phases": [{"weights": {"web": 1}}, PHASES[1]]}, "Phase 1 needs a `size`, in rows"),
        ({"phases": [{"size": 5}]}, "phases.0.*weights: This key is required"),
        ({"phases": [{"size": 5, "weights": {"web": 0}}]}, "a weight above 0"),
        ({"phases": [{"size": 5, "weights": {"web": -1}}]}, "greater than or equal to 0"),
        ({"phases": [{"size": 0.9, "weights": {"web": 1}}]}, "phases.0.*size.*integer"),
        ({"mix": "concat"}, "`mix: concat`"),
    ],
)
def test_phases_that_cannot_work_are_refused_before_any_data_is_read(phased, keys, message):
    with pytest.raises(ConfigError, match=message):
        phased(**keys)


@BOTH
def test_what_the_phases_leave_without_effect_is_said(phased, kind, caplog):
    data = phased(datasets=[DATASETS[0] | {"weight": 5}, DATASETS[1]], phases=APART[:1], **kind)
    assert "`weight` has no effect with `phases`" in caplog.text and "gives 'math' a weight" in caplog.text
    assert math_in(ids := first_ids(data.train_dataset)) == 0 and len(ids) == (280 if kind else 60)


def test_a_phase_without_rows_is_said(phased, caplog):
    tiny = {"size": 1, "weights": {"web": 1}}
    assert len(phased(phases=[tiny, APART[0]], mix_by="tokens", packing=True, max_length=4).train_dataset) == 15
    assert "Phase 1 has no rows, as its `size` is less than half a row's tokens" in caplog.text
    with pytest.raises(DataError, match="Phase 1 has no rows"):
        phased(phases=[tiny], mix_by="tokens").prepare()
    phased(phases=[{"size": 280, "weights": {"web": 1}}, {"weights": {"web": 1, "math": 1}}]).prepare()
    assert "Phase 2 has no rows, as the recipe's `stop` rule ends it at once" in caplog.text


def test_a_recipe_may_write_sizes_and_names_as_people_do(model_folder, capsys):
    write_jsonl("2024.jsonl", chats(30)), write_jsonl("b.jsonl", chats(30, seed=1))
    phases = "[{size: 1e3, weights: {2024: 1}}, {size: 1_000, weights: {2024: 1, b: .5}}]"
    data = f"{{datasets: [2024.jsonl, b.jsonl], mix_by: tokens, cache_dir: cache, eval_size: 2, phases: {phases}}}"
    Path("recipe.yaml").write_text(f"model: {model_folder}\ndata: {data}\ntraining: {{use_cpu: true}}")
    for words in (["prepare"], ["inspect"]):
        assert not command(*words, "recipe.yaml")
        assert ["phase", "2", "1,000"] in [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert not command("inspect", "recipe.yaml", "--sample", 5) and "hase" not in capsys.readouterr().out
    assert not command("evaluate", "recipe.yaml")
