"""A recipe's `tokenizer` section, the templates that need it, and the warnings that lead to it."""

import copy
import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AddedToken, AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from trl import SFTConfig, SFTTrainer

from tests.processes import command, log_of, train
from tests.samples import SMOL, answer, arguments, chat, chats, reply, saved, template, tiny, trained, user, write_jsonl
from tuning_data import ConfigError, DataConfig, DataModule, apply_tokenizer

SEA = "<|sea|>"
TEXTS = [{"prompt": "the river", "completion": f" a{SEA}stone"}]


@pytest.fixture
def tokenizer(llama2):
    return copy.deepcopy(llama2)


def recipe(rows=TEXTS, data=None, **tokenizer):
    return {"tokenizer": tokenizer, "data": {"datasets": [rows], "cache_dir": "cache", **(data or {})}}


def test_the_section_is_applied_once_however_often_it_is_asked(tokenizer):
    keys, model = (
        recipe(add_tokens=[SEA, "the"], eos_token="<|end|>", bos_token="<s>", pad_token="<pad>"),
        tiny("llama"),
    )
    for _ in range(2):
        apply_tokenizer(keys, tokenizer, model)
        assert len(tokenizer) == model.get_input_embeddings().num_embeddings == model.config.vocab_size
    assert (tokenizer.eos_token, tokenizer.pad_token, tokenizer.bos_token_id) == ("<|end|>", "<pad>", 1)
    labels = DataModule(keys, tokenizer).train_dataset[0]["labels"]
    assert labels.count(tokenizer.convert_tokens_to_ids(SEA)) == 1 and labels[-1] == tokenizer.eos_token_id >= 420


def test_spare_embeddings_are_kept(tokenizer):
    apply_tokenizer(recipe(add_tokens=SEA), tokenizer, model := tiny("llama", vocab_size=448))
    assert (len(tokenizer), model.get_input_embeddings().num_embeddings) == (421, 448)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"add_tokens": [SEA]}, r"lacks '<\|sea\|>'.*apply_tokenizer"),
        ({"eos_token": "<s>"}, "its eos_token is '</s>', not '<s>'"),
        ({"pad_token": "<unk>"}, "its pad_token is None"),
        ({"name_or_path": SMOL}, "not the recipe's `tokenizer.name_or_path`"),
        ({"name_or_path": "./nowhere"}, "cannot load ./nowhere"),
        ({"add_token": [SEA]}, "Did you mean 'add_tokens'"),
    ],
)
def test_a_data_module_refuses_a_tokenizer_that_does_not_match(tokenizer, keys, message):
    with pytest.raises(ConfigError, match=message):
        DataModule(recipe(**keys), tokenizer)
    assert (len(tokenizer), tokenizer.eos_token) == (420, "</s>")


def test_a_name_is_no_tokenizer():
    with pytest.raises(ConfigError, match="Pass a Transformers tokenizer"):
        DataModule(recipe(), SMOL)


def test_a_copy_of_the_named_tokenizer_will_do(tokenizer):
    keys = {"tokenizer": {"name_or_path": saved("copy", tokenizer)}, "datasets": [TEXTS], "cache_dir": "cache"}
    assert len(DataModule(keys, tokenizer).train_dataset) == 1


def test_the_commands_take_the_tokenizer_from_where_the_section_says(llama2):
    keys = {"name_or_path": saved("words", llama2)}
    assert train(saved("weights", tiny("llama")), TEXTS, tokenizer=keys) == 0
    assert AutoTokenizer.from_pretrained("out").get_vocab() == llama2.get_vocab()


@pytest.mark.parametrize("whole", [None, ["lm_head"], ["lm_head", "embed_tokens"]], ids=str)
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_lora_learns_and_saves_new_tokens(tokenizer, tied, whole):
    model = AutoModelForCausalLM.from_pretrained(saved("base", tiny("llama", tie_word_embeddings=tied), tokenizer))
    keys, lora = recipe(add_tokens=[SEA]), LoraConfig(task_type="CAUSAL_LM", modules_to_save=whole)
    apply_tokenizer(keys, tokenizer, model, lora)
    ids, states = torch.tensor([[5, 420]]), torch.ones(32)
    before = model.get_input_embeddings()(ids)[0], model.get_output_embeddings()(states)
    args = arguments(SFTConfig, max_steps=2, learning_rate=1e-2)
    trainer = SFTTrainer(**DataModule(keys, tokenizer).trainer_kwargs(model, args), peft_config=lora)
    trainer.train()
    trainer.save_model()
    loaded = AutoPeftModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(loaded(ids).logits, trainer.model.eval()(ids).logits)
    rows, scores = loaded.get_input_embeddings()(ids)[0], loaded.get_output_embeddings()(states)
    assert (rows[0].equal(before[0][0]) or whole) and not rows[1].allclose(before[0][1])
    assert not scores[420].allclose(before[1][420]) and scores[5].allclose(before[1][5]) == (not whole)
    assert command("merge", "out", "merged") == 0
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("merged")(ids).logits, loaded(ids).logits)


def test_the_users_own_trainable_tokens_stay(tokenizer):
    lora = LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=[7])
    apply_tokenizer(recipe(add_tokens=[SEA], eos_token="</s>", bos_token="<|go|>"), tokenizer, tiny("llama"), lora)
    assert lora.trainable_token_indices == {"model.embed_tokens": [7, 420, 421], "lm_head": [420, 421]}


def test_a_reference_model_gets_the_new_tokens(base_folder):
    pairs = [{"prompt": [user("a")], "chosen": [reply("river")], "rejected": [reply("stone")]}]
    data = {"stage": "dpo", "chat_template": "chatml"}
    assert train(base_folder, pairs, data=data, training={"logging_steps": 1}) == 0
    assert log_of("out")[0]["loss"] == pytest.approx(0.6931, abs=1e-3)  # the two models start alike
    assert AutoConfig.from_pretrained("out").vocab_size == 422


def test_under_lora_the_reference_model_stays_as_it_was(base_folder):
    pairs = [{"prompt": [user("a")], "chosen": [reply("river")], "rejected": [reply("stone")]}]
    model, data = {"model_name_or_path": base_folder, "use_peft": True}, {"stage": "dpo", "chat_template": "chatml"}
    assert train(model, pairs, data=data, training={"logging_steps": 1, "learning_rate": 0.1, "max_steps": 3}) == 0
    first, *later = (entry["logps/chosen"] - entry["rewards/chosen"] / 0.1 for entry in log_of("out")[:3])
    assert later == pytest.approx([first] * 2, abs=1e-3)


def test_a_trainer_that_loads_its_own_reference_takes_no_new_tokens(base_folder):
    keys = {"data": {"stage": "prompt"}, "reward_functions": ["think_format_reward"]}
    keys["training"] = {"beta": 0.1, "max_steps": 1, "max_completion_length": 2}
    rows = [{"prompt": [user("a")]}]
    assert "lack the new tokens" in train(
        base_folder, rows, **keys | {"data": {"stage": "prompt", "chat_template": "chatml"}}
    )
    keys["data"]["chat_template"] = template("mistral")
    assert train(base_folder, rows, **keys) == 0 and "kl" in log_of("out")[-1]


def test_a_models_template_can_be_borrowed(make, smol):
    base = AutoTokenizer.from_pretrained(SMOL.removesuffix("-Instruct"))
    expected = smol.apply_chat_template(chat("a", "b")["messages"])["input_ids"]
    for name in (SMOL, saved("lender", smol)):
        assert make([chat("a", "b")], base, chat_template=name).train_dataset[0]["input_ids"] == expected
    with pytest.raises(ConfigError, match="its tokenizer has none"):
        make([chat("a", "b")], base, chat_template=saved("base", base)).prepare()


def test_chatml_is_trained_through_its_end_token(tokenizer):
    keys = recipe([chat("a", "river")], {"chat_template": "chatml"})
    apply_tokenizer(keys, tokenizer)
    (row,) = DataModule(keys, tokenizer).train_dataset
    assert tokenizer.decode(row["input_ids"]).replace("> ", ">") == (
        "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nriver<|im_end|>\n"
    )
    assert trained(tokenizer, row) == ["river<|im_end|>"]


def test_tokens_that_the_template_needs_are_named(make, gpt2, smol, caplog):
    make(chats(2), smol, chat_template="chatml").prepare()
    assert "vocabulary lacks" not in caplog.text
    make(chats(2), gpt2, chat_template="chatml").prepare()
    assert "'<|im_end|>', '<|im_start|>'], which the vocabulary lacks" in caplog.text
    assert "no token to stop at. List them under `tokenizer.add_tokens`" in caplog.text


@pytest.mark.parametrize(
    ("suffix", "adapter", "warns"),
    [("", {}, True), ("", {"trainable_token_indices": [1, 2]}, False), ("", None, False), ("-Instruct", {}, False)],
)
def test_frozen_embeddings_that_were_never_trained_are_named(make, caplog, suffix, adapter, warns):
    name = f"HuggingFaceTB/SmolLM2-135M{suffix}"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    kwargs = make(chats(2), tokenizer, chat_template="chatml").trainer_kwargs(model, arguments(SFTConfig))
    SFTTrainer(**kwargs, peft_config=None if adapter is None else LoraConfig(task_type="CAUSAL_LM", **adapter))
    assert caplog.text.count("'<|im_end|>'] are frozen") == warns
    assert ("tokenizer.add_tokens" in caplog.text) == warns


def test_sharded_embeddings_are_said_to_be_unchecked(make, llama2, caplog):
    model = get_peft_model(tiny("llama"), LoraConfig(task_type="CAUSAL_LM")).to("meta")
    make(chats(2), llama2, chat_template=template("mistral")).trainer_kwargs(model, arguments())
    assert "not checked for untrained tokens" in caplog.text


def test_a_folder_with_only_a_tokenizer_prepares_and_does_not_train(llama2, capsys):
    words = write_jsonl("a.jsonl", TEXTS), "--model", saved("words", llama2), "data.cache_dir=cache"
    assert command("prepare", *words, "tokenizer.add_tokens=[stone]", "data.tokenized_path=saved", "--json") == 0
    assert json.loads(capsys.readouterr().out)["datasets"]["a"]["rows_kept"] == 1
    assert "has no config.json" in command("train", *words) and not Path("out").exists()
    assert "tokenizer" in command("prepare", *words, "data.tokenized_path=saved")


@pytest.mark.parametrize("role", ["bos_token", "eos_token", "pad_token"])
def test_giving_a_known_token_a_role_changes_no_id(gpt2, role):
    tokenizer, text = copy.deepcopy(gpt2), "a <|end|>\nthe"
    tokenizer.add_tokens(AddedToken("<|end|>", lstrip=True, rstrip=True, special=True))
    ids = tokenizer.encode(text)
    apply_tokenizer(recipe(**{role: "<|end|>"}), tokenizer)
    loaded = AutoTokenizer.from_pretrained(saved("words", tokenizer))
    assert tokenizer.encode(text) == loaded.encode(text) == ids and getattr(loaded, role) == "<|end|>"


def test_naming_a_pad_token_leaves_a_tokenized_path_valid(make, gpt2):
    make(TEXTS, gpt2, tokenized_path="saved").prepare()
    keys, tokenizer = recipe(data={"tokenized_path": "saved"}, pad_token=gpt2.eos_token), copy.deepcopy(gpt2)
    apply_tokenizer(keys, tokenizer)
    assert len(DataModule(keys, tokenizer).train_dataset) == 1


def test_a_token_that_the_model_never_had_grows_nothing(tokenizer):
    tokenizer.add_tokens("<image>")  # as in Gemma 3's text models
    apply_tokenizer(recipe(eos_token="</s>"), tokenizer, model := tiny("llama"))
    assert model.get_input_embeddings().num_embeddings == 420


@pytest.mark.parametrize(("stage", "size"), [("sft", 422), ("pt", 420)])
def test_chatml_brings_its_tokens_where_it_is_used(tokenizer, stage, size):
    apply_tokenizer(DataConfig(datasets=[[]], stage=stage, chat_template="chatml"), tokenizer)
    assert len(tokenizer) == size


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("stage", ["sft", "pt"])
def test_a_model_without_embeddings_for_new_tokens_is_refused(tokenizer, base_folder, stage, by_name):
    keys = recipe([{"text": f"a{SEA}"}], {"stage": stage}, add_tokens=SEA)
    apply_tokenizer(keys, tokenizer)
    model = base_folder if by_name else tiny("llama")
    with pytest.raises(ConfigError, match=r"no embeddings for \['<\|sea\|>'\].*apply_tokenizer"):
        SFTTrainer(**DataModule(keys, tokenizer).trainer_kwargs(model, arguments(SFTConfig)))


def test_new_tokens_that_lora_leaves_frozen_are_named(tokenizer, caplog):
    keys = recipe([{"text": f"a{SEA}"}], {"stage": "pt"}, add_tokens=SEA, pad_token="<pad>")
    apply_tokenizer(keys, tokenizer, model := tiny("llama"))
    kwargs = DataModule(keys, tokenizer).trainer_kwargs(model, arguments(SFTConfig))
    SFTTrainer(**kwargs, peft_config=LoraConfig(task_type="CAUSAL_LM"))
    assert "['<|sea|>'] are frozen" in caplog.text and "pass the `LoraConfig`" in caplog.text


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_lora_on_the_embeddings_learns_new_tokens_unless_they_are_tied(tokenizer, tied):
    base = saved("base", tiny("llama", tie_word_embeddings=tied), tokenizer)
    model = {"model_name_or_path": base, "use_peft": True, "lora_target_modules": ["embed_tokens", "q_proj", "up_proj"]}
    training = {"max_steps": 60, "learning_rate": 1e-2}
    outcome = train(model, [chat("a", "river")], data={"chat_template": "chatml"}, training=training)
    if tied:
        assert "Remove it from the LoRA targets" in outcome
        return
    loaded, stops = AutoPeftModelForCausalLM.from_pretrained("out"), GenerationConfig.from_pretrained("out")
    assert answer(loaded, AutoTokenizer.from_pretrained("out"), "a", generation_config=stops).endswith("<|im_end|>")


def test_a_folder_made_before_another_tools_tokens_applied_opens_without_them(base_folder):
    theirs = {
        "base_model": base_folder,
        "datasets": [{"path": write_jsonl("a.jsonl", [{"text": "a"}]), "type": "completion"}],
    }
    words = "prepare", "theirs.json", "data.cache_dir=cache", "data.tokenized_path=saved"
    Path("theirs.json").write_text(json.dumps(theirs))
    assert command(*words) == 0
    Path("theirs.json").write_text(json.dumps(theirs | {"special_tokens": {"pad_token": "<pad>"}}))
    assert "tokenizer or processor has changed" in command(*words)
    assert command(*words, "tokenizer=null") == 0


@pytest.mark.parametrize(("token", "warns"), [("!", True), ("<pad>", False), ("<|endoftext|>", False)])
def test_a_pad_token_that_changes_the_ids_of_text_says_so(gpt2, caplog, token, warns):
    apply_tokenizer(recipe(pad_token=token), tokenizer := copy.deepcopy(gpt2))
    assert (tokenizer.encode("wow!!") != gpt2.encode("wow!!")) == ("changes its ids" in caplog.text) == warns
