import json
from pathlib import Path

import pytest
import trl

from tests.compat.configs import REGISTRY
from tests.processes import command
from tests.samples import arguments, write_jsonl
from tuning_data import DataModule
from tuning_data.compat import load_recipe


@pytest.fixture(autouse=True)
def files(in_own_folder, monkeypatch, tmp_path):
    monkeypatch.setattr("tuning_data.pipeline.default_cache_dir", lambda: tmp_path / "cache")
    write_jsonl(
        "data/alpaca.jsonl",
        [{"instruction": f"q{n}", "input": "more" * (n != 1), "output": f"a{n}"} for n in range(10)],
    )
    write_jsonl(
        "data/talk.jsonl",
        [{"log": [{"who": who, "said": text, "keep": text != "b"} for who, text in zip(["me", "it"] * 2, "abcd")]}],
    )
    write_jsonl("data/pairs.jsonl", [{"question": "q", "system": "s", "chosen": "yes", "rejected": "no"}])
    Path("data/book.txt").write_text("line\n" * 9)
    Path("data/dataset_info.json").write_text(json.dumps(REGISTRY))


@pytest.fixture
def opened(smol, capsys):
    """Their config opened as it is, after checking that `convert` prints a recipe that means the same."""

    def opened(keys):
        path = "theirs.toml" if isinstance(keys, str) else "theirs.yaml"
        Path(path).write_text(keys if isinstance(keys, str) else json.dumps(keys))
        assert command("convert", path) == 0
        Path("ours.yaml").write_text(capsys.readouterr().out)
        recipe = load_recipe(path)
        assert load_recipe("ours.yaml") == recipe
        arguments(trl.DPOConfig, **recipe.training)
        trl.ModelConfig(**{key: value for key, value in recipe.model.items() if key != "trust_remote_code"})
        return DataModule(path, smol)

    return opened
