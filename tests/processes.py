"""Running commands as a user would."""

import json
import logging
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

from tests.samples import ROOT, write_jsonl
from tuning_data.cli import main

SCRIPTS = ROOT / "tests" / "scripts"
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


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
