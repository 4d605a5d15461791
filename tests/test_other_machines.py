"""Packages, settings and systems that users have and the other tests lack."""

import shutil
from pathlib import Path

import mistral_common
import psutil
import pytest
from transformers import AutoConfig, AutoTokenizer

from tests.processes import ENVIRONMENT, SCRIPTS, command, python
from tests.samples import SMOL, chat, numbered, template, trained, write_jsonl
from tuning_data import ConfigError


@pytest.fixture(scope="module")
def mistral_folder(tmp_path_factory):
    """Laid out as Mistral's repositories are, with the tokenizer in both formats."""
    folder = tmp_path_factory.mktemp("mistral")
    AutoConfig.for_model("mistral").save_pretrained(folder)
    shutil.copy(Path(mistral_common.__file__).parent / "data" / "tekken_240911.json", folder / "tekken.json")
    tokenizer = AutoTokenizer.from_pretrained(folder, mistral_format=False, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template("mistral")
    tokenizer.save_pretrained(folder)
    return folder


def test_mistrals_own_tokenizer_is_refused_with_a_remedy_that_works(make, mistral_folder):
    with pytest.raises(ConfigError, match="mistral_format=False"):
        make([chat("a", "river")], AutoTokenizer.from_pretrained(mistral_folder))
    tokenizer = AutoTokenizer.from_pretrained(mistral_folder, mistral_format=False)
    (span,) = trained(tokenizer, make([chat("a", "river")], tokenizer).train_dataset[0])
    assert span.strip() == "river</s>"


def test_the_commands_take_mistrals_models(mistral_folder, capsys):
    rows = write_jsonl("a.jsonl", [chat("a", "river") | {"text": "river"}])
    assert (
        command(
            "inspect",
            rows,
            "--model",
            mistral_folder,
            "data.cache_dir=cache",
            "data.datasets.0={path: a.jsonl, format: messages}",
        )
        == 0
    )
    assert "river</s>»" in capsys.readouterr().out
    flags = "--output-prefix", "o", "--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", mistral_folder
    assert command("megatron", "--input", rows, *flags) == 0 and Path("o_text_document.bin").stat().st_size


def test_forks_do_not_wait_for_their_parents_threads():
    threads = {"TOKENIZERS_PARALLELISM": "true", "OMP_NUM_THREADS": "2"}
    result = python(SCRIPTS / "forks.py", SMOL, env=ENVIRONMENT | threads, timeout=180)
    assert result.stdout.split() == ["300", "400"] * 2, result.stderr[-2000:]
    assert Path("handler_ran_in_a_fork").exists()


def test_ranks_meet_on_a_system_without_user_ids(make, monkeypatch):
    monkeypatch.delattr(psutil.Process, "uids")
    monkeypatch.setattr(psutil.Process, "username", lambda _: "DOMAIN\\someone")  # as on Windows
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    assert len(make(numbered(3)).train_dataset) == 3
