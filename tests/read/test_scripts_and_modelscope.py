import importlib
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.samples import write_jsonl
from tuning_data import ConfigError, DataError

END = "<|im_end|>"


def texts(tokenizer, data):
    return [tokenizer.decode(ids) for ids in data.train_dataset["input_ids"]]


BUILDER = """
import datasets
open("ran", "w").close()

class Words(datasets.GeneratorBasedBuilder):
    def _info(self):
        return datasets.DatasetInfo()

    def _split_generators(self, manager):
        return [datasets.SplitGenerator(datasets.Split.TRAIN, {"path": manager.download("words.txt")})]

    def _generate_examples(self, path):
        yield from enumerate({"text": word} for word in open(path).read().split())
"""


@pytest.mark.parametrize(
    "source",
    [BUILDER, "open('ran', 'w').close()\ndef rows():\n    yield {'text': '007'}\n"],
    ids=["builder", "generator"],
)
def test_a_script_runs_only_when_trusted(make, smol, source):
    Path("words").mkdir()
    Path("words/words.py").write_text(source)
    Path("words/words.txt").write_text("007")
    with pytest.raises(ConfigError, match="trust_remote_code"):
        make("words").prepare()
    assert not Path("ran").exists()
    assert texts(smol, make("words", trust_remote_code=True)) == ["007" + END]


def test_modelscope_is_called_as_the_real_library_expects(make, smol):
    write_jsonl("snapshot/en/train.jsonl", [{"text": "one"}])
    write_jsonl("snapshot/en/test.jsonl", [{"text": "two"}])
    with mock.patch(
        "modelscope.hub.snapshot_download.dataset_snapshot_download", autospec=True, return_value="snapshot"
    ) as download:
        assert texts(smol, make({"path": "team/set", "hub": "modelscope", "subset": "en", "revision": "v1"})) == [
            "one" + END
        ]
    download.assert_called_once_with(dataset_id="team/set", revision="v1", token=None)


@pytest.mark.parametrize(
    ("source", "message"),
    [(BUILDER, "has no split 'test'"), ("def one(): yield {}\ndef two(): yield {}", "exactly one public generator")],
    ids=["builder", "generators"],
)
def test_a_script_that_does_not_say_which_rows_is_refused(make, source, message):
    Path("words.py").write_text(source)
    Path("words.txt").touch()
    with pytest.raises(DataError, match=message):
        make({"path": "words.py", "split": "test"}, trust_remote_code=True).prepare()


def test_a_saved_folder_knows_its_script_by_its_text(make):
    def prepare(word):
        Path("rows.py").write_text(f"def rows():\n    yield {{'text': '{word}'}}")
        make("rows.py", trust_remote_code=True, tokenized_path="saved").prepare()

    prepare("one")
    with pytest.raises(DataError, match=r"rows\.py of dataset 'rows' is new or has changed"):
        prepare("two")


def test_modelscope_failing_or_missing_is_named(make, monkeypatch):
    entry, module = {"path": "team/set", "hub": "modelscope"}, "modelscope.hub.snapshot_download"
    failing = mock.Mock(side_effect=OSError("not found"))
    monkeypatch.setattr(importlib.import_module(module), "dataset_snapshot_download", failing)
    with pytest.raises(DataError, match="Cannot fetch team/set from ModelScope: not found"):
        make(entry).prepare()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match="the extra `modelscope`"):
        make(entry).prepare()
