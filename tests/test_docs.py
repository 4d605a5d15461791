import json
import re
import shutil
from pathlib import Path

import jsonschema
import pytest
from accelerate.commands import launch
from accelerate.commands.config.config_args import load_config_from_file
from accelerate.utils import prepare_deepspeed_cmd_env, prepare_multi_gpu_env
from ruamel.yaml import YAML

from tests.processes import python, train
from tests.samples import ROOT, SMOL, chat
from tuning_data import DataConfig, DatasetConfig
from tuning_data.config import Denoiser, UL2Config
from tuning_data.config.recipe import Recipe, read_keys
from tuning_data.config.tokenizer import TokenizerConfig

SCHEMA = json.loads((ROOT / "tuning_data" / "recipe.schema.json").read_text())
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_readmes_python_trains(model_folder):
    shutil.copytree(ROOT / "recipes", "recipes")
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    quick = code.replace(SMOL, model_folder).replace(
        "SFTConfig(", "SFTConfig(max_steps=2, per_device_train_batch_size=1, output_dir="
    )
    exec(quick.replace('"packing": True', '"packing": True, "max_length": 256, "cache_dir": "cache"'), {})
    assert Path("out/checkpoint-2/model.safetensors").exists()


def test_the_manuals_way_to_load_an_adapter_stops(base_folder):
    model, rows = {"model_name_or_path": base_folder, "use_peft": True}, [chat("Can I use the app offline?", "a")]
    training = {"max_steps": 40, "learning_rate": 1e-2}
    assert train(model, rows, data={"chat_template": "chatml"}, training=training) == 0
    code, *_ = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "models.md").read_text(), re.DOTALL)
    exec(code, names := {})
    assert names["tokenizer"].decode(names["ids"][0]).endswith("assistant\na<|im_end|>")


def test_the_schema_is_current_and_takes_every_recipe():
    assert json.loads(python("-m", "tuning_data.config.recipe").stdout) == SCHEMA
    for path in (ROOT / "recipes").glob("*.yaml"):
        jsonschema.validate(read_keys(path), SCHEMA)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"data": {"datasets": [{"path": "a", "wieght": 1}]}}, SCHEMA)


@pytest.mark.parametrize(
    ("page", "sections"),
    [("recipe", (Recipe, TokenizerConfig, DataConfig, DatasetConfig)), ("ul2", (UL2Config, Denoiser))],
)
def test_every_key_is_documented(page, sections):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    assert [key for section in sections for key in section.model_fields if f"`{key}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_examples_parse(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        headings = re.findall(r"^#+ (.*)", target.read_text(errors="replace"), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]
    for text in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL):
        keys = YAML(typ="safe").load(text)
        data = keys.get("data") or (keys if "datasets" in keys else {"datasets": [{"path": "a"} | keys]})
        assert DataConfig(**{"datasets": ["a"]} | data).datasets


LAUNCHES = {
    "deepspeed_zero3": ("DEEPSPEED", 8, {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}),
    "fsdp": ("FSDP", 8, {"FSDP_VERSION": "2", "FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT"}),
    "multi_gpu": ("MULTI_GPU", 8, {"ACCELERATE_MIXED_PRECISION": "bf16"}),
    "one_device": ("NO", 1, {"ACCELERATE_MIXED_PRECISION": "no"}),
    "two_cpus": ("MULTI_GPU", 2, {"ACCELERATE_MIXED_PRECISION": "no"}),
}


@pytest.mark.parametrize("path", sorted((ROOT / "launch").glob("*.yaml")), ids=lambda path: path.name)
def test_accelerate_would_launch_what_each_config_is_named_for(path, monkeypatch):
    launched = []
    for launcher in ("simple_launcher", "multi_gpu_launcher", "deepspeed_launcher"):
        monkeypatch.setattr(launch, launcher, launched.append)
    launch.launch_command(launch.launch_command_parser().parse_args(["--config_file", str(path), "script.py"]))
    (args,), (kind, processes, variables) = launched, LAUNCHES[path.stem]
    environment = prepare_deepspeed_cmd_env(args)[1] if kind == "DEEPSPEED" else prepare_multi_gpu_env(args)
    assert (load_config_from_file(str(path)).distributed_type, args.num_processes) == (kind, processes)
    assert variables.items() <= environment.items()
