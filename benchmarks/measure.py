"""Running one measurement in a fresh process, with empty caches."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parent.parent


def run(words: list[str], folder: Path, *, memory: bool = False) -> dict[str, Any]:
    """What the process left in `result.json`, with its wall time and, if asked, its peak memory in MB.

    Watching memory takes time from two cores, so such runs are never the timed ones.
    """
    folder.mkdir(parents=True)
    variables = {"PYTHONPATH": str(ROOT), "HF_DATASETS_CACHE": str(folder / "datasets"), "HF_HUB_OFFLINE": "1"}
    with (folder / "log").open("w") as log:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(words, cwd=folder, env=os.environ | variables, stdout=log, stderr=subprocess.STDOUT)
        while memory and process.poll() is None:
            peak = max(peak, _anonymous_kilobytes(process))
            time.sleep(0.03)
        if process.wait():
            raise SystemExit(f"{' '.join(words)} failed:\n{(folder / 'log').read_text()[-3000:]}")
    result = {"seconds": time.perf_counter() - started, "memory": peak / 1000, "folder": folder}
    return result | (json.loads((folder / "result.json").read_text()) if (folder / "result.json").exists() else {})


def _anonymous_kilobytes(process: psutil.Process) -> int:
    """Of the whole tree of processes: memory that is not mapped files, with shared pages counted once."""
    total = 0
    with suppress(psutil.Error, OSError):
        for each in (process, *process.children(recursive=True)):
            lines = Path(f"/proc/{each.pid}/smaps_rollup").read_text().splitlines()
            total += sum(int(line.split()[1]) for line in lines if line.startswith("Pss_Anon"))
    return total


def peak_megabytes() -> float:
    """Of this process alone, with the files that it has mapped."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000


def restart_peak() -> float:
    """Linux starts its record anew, at what the process holds now."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_megabytes()


def call(module: str, function: str, python: str = sys.executable, **keys: Any) -> list[str]:
    """The command that runs a function of one of the benchmarks' modules."""
    code = f"""
import json, sys, benchmarks.{module} as side
with open("result.json", "w") as file:
    json.dump(side.{function}(**json.loads(sys.argv[1])), file)
"""
    return [python, "-c", code, json.dumps(keys, default=str)]
