"""What the importers have in common."""

import copy
import json
from pathlib import Path

import pytest
import trl

from tests.compat.configs import END, axolotl, fms
from tests.processes import command
from tests.samples import arguments, chat, tiny_llama, user, write_jsonl
from tuning_data import ConfigError, DataModule, apply_tokenizer
from tuning_data.compat import load_recipe


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"dataset": "plain", "template": "x", "tool_format": "glm4"}, "tool_format"),
        ({"dataset": "missing", "template": "x"}, "no dataset 'missing'"),
        ({"a": {"om_hub_url": "x/y"}}, "om_hub_url"),
        ({"dataset": "plain", "template": "x", "train_on_prompt": True, "mask_history": True}, "mask_history"),
        ({"dataset": "plain", "dataset_dir": "nowhere"}, "no dataset_info.json"),
        ({"dataset": "plain", "dataset_dir": "REMOTE:not a name"}, "cannot fetch the registry"),
        ({"datasets": fms(sampling=1)["datasets"] + fms(name="e")["datasets"]}, "`sampling`.*every dataset"),
        ({"dataprocessor": {"chat_template": "a", "chat_template_path": "b"}, **fms()}, "one of the three ways"),
        ({"data_config_path": "d.yaml", "training_data_path": "a.jsonl"}, "training_data_path"),
        (axolotl(type={"format": "{instruction!r:>9}"}), "format specification"),
        ({"dataprocessor": {"type": "odm"}, **fms()}, "odm"),
        ({"dataprocessor": {"chat_template_base64": "abc"}, **fms()}, "chat_template_base64"),
        (fms(smapling=0.5), "smapling.*Did you mean 'sampling'"),
        (axolotl(type="gpteacher"), "gpteacher"),
        (axolotl(type="chat_template", train_on_eos="none"), "train_on_eos"),
        (axolotl(type={"format": "{instruction.__class__}"}), "may name only"),
        (axolotl(top={"rl": "ebft"}), "ebft"),
        (axolotl(top={"special_tokens": {"mask_token": "x"}}), "mask_token"),
        (axolotl(type="chat_template", roles_to_train=[]), "roles_to_train"),
        (axolotl(type="chat_template", roles={1: ["u"]}), "unknown role"),
    ],
)
def test_what_we_cannot_honour_is_named(keys, named):
    with pytest.raises(ConfigError, match=named):
        load_recipe(keys)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (
            axolotl(top={"tokens": ["a"], "special_tokens": {"additional_special_tokens": ["b"], "eos_token": "c"}}),
            {"add_tokens": ["a", "b"], "eos_token": "c"},
        ),
        (axolotl(top={"tokenizer_config": "t", "special_tokens": {"unk_token": "u"}}), {"name_or_path": "t"}),
        (
            {
                "dataset": "plain",
                "template": "x",
                "add_tokens": "a, b",
                "add_special_tokens": "c",
                "resize_vocab": True,
            },
            {"add_tokens": ["a", "b", "c"]},
        ),
        (
            {"training_data_path": "a.jsonl", "add_special_tokens": "a b", "tokenizer_name_or_path": "t"},
            {"add_tokens": ["a", "b"], "name_or_path": "t"},
        ),
    ],
)
def test_their_tokens_become_the_tokenizer_section(keys, expected):
    assert load_recipe(keys).tokenizer.model_dump(exclude_defaults=True) == expected


def test_their_eos_is_checked_and_their_pad_token_is_not(smol):
    assert (
        len(DataModule(axolotl(type="alpaca", top={"special_tokens": {"pad_token": "<pad>"}}), smol).train_dataset)
        == 10
    )
    with pytest.raises(ConfigError, match="eos_token.*apply_tokenizer"):
        DataModule(axolotl(type="alpaca", top={"special_tokens": {"eos_token": "<|end|>"}}), smol)


@pytest.mark.parametrize(
    "keys",
    [
        {"dataset": "pairs", "stage": "rm", "template": "chatml"},
        axolotl("data/pairs.jsonl", {"rl": "dpo"}, type="chatml.intel"),
        axolotl("chat.jsonl", {"chat_template": "chatml"}, type="chat_template"),
    ],
)
def test_their_chatml_serves_a_base_model_and_yields_to_a_models_own(keys, llama2, smol):
    write_jsonl("chat.jsonl", [chat("q", "yes")])
    base, args = copy.deepcopy(llama2), trl.DPOConfig if "rl" in keys else trl.SFTConfig
    apply_tokenizer(keys, base)
    for tokenizer, is_chatml in ((base, True), (smol, False)):
        served = DataModule(keys, tokenizer).trainer_kwargs(tiny_llama(tokenizer), arguments(args))["processing_class"]
        text = served.apply_chat_template([user("q")], tokenize=False)
        assert END in served.get_added_vocab() and (text == f"<|im_start|>user\nq{END}\n") == is_chatml


SIMPO = {"loss_type": "simpo", "simpo_gamma": 0.3}
WHOLE_SIDES = {"path": "sides.jsonl", "type": "chat_template.argilla"}


@pytest.mark.parametrize(
    ("keys", "trainer", "expected"),
    [
        (
            {"dataset": "pairs", "template": "x", "stage": "dpo", "pref_loss": "orpo", "pref_beta": 0.2},
            "orpo",
            {"beta": 0.2},
        ),
        (
            {"dataset": "pairs", "template": "x", "stage": "dpo", "pref_loss": "simpo", "simpo_gamma": 0.3},
            "cpo",
            SIMPO | {"cpo_alpha": 0},
        ),
        (axolotl(top={"rl": "orpo", "orpo_alpha": 0.2}, **WHOLE_SIDES), "orpo", {"beta": 0.2}),
        (
            axolotl(top={"rl": "simpo", "simpo_gamma": 0.3, "cpo_alpha": 0.5}, **WHOLE_SIDES),
            "cpo",
            SIMPO | {"cpo_alpha": 0.5},
        ),
    ],
)
def test_their_orpo_and_simpo_train(keys, trainer, expected, base_folder):
    sides = {side: chat("q", text)["messages"] for side, text in (("chosen", "yes"), ("rejected", "no"))}
    write_jsonl("sides.jsonl", [{"prompt": "q", **sides}])
    recipe = load_recipe(keys)
    assert recipe.trainer == trainer and expected.items() <= recipe.training.items()
    Path("theirs.yaml").write_text(json.dumps(keys))
    quick = "training.max_steps=1", "training.report_to=none", "data.chat_template=chatml"
    assert command("train", "theirs.yaml", "--model", base_folder, *quick) == 0


def test_their_lora_keys():
    theirs = axolotl(top={"adapter": "qlora", "load_in_4bit": True, "lora_target_linear": True, "lora_model_dir": "a"})
    expected = {
        "use_peft": True,
        "load_in_4bit": True,
        "lora_target_modules": "all-linear",
        "adapter_name_or_path": "a",
    }
    assert expected.items() <= load_recipe(theirs).model.items()
    theirs = {"training_data_path": "a.jsonl", "peft_method": "lora", "r": 4, "target_modules": ["q_proj"]}
    assert load_recipe(theirs).model == {"use_peft": True, "lora_r": 4, "lora_target_modules": ["q_proj"]}
