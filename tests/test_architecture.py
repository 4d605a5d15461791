"""What `docs/architecture.md` says of the code's shape. `lint-imports` checks the imports."""

import ast
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

from tests.processes import log_of, python
from tests.samples import ROOT, arguments, chats, tiny_llama, write_jsonl
from tuning_data.config.stages import TASKS

SOURCE = ROOT / "tuning_data"
TREES = {file.relative_to(SOURCE).as_posix(): ast.parse(file.read_text()) for file in SOURCE.rglob("*.py")}
PAGE = (ROOT / "docs" / "architecture.md").read_text()


def test_only_tasks_importers_and_the_table_compare_a_stage():
    comparing = {
        name
        for name, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare | ast.Match)
        and re.search(r"stage\b", re.sub(r"\w+\([^()]*\)", "", ast.unparse(getattr(node, "subject", node))))
    }
    assert {name for name in comparing if not name.startswith(("tasks/", "compat/"))} == {"config/stages.py"}


def test_every_class_of_any_size_says_what_it_is_for():
    classes = [
        (name, node) for name, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, ast.ClassDef)
    ]
    large = [(name, node) for name, node in classes if node.end_lineno - node.lineno >= 10]
    assert len(large) > 100 and [f"{name}: {node.name}" for name, node in large if not ast.get_docstring(node)] == []


def test_each_task_has_a_file_and_the_tests_mirror_the_packages():
    assert all(f"tasks/{name}.py" in TREES for name in TASKS)
    packages = {file.parent.name for file in SOURCE.glob("*/__init__.py")}
    assert packages <= {file.parent.name for file in (ROOT / "tests").glob("*/test_*.py")}
    assert all(f"`{name}/`" in PAGE for name in packages)
    assert all((SOURCE / name).exists() for name in re.findall(r"`((?!tests/)\w+/[\w/]+\.py)`", PAGE))


@pytest.mark.parametrize("keys", [{}, {"streaming": True}, {"tokenized_path": "saved", "stage": "prompt"}])
def test_calls_at_run_time_follow_the_imports(make, smol, keys):
    contract, *_ = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    depths = {name: depth for depth, layer in enumerate(contract["layers"]) for name in layer.split(" | ")}
    calls = set()

    def layer_of(frame):
        package, _, rest = frame.f_globals.get("__name__", "").partition(".")
        return rest.split(".")[0] if package == "tuning_data" else ""

    def note(frame, event, _):
        if event == "call" and layer_of(frame) and layer_of(frame.f_back):
            calls.add((layer_of(frame.f_back), layer_of(frame), frame.f_code.co_qualname))

    data, model = make(write_jsonl("a.jsonl", chats(9)), eval_size=2, **keys), tiny_llama(smol)
    sys.setprofile(note)
    try:
        next(iter(data.trainer_kwargs(model, arguments(max_steps=1))["train_dataset"]))
        list(data.train_dataloader(2))
    finally:
        sys.setprofile(None)
    upward = {function for caller, callee, function in calls if depths[callee] < depths[caller]}
    # `store` writes and reads any `Rows`, and a task's are among those.
    assert len(calls) > 100 and all(re.fullmatch(r"\w+Rows\.(take|origins)", function) for function in upward), upward


def test_a_new_task_is_one_file_and_one_line(model_folder):
    line, file = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    shutil.copytree(SOURCE, "tuning_data")
    table = Path("tuning_data/config/stages.py")
    table.write_text(table.read_text().replace("TASKS = {\n", f"TASKS = {{\n    {line}"))
    Path("tuning_data/tasks/questions.py").write_text(file)
    words = write_jsonl("a.jsonl", chats(8)), "--model", model_folder, "data.stage=questions", "data.cache_dir=cache"
    more = "data.streaming=true", "data.packing=true", "training.max_steps=1", "training.report_to=none"
    more += "data.max_length=256", "training.per_device_train_batch_size=1"
    # One interpreter for both commands. It finds the copy first, since that is in its folder.
    lines = (f"assert command(*{each!r}) == 0" for each in (("inspect", *words), ("train", *words, *more)))
    result = python("-c", "\n".join(["from tests.processes import command", *lines]))
    assert result.returncode == 0 and log_of("out")[-1]["train_loss"] > 0, result.stderr[-2000:]
    shown = result.stdout
    assert f"user\n«{chats(8)[0]['messages'][0]['content']}<|im_end|>»" in shown and "assistant\n«" not in shown
