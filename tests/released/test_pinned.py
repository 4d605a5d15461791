"""What a release gave, every later release gives; and what it stored, every later release opens."""

import json
import shutil
from pathlib import Path

import pytest

from tests.processes import fork_two
from tests.released import positions
from tests.released.inputs import FORMATS, digest, write_inputs
from tests.released.results import RECIPES, digests_of
from tuning_data import DataModule

PINNED = json.loads(Path(__file__).with_name("results.json").read_text())
FOLDERS = json.loads((FORMATS / "folders.json").read_text())


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("inputs"))
        write_inputs()
    return folder


@pytest.fixture
def tokenizers(inputs, in_own_folder, smol, t5):
    shutil.copytree(inputs, ".", dirs_exist_ok=True)
    return {"smol": smol, "t5": t5}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_gives_the_rows_splits_report_and_batches_that_it_gave(tokenizers, name):
    assert digests_of(RECIPES[name], tokenizers) == PINNED[name]


@pytest.mark.parametrize("name", [name for name, case in positions.CASES.items() if case[2] == 1])
def test_a_stream_goes_on_from_a_released_position(tokenizers, name):
    batches, expected = positions.resumed(name, tokenizers)
    assert batches == expected and len(expected) == 40


def test_two_ranks_go_on_from_a_released_position():
    fork_two(positions.__file__)
    results = [json.loads(file.read_text()) for file in sorted(Path().glob("two_ranks*.json"))]
    assert len(results) == 6 and len({tuple(batches) for batches, _ in results}) > 1
    assert all(batches == expected for batches, expected in results)


@pytest.mark.parametrize("with_datasets", [False, True])
@pytest.mark.parametrize("folder", FOLDERS)
def test_a_released_folder_serves_what_it_served(tokenizers, folder, with_datasets):
    keys, expected = dict(FOLDERS[folder]["recipe"]), FOLDERS[folder]["digest"]
    tokenizer = tokenizers[keys.pop("tokenizer", "smol")]
    place = {"tokenized_path": shutil.copytree(FORMATS / folder, "saved"), "cache_dir": "cache"}
    data = DataModule(keys | place if with_datasets else place, tokenizer)
    assert digest([list(data.train_dataloader(2)), list(data.eval_dataloader(2))]) == expected
