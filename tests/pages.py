"""Following a page of the manual as a reader would."""

import re
import shlex
import shutil
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import NamedTuple

from tests.processes import command
from tests.samples import ROOT

DOCS = ROOT / "docs"
HOW_TOS = sorted((DOCS / "how-to").glob("*.md"))


class Block(NamedTuple):
    language: str
    text: str

    @property
    def trains(self):
        return self.language == "bash" and bool(re.search(r"tuning[-_]data train", self.text))


def blocks_of(page):
    return [Block(*found) for found in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)]


def texts(blocks, language):
    return [block.text for block in blocks if block.language == language]


def until_training(blocks):
    return list(takewhile(lambda block: not block.trains, blocks))


def assert_shows(shown, printed):
    """`...` stands for anything that the page leaves out. White space is free, as lines wrap in a narrow terminal."""
    pattern = ".*".join(re.escape("".join(part.split())) for part in shown.split("..."))
    assert re.fullmatch(pattern, "".join(printed.split())), f"The page shows:\n{shown}\nBut this is printed:\n{printed}"


def run(block, capsys):
    """What a block of commands or of Python prints. A command that fails ends it, with its error."""
    capsys.readouterr()
    if block.language == "python":
        exec(block.text, {})
        return capsys.readouterr().out
    for program, *words in map(shlex.split, block.text.splitlines()):
        if program == "cp":
            shutil.copy(*words)
            continue
        assert program == "tuning-data"
        if status := command(*words):
            return f"{capsys.readouterr().out}{status}"
    return capsys.readouterr().out


def use_the_result(recipe, capsys, monkeypatch):
    """Do what the how-to pages do after they have trained this recipe, which the caller has done in their place."""
    monkeypatch.setenv("HF_HOME", str(Path.cwd()))  # for our cache; the Hub's client has read it already
    training = Block("bash", f"tuning-data train recipes/{recipe}.yaml\n")
    for page in HOW_TOS:
        for block in until_training(list(dropwhile(training.__ne__, blocks_of(page)))[1:]):
            if block.language in ("bash", "python"):
                printed = run(block, capsys)
                assert "Error:" not in printed, printed


def apply_diff(text, file):
    old, new = (line[1:] for line in text.splitlines())
    assert Path(file).read_text().count(old) == 1
    Path(file).write_text(Path(file).read_text().replace(old, new))
