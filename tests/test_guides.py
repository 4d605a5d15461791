"""The tutorial, the how-to pages, the Python page and the docstrings' examples do what they say.

What a how-to page does with a trained model is run by the tests that train the recipes.
"""

import copy
import doctest
import inspect
import json
import re
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import tuning_data
from tests.media.families import family
from tests.pages import DOCS, HOW_TOS, apply_diff, assert_shows, blocks_of, run, texts, until_training
from tests.processes import log_of
from tests.samples import ROOT, SMOL, tiny_llama
from tuning_data import DataModule, collators
from tuning_data.read import handlers

EXPORTS = {name: getattr(package, name) for package in (tuning_data, collators) for name in package.__all__}
PUBLIC = EXPORTS | {name: member for name, member in vars(DataModule).items() if not name.startswith("_")}


@pytest.fixture(autouse=True)
def in_a_clone(in_own_folder, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "recipes", "recipes")
    monkeypatch.setenv("HF_HOME", str(tmp_path))  # for our cache; the Hub's client has read it already
    monkeypatch.setattr(handlers, "_registry", dict(handlers._registry))


@pytest.fixture
def loaded_tokenizers(monkeypatch, smol, t5):
    """The pages' token counts need the real tokenizers, which take long to load."""
    load, loaded = AutoTokenizer.from_pretrained, {SMOL: smol, "google-t5/t5-small": t5}
    monkeypatch.setattr(
        AutoTokenizer, "from_pretrained", lambda name, **more: loaded[name] if name in loaded else load(name, **more)
    )


def test_the_tutorial(loaded_tokenizers, model_folder, capsys):
    blocks = blocks_of(DOCS / "tutorial.md")
    checks, printed = until_training(blocks), ""
    for block in checks:
        match block.language:
            case "bash":
                printed = run(block, capsys)
            case "text":
                assert_shows(block.text, printed)
            case "yaml":
                Path("helpdesk.yaml").write_text(block.text)
            case "diff":
                apply_diff(block.text, "helpdesk.csv")
            case _:
                assert Path("helpdesk.csv").read_text().startswith(block.text)
    assert len(texts(checks, "text")) == 4

    Path("helpdesk.yaml").write_text(Path("helpdesk.yaml").read_text().replace(SMOL, model_folder))
    training, evaluation, asking = (block for block in blocks[len(checks) :] if block.language != "text")
    assert "Saved the model to out/helpdesk." in run(training, capsys)
    assert [entry["epoch"] for entry in log_of("out/helpdesk") if "loss" in entry] == [1, 2, 3, 4]
    before, after = map(float, re.findall(r"^helpdesk +([\d.]+)", run(evaluation, capsys), re.MULTILINE))
    assert after < before
    assert run(asking._replace(text=asking.text.replace(SMOL, model_folder)), capsys).count("\n") >= 2
    (question,), answer = re.findall(r'"content": "(.*?)"', asking.text), blocks[-1].text.splitlines()[-1]
    assert question not in Path("helpdesk.csv").read_text() and answer in Path("helpdesk.csv").read_text()


@pytest.mark.parametrize("page", HOW_TOS, ids=lambda page: page.stem)
def test_a_how_to_shows_the_real_recipe_row_and_report(page, loaded_tokenizers, capsys):
    blocks = blocks_of(page)
    trained = dict.fromkeys(re.findall(r"tuning[-_]data train (\S+)", "".join(texts(blocks, "bash"))))
    recipes = [Path(path).read_text() for path in trained]
    assert recipes and texts(blocks, "yaml") == recipes

    (shown,), (file,) = map(json.loads, texts(blocks, "json")), set(re.findall(r"recipes/\S+\.jsonl", recipes[0]))
    rows = map(json.loads, Path(file).read_text().splitlines())
    assert any(all(is_part_of(shown[key], row[key]) for key in row) for row in rows)

    ((check, output),) = (pair for pair in pairwise(until_training(blocks)) if pair[0].language == "bash")
    assert_shows(output.text, run(check, capsys))


def is_part_of(shown, whole):
    return all(item in whole for item in shown) if isinstance(whole, list) else shown == whole


def test_the_python_page(model_folder, capsys):
    names, page = {}, DOCS / "python.md"
    for block in blocks_of(page):
        if block.language == "python":
            capsys.readouterr()
            exec(block.text.replace(SMOL, model_folder), names)
        else:
            assert_shows(block.text, capsys.readouterr().out)
    assert Path("out/python/model.safetensors").exists()
    assert [name for name in PUBLIC if not re.search(rf"^\|.*`{name}\b", page.read_text(), re.MULTILINE)] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_has_an_example_that_runs(name, loaded_tokenizers, small_smol):
    """An example may take the public names for granted, and a `tokenizer`, a `model` and a `processor`."""
    tokenizer = copy.deepcopy(small_smol) if name == "apply_tokenizer" else small_smol
    given = EXPORTS | {"tokenizer": tokenizer, "model": tiny_llama(tokenizer), "processor": family("llava").processor}
    example = doctest.DocTestParser().get_doctest(inspect.cleandoc(PUBLIC[name].__doc__ or ""), given, name, None, 0)
    assert any(each.want for each in example.examples), f"{name} needs an example that shows its result."
    failures = []
    doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(example, out=failures.append)
    assert not failures, "".join(failures)
