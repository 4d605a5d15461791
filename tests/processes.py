"""Running commands as a user would."""

import json
import logging
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from tests.samples import ROOT, write_jsonl
from tuning_data.cli import main

SCRIPTS = ROOT / "tests" / "scripts"
ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def python(*words, **options):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(
        command, **{"capture_output": True, "text": True, "timeout": 400, "env": ENVIRONMENT} | options
    )


def launch_two(*words):
    config = ROOT / "launch" / "two_cpus.yaml"
    result = python("-m", "accelerate.commands.launch", "--config_file", config, *words)
    assert result.returncode == 0, result.stderr[-4000:]
    return result


def start(*words, **variables):
    environment = ENVIRONMENT | {name: str(value) for name, value in variables.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([sys.executable, *map(str, words)], env=environment, text=True, **pipes)


class Fork:
    """Like `start`, but forked from a server that has imported torch already, which saves seconds for each process.

    Forks share one hash seed and run no exit handlers. Use `start` where either could matter.
    """

    def __init__(self, script, *words, **variables):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.preloaded"])
        environment = ENVIRONMENT | {name: str(value) for name, value in variables.items()}
        self._output, writer = context.Pipe(duplex=False)
        with writer:
            self._process = context.Process(target=_run, args=([*map(str, (script, *words))], environment, writer))
            self._process.start()

    def output(self, timeout=200):
        """All that it printed. Returns only once the processes that it started have gone too."""
        deadline, printed = time.monotonic() + timeout, b""
        with self._output as pipe:
            while pipe.poll(max(deadline - time.monotonic(), 0)):
                if not (more := os.read(pipe.fileno(), 65536)):
                    self._process.join()
                    return printed.decode()
                printed += more
        self._process.kill()
        raise TimeoutError(printed.decode())

    @property
    def returncode(self):
        return self._process.exitcode


def _run(words, environment, output):
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    # The server's streams were made for a file, and would try to seek in the pipe.
    sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", buffering=1, closefd=False) for descriptor in (1, 2))
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # DataLoader workers start as in any other process
    sys.argv = words
    runpy.run_path(words[0], run_name="__main__")


def fork_two(*words):
    return fork_ranks(2, *words)


def fork_ranks(count, *words):
    """Ranks as `launch_two` gives them, for tests that are not about the launcher or how processes end."""
    job = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [Fork(*words, **job, RANK=rank, LOCAL_RANK=rank) for rank in range(count)]
    with ThreadPoolExecutor() as readers:  # both at once, or a full pipe would hold up one rank, and so the other
        outputs = list(readers.map(Fork.output, ranks))
    assert [rank.returncode for rank in ranks] == [0] * count, "\n".join(output[-4000:] for output in outputs)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def command(*words):
    """Run `tuning-data` in this process, which saves importing torch again. Gives what it exits with."""
    logger = logging.getLogger("tuning_data")
    with (
        mock.patch.object(sys, "argv", ["tuning-data", *map(str, words)]),
        mock.patch.object(sys, "path", list(sys.path)),
        mock.patch.multiple(logger, handlers=[], propagate=True),
    ):
        try:
            main()
        except SystemExit as stop:
            return stop.code


def train(model, rows, *, data=None, training=None, **sections):
    """`tuning-data train` on a recipe of these parts, for two steps unless `training` says otherwise."""
    quick = {"max_steps": 2, "report_to": "none", "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    data = {"datasets": [write_jsonl("rows.jsonl", rows)], "cache_dir": "cache", **(data or {})}
    recipe = {"model": model, "data": data, "training": quick | (training or {}), **sections}
    Path("recipe.json").write_text(json.dumps(recipe))
    return command("train", "recipe.json")


def log_of(folder):
    return json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]
