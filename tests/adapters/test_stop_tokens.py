"""The saved model stops at the token that it was taught to stop at."""

import copy
import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from tests.processes import train
from tests.samples import answer, arguments, chat, chats, reply, saved, template, tiny, user

START, END = "<|im_start|>", "<|im_end|>"
BY_HEART = {"max_steps": 40, "learning_rate": 1e-2, "activation_checkpointing": False}


@pytest.fixture(scope="module")
def base(llama2):
    """It has ChatML's tokens and no template, and its EOS is another token."""
    tokenizer = copy.deepcopy(llama2)
    tokenizer.add_tokens([START, END, "<|call|>"], special_tokens=True)
    return tokenizer


@pytest.fixture
def model(base):
    return tiny("llama", vocab_size=len(base))


def saved_stops(folder="out"):
    """The saved tokenizer's EOS, and the tokens that the saved generation config stops at."""
    tokenizer, stops = AutoTokenizer.from_pretrained(folder), GenerationConfig.from_pretrained(folder).eos_token_id
    return tokenizer.eos_token, set(tokenizer.convert_ids_to_tokens(stops if isinstance(stops, list) else [stops]))


def train_and_save(data, model, trainer_kind=SFTTrainer, config=SFTConfig, **more):
    trainer = trainer_kind(**data.trainer_kwargs(model, arguments(config, max_steps=1)), **more)
    trainer.train()
    trainer.save_model()


def test_a_base_model_learns_to_chat_and_stops(base_folder):
    assert train(base_folder, [chat("the river", "a stone")], data={"chat_template": "chatml"}, training=BY_HEART) == 0
    model, tokenizer = AutoModelForCausalLM.from_pretrained("out"), AutoTokenizer.from_pretrained("out")
    assert answer(model, tokenizer, "the river") == "a stone" + END
    assert saved_stops() == (END, {END, "</s>"})


def test_an_adapter_learns_its_new_tokens_and_stops(base_folder):
    lora = {"model_name_or_path": base_folder, "use_peft": True, "lora_target_modules": "all-linear"}
    keys = BY_HEART | {"save_strategy": "steps", "save_steps": 40}
    assert train(lora, [chat("the river", "a stone")], data={"chat_template": "chatml"}, training=keys) == 0
    model, tokenizer = AutoPeftModelForCausalLM.from_pretrained("out"), AutoTokenizer.from_pretrained("out")
    stops = GenerationConfig.from_pretrained("out")
    assert answer(model, tokenizer, "the river", generation_config=stops) == "a stone" + END
    assert saved_stops() == saved_stops("out/checkpoint-40") == (END, {END, "</s>"})


@pytest.mark.parametrize("keys", [{}, {"packing": True}, {"streaming": True}, {"train_on": "all"}], ids=str)
@pytest.mark.parametrize("trainer", [Trainer, SFTTrainer])
def test_through_trainer_kwargs(make, base, model, trainer, keys, caplog):
    train_and_save(make(chats(8), base, chat_template="chatml", **keys), model, trainer)
    assert saved_stops() == (END, {END, "</s>"})
    assert base.eos_token == "</s>" and caplog.text.count("now stops at") == 1


@pytest.mark.parametrize("adapter", [None, LoraConfig(task_type="CAUSAL_LM")])
def test_a_model_that_the_trainer_loads(make, base, model, adapter):
    train_and_save(make(chats(8), base, chat_template="chatml"), saved("base", model, base), peft_config=adapter)
    assert saved_stops() == (END, {END, "</s>"})


def test_a_tokenized_path_that_has_left_its_recipe_behind(make, base, model):
    make(chats(8), base, chat_template="chatml", tokenized_path="saved").prepare()
    train_and_save(make(None, base, tokenized_path="saved"), model)
    assert saved_stops() == (END, {END, "</s>"})


def test_preference_pairs(make, base, model):
    pairs = [{"prompt": [user("a")], "chosen": [reply("river")], "rejected": [reply("stone")]}]
    data = make(pairs, base, chat_template="chatml", stage="dpo")
    train_and_save(data, model, DPOTrainer, DPOConfig, ref_model=copy.deepcopy(model))
    assert saved_stops() == (END, {END, "</s>"})


def test_text_that_is_formatted_already(make, base, model):
    rows = [{"text": f"Q: a A: the river{END} Q: b A: a stone{END}"}]
    train_and_save(make(rows, base, response_template="A:", instruction_template="Q:"), model)
    assert saved_stops()[1] == {END, "</s>"}


def test_a_model_that_stops_there_already_keeps_its_eos(make, base, model, caplog):
    model.generation_config.eos_token_id = [base.eos_token_id, base.convert_tokens_to_ids(END)]
    train_and_save(make(chats(8), base, chat_template="chatml"), model)
    assert saved_stops() == ("</s>", {END, "</s>"}) and "now stops at" not in caplog.text


@pytest.mark.parametrize("keys", [{"stage": "pt"}, {"max_length": 4}], ids=str)
def test_a_token_that_ends_no_reply_is_no_stop(make, base, model, keys):
    end = base.convert_tokens_to_ids(END)
    train_and_save(make([{"input_ids": [9, 9, 9, end, 9, base.eos_token_id]}], base, **keys), model)
    assert saved_stops() == ("</s>", {"</s>"})


def test_a_call_that_ends_with_its_own_token_stops_there_too(make, base, model):
    calls = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.tool_calls %}{{ m.tool_calls | tojson }}<|call|>"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    train_and_save(make(chats(8), base, chat_template=calls), model)
    assert saved_stops() == (END, {END, "<|call|>", "</s>"})


@pytest.mark.parametrize("named", [False, True])
def test_a_template_that_writes_the_eos_renders_as_it_was_trained(make, base, model, named):
    text = "{% for m in messages %}{{ m.content + (eos_token if m.role == 'user' else '<|im_end|>') }}{% endfor %}"
    tokenizer, messages = copy.deepcopy(base), chat("a", "river")["messages"]
    tokenizer.chat_template = {"default": text, "other": template("qwen3")} if named else text
    data = make([{"messages": messages}], tokenizer)
    train_and_save(data, model)
    assert saved_stops()[0] == END
    assert (
        AutoTokenizer.from_pretrained("out").apply_chat_template(messages)["input_ids"]
        == data.train_dataset[0]["input_ids"]
    )


def test_the_trainers_own_eos_changes_only_the_saved_tokenizer(make, base, model):
    data = make(chats(8), base, chat_template="chatml")
    trainer = SFTTrainer(**data.trainer_kwargs(model, arguments(SFTConfig, eos_token="<|call|>", max_steps=1)))
    trainer.train()
    trainer.save_model()
    assert saved_stops() == ("<|call|>", {END, "<|call|>", "</s>"})
    assert (base.eos_token, base.pad_token, base.chat_template) == ("</s>", None, None)
    assert json.loads(Path("out/tokenizer_config.json").read_text())["pad_token"] == "</s>"


def test_a_second_trainer_on_the_same_model_saves_the_same_eos(make, base, model):
    make(chats(8), base, chat_template="chatml").trainer_kwargs(model, arguments(SFTConfig))
    train_and_save(make(chats(8), base, chat_template="chatml"), model)
    assert saved_stops() == (END, {END, "</s>"})


def test_an_adapter_on_a_plain_module_has_no_stops_to_save(make, base):
    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = torch.nn.Embedding(len(base), 4), torch.nn.Linear(4, 1)

        def forward(self, input_ids, **_):
            return {"loss": self.head(self.table(input_ids)).square().mean()}

    model = get_peft_model(Plain(), LoraConfig(target_modules=["head"]))
    train_and_save(make(chats(8), base, chat_template="chatml"), model, Trainer, TrainingArguments)
    assert Path("out/adapter_config.json").exists() and not Path("out/generation_config.json").exists()


def test_a_model_that_learnt_from_split_rows_stops_for_a_result_and_for_a_question(make, tagged):
    """Each reply ends its row, so only the opener that the row keeps can teach the model to stop."""
    call = {"type": "tool_use", "id": "a", "name": "note", "input": {"a": 1, "b": 2}}
    exchanges = [
        [user("river"), reply([call]), user([{"type": "tool_result", "tool_use_id": "a", "content": "lamps " * 30}])],
        [reply("lost"), user("stone " * 9), reply("harbours"), user("letter " * 20), reply("blue")],
    ]
    tokenizer = copy.deepcopy(tagged)
    tokenizer.chat_template = template("glm4_7")
    data = make([{"messages": exchanges[0] + exchanges[1]}] * 2, tokenizer, overflow="split", max_length=48)
    args = arguments(max_steps=60, learning_rate=1e-2, per_device_train_batch_size=6)
    trainer = Trainer(**data.trainer_kwargs(tiny("llama", vocab_size=len(tokenizer)), args))
    trainer.train()
    trainer.save_model("saved")
    model = AutoModelForCausalLM.from_pretrained("saved")

    def said(question):
        prompt = tokenizer.apply_chat_template(
            [user(question)], add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
        )
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=40)[0, prompt.input_ids.shape[1] :])

    assert said("river").endswith("2</arg_value></tool_call><|observation|>")
    assert said("stone " * 9) == "harbours<|user|>"
