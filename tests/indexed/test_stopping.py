"""User code that exits or hangs."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.processes import ENVIRONMENT, SCRIPTS, command
from tests.samples import first_ids, numbered, write_jsonl
from tuning_data import DataError
from tuning_data.indexed import workers


def rows_for_forks(count=2):
    """Each is a shard of its own."""
    return write_jsonl("a.jsonl", [row | {"padding": "x" * (3 << 20)} for row in numbered(count)])


def leave(row):
    return sys.exit(0) if Path("leave").exists() else row


@pytest.mark.parametrize("on_bad_row", ["skip", "error"])
@pytest.mark.parametrize("keys", [{"num_workers": 1}, {"num_workers": 2}, {"streaming": True}], ids=str)
def test_a_handler_that_exits_is_an_error_that_is_not_cached(make, llama2, keys, on_bad_row):
    entry = {"path": rows_for_forks(), "handlers": [leave], "on_bad_row": on_bad_row}
    Path("leave").touch()
    with pytest.raises(DataError, match=r"Handler 'leave' called sys\.exit\(0\)"):
        list(make(entry, llama2, **keys).train_dataset)
    Path("leave").unlink()
    assert sorted(first_ids(make(entry, llama2, **keys).train_dataset)) == [100, 101]


@pytest.mark.parametrize(
    ("source", "words", "message"),
    [
        (
            "@tuning_data.register_handler\ndef gone(row): sys.exit()",
            ["a.jsonl", "--import", "exits0.py", "data.datasets.0.handlers=[gone]"],
            "Error: Handler 'gone' called sys.exit(None)",
        ),
        ("sys.exit(0)", ["a.jsonl", "--import", "exits1.py"], "Error: --import exits1.py: it called sys.exit(0)"),
    ],
    ids=["handler", "import"],
)
def test_the_command_fails_when_user_code_exits(base_folder, source, words, message):
    write_jsonl("a.jsonl", numbered(2))
    Path(words[2]).write_text(f"import sys, tuning_data\n{source}")
    assert command("prepare", *words, "--model", base_folder, "data.cache_dir=cache").startswith(message)


@pytest.mark.parametrize("source", ["sys.exit(0)", "def rows():\n    yield {'text': 'a'}\n    sys.exit(0)"])
def test_a_dataset_script_that_exits_is_an_error(make, llama2, source):
    Path("rows.py").write_text(f"import sys\n{source}")
    with pytest.raises(DataError, match=r"rows\.py called sys\.exit\(0\)"):
        make("rows.py", llama2, trust_remote_code=True).prepare()


def fail(row):
    raise ValueError("no")


@pytest.mark.parametrize(
    ("hung_row", "other", "message"),
    [
        (101, fail, "failed: ValueError: no"),
        (100, lambda row: sys.exit(0), r"called sys\.exit"),
        (100, lambda row: os._exit(0), r"A worker process died.*os\._exit"),
    ],
    ids=["bad row", "sys.exit", "os._exit"],
)
def test_an_error_does_not_wait_for_a_hung_worker(make, llama2, monkeypatch, hung_row, other, message):
    monkeypatch.setattr(workers, "_GRACE_SECONDS", 0.1)

    def handler(row):
        if row["input_ids"][0] == hung_row:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as under a trainer that saves when it is told to stop
            Path("hung").write_text(str(os.getpid()))
            time.sleep(100)
            Path("waited for").touch()
        wait_until(lambda: Path("hung").exists() and Path("hung").read_text())
        return other(row)

    with pytest.raises(DataError, match=message):
        make({"path": rows_for_forks(), "handlers": [handler]}, llama2, num_workers=2).prepare()
    assert has_ended(int(Path("hung").read_text())) and not Path("waited for").exists()


def wait_until(condition, seconds=100):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_an_interrupt_of_this_process_alone_stops_a_hung_worker(make, llama2, monkeypatch, request):
    monkeypatch.setattr(workers, "_GRACE_SECONDS", 0.1)
    request.addfinalizer(
        partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )

    def handler(row):
        Path("hung").write_text(str(os.getpid()))
        time.sleep(0.2)  # until the parent has started all workers
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(100)
        Path("waited for").touch()

    with pytest.raises(KeyboardInterrupt):
        make({"path": rows_for_forks(1), "handlers": [handler]}, llama2, num_workers=2).prepare()
    assert has_ended(int(Path("hung").read_text())) and not Path("waited for").exists()


def test_one_ctrl_c_stops_the_command_and_all_that_it_started(base_folder):
    words = "prepare", rows_for_forks(6), "--model", base_folder, "--import", SCRIPTS / "hang.py"
    keys = "data.datasets.0.handlers=[hang]", "data.num_workers=2", "data.cache_dir=cache"
    process = subprocess.Popen(
        [sys.executable, "-m", "tuning_data", *words, *keys],
        env=ENVIRONMENT,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),  # a background job ignores it
    )
    try:
        wait_until(lambda: len(list(Path().glob("*.hung"))) == 4)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(30) == 130
        wait_until(lambda: all(has_ended(int(file.stem)) for file in Path().glob("*.hung")), 10)
    except BaseException:
        os.killpg(process.pid, signal.SIGKILL)
        raise
