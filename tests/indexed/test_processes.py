"""Real processes: ranks, nodes, unrelated jobs, kills and Ray."""

import json
import os
import signal
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from tests.processes import SCRIPTS, Fork, free_port, launch_two, start
from tests.samples import chat, chats, first_ids, numbered, write_jsonl
from tuning_data import ConfigError, DataError


@pytest.fixture(scope="module")
def tokenizer_folder(tmp_path_factory, llama2):
    llama2.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


def firsts(run):
    return [line[0] for batch in run["batches"] for line in batch]


def test_two_ranks_under_accelerate_launch(tokenizer_folder):
    launch_two(SCRIPTS / "two_ranks.py", tokenizer_folder)
    first, second = ranks = [json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1)]
    assert first["world_size"] == 2
    assert Path("encoded0").read_text() == "." * 20 and not Path("encoded1").exists()
    assert sorted(firsts(first["indexed"]) + firsts(second["indexed"])) == list(range(100, 120))
    assert first["indexed"]["weights"] == second["indexed"]["weights"]
    assert len(first["budget"]["batches"]) == len(second["budget"]["batches"])
    for workers in (0, 2):
        assert sorted(index for rank in ranks for index in firsts(rank[f"stream {workers} False"])) == list(
            range(10, 58)
        )
        for rank in ranks:
            whole, resumed = rank[f"stream {workers} False"], rank[f"stream {workers} True"]
            assert (resumed["batches"], resumed["weights"]) == (whole["batches"][9:], whole["weights"])
    for streaming in (False, True):
        assert first[f"ul2 {streaming}"][0] == pytest.approx(first[f"ul2 {streaming}"][1], rel=0.1)
    assert sorted(index for rank in ranks for index, _ in rank["loop"]) == list(range(100, 108))
    assert len(first["stream loop"]) == len(second["stream loop"]) == 4
    assert sorted(index for rank in ranks for index, loss in rank["stream loop"] if loss > 0) == list(range(100, 107))
    assert second["stream loop"][-1][1] == 0


def ranks_of_one_job(tokenizer_folder, behaviours, *, nodes):
    write_jsonl("a.jsonl", numbered(20))
    job = {
        "WORLD_SIZE": 2,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "GROUP_TIMEOUT": 2,
        "LOCAL_WORLD_SIZE": 2 // nodes,
    }
    own = [
        {
            "RANK": rank,
            "LOCAL_RANK": rank % (2 // nodes),
            "CACHE": f"cache{rank % nodes}",
            "BEHAVIOUR": behaviours[rank],
        }
        for rank in (0, 1)
    ]
    processes = [Fork(SCRIPTS / "prepare.py", tokenizer_folder, **job, **each) for each in own]
    return [process.output() for process in processes]


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_slow_build_outlasts_the_group_timeout(tokenizer_folder, nodes):
    outputs = ranks_of_one_job(tokenizer_folder, ["slow", ""], nodes=nodes)
    assert all("rows 20 100" in output for output in outputs), outputs
    assert ["building" in output for output in outputs] == [True, nodes == 2]


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize(("behaviour", "message"), [("fail", "the builder's own words"), ("die", "died")])
def test_waiters_stop_when_the_builder_does(tokenizer_folder, nodes, behaviour, message):
    waiter = ranks_of_one_job(tokenizer_folder, [behaviour, ""], nodes=nodes)[1]
    assert "DataError" in waiter and message in waiter, waiter


def test_ranks_of_one_node_may_have_caches_of_their_own(tokenizer_folder):
    write_jsonl("a.jsonl", numbered(20))
    job = {"WORLD_SIZE": 2, "MASTER_PORT": free_port()}
    processes = [
        Fork(SCRIPTS / "prepare.py", tokenizer_folder, **job, RANK=n, LOCAL_RANK=n, CACHE=f"cache{n}") for n in (0, 1)
    ]
    assert all("rows 20 100" in process.output(timeout=100) for process in processes)
    assert [data for _, data in shards("cache0").values()] == [data for _, data in shards("cache1").values()]


def test_unrelated_jobs_share_one_build(tokenizer_folder):
    write_jsonl("a.jsonl", numbered(20))
    processes = [Fork(SCRIPTS / "prepare.py", tokenizer_folder, BEHAVIOUR="pause", SAVED="saved") for _ in range(3)]
    outputs = "".join(process.output() for process in processes)
    assert (outputs.count("building"), outputs.count("rows 20 100")) == (1, 3), outputs


def shards(folder):
    return {file.name: (file.stat().st_mtime_ns, file.read_bytes()) for file in Path(folder).rglob("*.shard")}


def test_after_a_kill_only_unfinished_shards_are_redone(tokenizer_folder):
    write_jsonl("a.jsonl", [row | {"padding": "x" * 50_000} for row in numbered(300)])
    killed = Fork(SCRIPTS / "prepare.py", tokenizer_folder, BEHAVIOUR="die", DIE_AT=330, SAVED="saved")
    clean = Fork(SCRIPTS / "prepare.py", tokenizer_folder, CACHE="clean")
    killed.output()  # returns only once the orphaned workers have gone too
    finished = shards("cache")
    assert killed.returncode == -signal.SIGKILL and not Path("saved").exists()
    # No fork, so that the shards must also be the same under another hash seed.
    assert "rows 300" in start(SCRIPTS / "prepare.py", tokenizer_folder, SAVED="saved").communicate(timeout=200)[0]
    clean.output()
    assert 0 < len(finished) < len(shards("cache")) and finished.items() <= shards("cache").items()
    assert {name: data for name, (_, data) in shards("cache").items()} == {
        name: data for name, (_, data) in shards("clean").items()
    }


@pytest.fixture
def web_requests(monkeypatch):
    """Keeps Ray on loopback and apart from any other cluster. A proxy of our own catches requests to the web."""
    seen = []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.path)
            self.send_error(404)

        do_CONNECT = do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{proxy.server_port}"
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        for name, value in {
            "http_proxy": url,
            "https_proxy": url,
            "no_proxy": "127.0.0.1,localhost",
            "RAY_TMPDIR": folder,
        }.items():
            monkeypatch.setenv(name, value)
        yield seen
        proxy.shutdown()


def test_ray_gives_the_local_result_even_when_a_worker_is_killed(make, small_shards, tmp_path, web_requests):
    driver, marker = os.getpid(), str(tmp_path / "killed")

    def kill_once(row):
        if os.getpid() != driver and row["messages"][1]["content"].startswith("30 ") and not Path(marker).exists():
            import ray

            Path(marker).write_text(ray.util.get_node_ip_address())
            os.kill(os.getpid(), signal.SIGKILL)
        return row

    question = "When does the first ferry leave the north harbour?"
    entry = {"path": write_jsonl("a.jsonl", [*chats(60), chat(question, "At ten.")]), "handlers": [kill_once]}
    exam = write_jsonl("exam.jsonl", [{"question": question}])
    keys = {"decontaminate": [exam], "split_by": "prompt", "eval_size": 0.2}
    on_ray, local = make(entry, executor="ray", cache_dir="ray", **keys), make(entry, cache_dir="local", **keys)
    assert on_ray.train_dataset.to_list() == local.train_dataset.to_list()
    assert on_ray.eval_dataset.to_list() == local.eval_dataset.to_list()
    assert on_ray.report.datasets["a"].dropped["contaminated by a benchmark"] == 1
    assert Path(marker).read_text() == "127.0.0.1"
    assert [data for _, data in sorted(shards("ray").values(), key=lambda each: each[1])] == sorted(
        data for _, data in shards("local").values()
    )
    assert not [
        child
        for child in psutil.Process().children()
        if "raylet" in child.name() and child.status() != psutil.STATUS_ZOMBIE
    ]
    assert not web_requests


def test_a_failure_on_a_ray_worker_is_a_data_error(make, llama2, web_requests):
    driver = os.getpid()

    def failing(row):
        if os.getpid() != driver:
            row["input_ids"] = type("Broken", (), {"tolist": lambda self: 1 / 0})()
        return row

    assert len(make(numbered(2), llama2, executor="ray").train_dataset) == 2  # so that the next cluster is a second one
    with pytest.raises(DataError, match="(?s)A Ray worker failed: .*ZeroDivisionError.*Run again"):
        make({"path": numbered(2), "handlers": [failing]}, llama2, executor="ray").prepare()
    assert not web_requests


def test_without_ray_the_extra_is_named(make, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigError, match="the extra `ray`"):
        make(numbered(2), executor="ray").prepare()


def test_no_local_cluster_stands_in_for_one_that_cannot_be_reached(make, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{free_port()}")
    monkeypatch.setattr(
        "ray.init", connect := mock.Mock(side_effect=ConnectionError("refused"))
    )  # it tries for minutes
    with pytest.raises(ConfigError, match="RAY_ADDRESS names: refused"):
        make(numbered(2), executor="ray").prepare()
    connect.assert_called_once()


def test_a_row_too_large_for_shared_memory_reaches_a_worker(make, llama2):
    path = write_jsonl("a.jsonl", [row | {"padding": "x" * (5 << 20)} for row in numbered(2)])
    assert first_ids(make(path, llama2, num_workers=2).train_dataset) == [100, 101]


def test_a_worker_that_dies_is_reported(make, llama2):
    driver = os.getpid()

    def dying(row):
        return row if os.getpid() == driver else os.kill(os.getpid(), signal.SIGKILL)

    entry = {"path": [numbered(1)[0] | {"padding": "x" * 600_000}], "handlers": [dying]}
    with pytest.raises(DataError, match="A worker process died.*`num_workers`"):
        make(entry, llama2, num_workers=2).prepare()


@pytest.fixture
def second_rank(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name, value in {"WORLD_SIZE": "2", "RANK": "1"}.items():
        monkeypatch.setenv(name, value)


def test_a_rank_builds_by_itself_when_the_first_never_begins(make, second_rank, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr("tuning_data.indexed.rendezvous.ABSENT_BUILDER_SECONDS", 0.2)
    assert first_ids(make(numbered(2)).train_dataset) == [100, 101]


def test_a_node_that_never_begins_is_not_waited_for(make, second_rank, monkeypatch):
    monkeypatch.setattr("tuning_data.indexed.nodes._LATE_NODE_SECONDS", 0.2)
    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=torch.distributed.HashStore())
    try:
        assert first_ids(make(numbered(2)).train_dataset) == [100, 101]
    finally:
        torch.distributed.destroy_process_group()
