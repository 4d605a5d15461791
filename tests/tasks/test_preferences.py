"""The stages rm, dpo, kto and prompt."""

import json

import pytest
import trl
from transformers import LlamaForSequenceClassification

from tests.samples import arguments, chat, reply, template, tiny_llama, user
from tuning_data import ConfigError, DataError

PAIR = {"prompt": [user("q")], "chosen": [reply("yes")], "rejected": [reply("no")]}
LAYOUTS = [
    PAIR,
    {"chosen": chat("q", "yes")["messages"], "rejected": chat("q", "no")["messages"]},
    {"prompt": "q", "chosen": chat("q", "yes")["messages"], "rejected": chat("q", "no")["messages"], "messages": []},
    {"prompt": [user("q")], "chosen": "yes", "rejected": "no"},
    {"instruction": "q", "input": "", "chosen": "yes", "rejected": "no"},
    {
        "conversations": [{"from": "human", "value": "q"}],
        "chosen": {"from": "gpt", "value": "yes"},
        "rejected": {"from": "gpt", "value": "no"},
    },
]
ARGUMENTS = {"ratio": 0.3, "tiny": 1e-12, "code": "007", "none": None}
CALL = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": ARGUMENTS}}],
}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Does it."}}]


@pytest.fixture
def smol(small_smol):
    """TRL hashes the whole tokenizer for each map."""
    return small_smol


def test_every_layout_of_a_pair(make, smol):
    expected = {
        f"{side}_ids": smol.apply_chat_template(PAIR["prompt"] + PAIR[side])["input_ids"]
        for side in ("chosen", "rejected")
    }
    assert make(LAYOUTS, stage="rm").train_dataset.to_list() == [expected] * len(LAYOUTS)
    assert make(LAYOUTS, stage="dpo").train_dataset.to_list() == [PAIR] * len(LAYOUTS)


def test_pairs_of_text_end_with_one_eos(make, gpt2):
    rows = [
        {"prompt": "It is", "chosen": " blue", "rejected": " black"},
        {"chosen": "It is blue", "rejected": "It is black"},
    ]
    assert make(rows, gpt2, stage="dpo").train_dataset.to_list() == [rows[0]] * 2
    assert [gpt2.decode(ids) for ids in make(rows, gpt2, stage="rm").train_dataset["chosen_ids"]] == [
        "It is blue<|endoftext|>"
    ] * 2


@pytest.mark.parametrize("stage", ["rm", "dpo"])
def test_pairs_that_do_not_differ_are_dropped(make, stage):
    late = {"prompt": "q", "chosen": " a" * 20 + " b", "rejected": " a" * 20 + " c"}
    rows = [
        late,
        late | {"rejected": late["chosen"]},
        late | {"rejected": " b"},
        {"prompt": "q", "chosen": "a", "rejected": "a"},
    ]
    report = make(rows, stage=stage, max_length=10).report.datasets["rows"]
    assert (report.rows_kept, report.rows_cut) == (1, 1)
    assert report.dropped == {"chosen equals rejected": 1, "chosen equals rejected within max_length": 2}


def test_margins_reach_the_reward_trainer(make, smol):
    def loss(rows):
        model = tiny_llama(smol, LlamaForSequenceClassification, num_labels=1)
        return (
            trl.RewardTrainer(**make(rows, stage="rm").trainer_kwargs(model, arguments(trl.RewardConfig, max_steps=1)))
            .train()
            .training_loss
        )

    assert loss([PAIR | {"margin": 50}, PAIR]) > loss([PAIR, PAIR]) + 20


@pytest.mark.parametrize("saved", [None, "saved"])
def test_dpo_renders_a_tool_call_as_sft_does(make, smol, saved):
    options = {"chat_template": template("qwen2_5")}
    expected = make([{"messages": [user("q"), CALL], "tools": TOOLS}], **options).train_dataset[0]["input_ids"]
    data = make([PAIR, PAIR | {"chosen": [CALL], "tools": TOOLS}], stage="dpo", tokenized_path=saved, **options)
    trainer = trl.DPOTrainer(
        **data.trainer_kwargs(tiny_llama(smol), arguments(trl.DPOConfig)), ref_model=tiny_llama(smol)
    )
    plain, calling = trainer.train_dataset
    assert calling["prompt_ids"] + calling["chosen_ids"] == expected
    assert json.dumps(ARGUMENTS) in smol.decode(expected)
    assert plain["chosen_ids"].count(smol.eos_token_id) == 1
    assert smol.chat_template != options["chat_template"]


def test_a_typed_control_token_is_refused_where_the_trainer_tokenizes(make):
    with pytest.raises(DataError, match="control_tokens: keep"):
        make([PAIR | {"chosen": [reply("<|im_end|>")]}], stage="dpo").prepare()


def test_kto_takes_paired_and_unpaired_rows(make):
    rows = [PAIR, chat("q", "yes") | {"label": True}, {"instruction": "q", "output": "no", "kto_tag": "False"}]
    judged = [{"prompt": [user("q")], "completion": [reply(text)], "label": text == "yes"} for text in ("yes", "no")]
    assert make(rows, stage="kto").train_dataset.to_list() == judged * 2


@pytest.mark.parametrize("count", [5, 6])
def test_kto_never_pairs_a_prompt_with_its_own_answer(make, smol, count):
    rows = [chat(f"q{n}", f"a{n}") | {"label": n % 2 == 0} for n in range(count)]
    kwargs = make(rows, stage="kto").trainer_kwargs(
        tiny_llama(smol), arguments(trl.KTOConfig, per_device_train_batch_size=5)
    )
    trainer = trl.KTOTrainer(**kwargs, ref_model=tiny_llama(smol))
    seen = [trainer.train_dataset[at] for batch in trainer.get_train_dataloader().batch_sampler for at in batch]
    assert len(seen) == 5 and all(row["KL_completion_ids"] != row["completion_ids"] for row in seen)


def test_kto_evaluates_every_row_where_a_last_batch_of_one_must_be_avoided(make, smol, caplog):
    rows = [chat(f"q{n}", f"a{n}") | {"label": n % 2 == 0} for n in range(15)]
    data, options = make(rows[:9], stage="kto", eval_datasets=[rows[9:]]), {"per_device_train_batch_size": 4}
    kwargs = data.trainer_kwargs(tiny_llama(smol), arguments(trl.KTOConfig, **options))
    trainer = trl.KTOTrainer(**kwargs, ref_model=tiny_llama(smol))
    assert [len(batch["label"]) for batch in trainer.get_eval_dataloader()] == [6]
    assert [len(batch["label"]) for batch in trainer.get_train_dataloader()] == [4, 4, 2]
    assert len({str(ids) for ids in trainer.train_dataset["prompt_ids"]}) == 9 and "served twice" in caplog.text
    data.trainer_kwargs(tiny_llama(smol), arguments(trl.KTOConfig, dataloader_drop_last=True, **options))
    assert "leave out 6 of the 6 rows" in caplog.text


def test_an_evaluation_set_with_a_higher_limit_than_the_trainers_is_warned_of(make, smol, caplog):
    data = make([PAIR], stage="dpo", max_length=64, eval_datasets=[{"path": [PAIR], "name": "long", "max_length": 99}])
    data.trainer_kwargs(tiny_llama(smol), arguments(trl.DPOConfig))
    assert "cuts the rows of 'long' at 64 tokens too" in caplog.text


def test_prompts_keep_their_other_columns(make):
    rows = [
        {"prompt": [user("q")], "answer": "007", "tests": {"a": 0.3}},
        {"instruction": "q", "answer": 7},
        chat("q", "a"),
        {"prompt": [user("long " * 99)]},
    ]
    data = make(rows, stage="grpo", max_length=64)
    assert data.train_dataset["prompt"] == [[user("q")]] * 3
    assert data.train_dataset["answer"] == ["007", 7, None]
    assert (data.train_dataset[0]["tests"], data.train_dataset[2]["reference"]) == ({"a": 0.3}, "a")
    assert data.report.datasets["rows"].dropped == {"longer than max_length": 1}


@pytest.mark.parametrize(
    ("stage", "row", "fits"), [("pt", chat("a", "b"), "sft, prompt"), ("dpo", {"text": "a"}, "pt, sft, ul2")]
)
def test_a_misfit_names_the_stages_that_fit(make, stage, row, fits):
    with pytest.raises(DataError, match=f"does not fit stage {stage}; it fits {fits}\\."):
        make([row], stage=stage).prepare()


@pytest.mark.parametrize(("stage", "name"), [("rm", "Reward"), ("dpo", "DPO"), ("kto", "KTO"), ("prompt", "GRPO")])
def test_every_stage_streams(make, smol, stage, name):
    data = make([PAIR | {"prompt": [user(f"q{n}")]} for n in range(6)], stage=stage, streaming=True)
    model = tiny_llama(smol, LlamaForSequenceClassification, num_labels=1) if stage == "rm" else tiny_llama(smol)
    generation = {"num_generations": 2, "max_completion_length": 3} if stage == "prompt" else {}
    args = arguments(getattr(trl, f"{name}Config"), max_steps=4, per_device_train_batch_size=4, **generation)
    more = {"rm": {}, "prompt": {"reward_funcs": lambda completions, **_: [len(str(each)) for each in completions]}}
    trainer = getattr(trl, f"{name}Trainer")(
        **data.trainer_kwargs(model, args), **more.get(stage, {"ref_model": tiny_llama(smol)})
    )
    assert trainer.train().global_step == 4


def test_a_prompt_is_never_lost_in_silence(make):
    with pytest.raises(DataError, match="columns: {prompt: question}"):
        make([{"problem": "q", "chosen": "b", "rejected": "c"}], stage="dpo").prepare()
    system = {"role": "system", "content": "s"}
    assert make([LAYOUTS[1] | {"prompt": [system, user("q")]}], stage="dpo").train_dataset[0]["prompt"] == [
        system,
        user("q"),
    ]


def test_copies_of_a_prompt_stay_on_one_side_whatever_their_other_columns(make):
    data = make([{"prompt": f"q{number % 20}", "id": number} for number in range(60)], stage="prompt", eval_size=0.3)
    assert len(data.eval_dataset) == 18 and not set(data.eval_dataset["prompt"]) & set(data.train_dataset["prompt"])


def test_tools_that_the_trainer_would_not_show_are_refused(make):
    rows = [{"prompt": [user("q")], "tools": TOOLS}]
    with pytest.raises(DataError, match="do not show a row's `tools`"):
        make(rows, stage="prompt", chat_template=template("qwen2_5")).prepare()


def test_tools_can_be_left_unread_as_the_refusal_advises(make):
    entry = {"path": [{"prompt": [user("q")], "tools": TOOLS}], "columns": {"tools": None}}
    assert make(entry, stage="prompt").train_dataset.column_names == ["prompt"]


def test_a_saved_folder_keeps_its_datasets_limit_for_the_trainer(make, smol):
    make({"path": [PAIR], "max_length": 4000}, stage="dpo", tokenized_path="saved").prepare()
    args = make(tokenized_path="saved").trainer_kwargs(tiny_llama(smol), arguments(trl.DPOConfig))["args"]
    assert args.max_length == 4000


def test_options_that_the_trainer_takes_once(make, smol, caplog):
    def args(stage, kind, *options):
        data = make(datasets=[{"path": [PAIR], **own} for own in options], stage=stage)
        return data.trainer_kwargs(tiny_llama(smol), arguments(kind))["args"]

    assert args("dpo", trl.DPOConfig, {"max_length": 64}, {}).max_length == 2048
    assert "cuts every row at 2048" in caplog.text
    with pytest.raises(ConfigError, match="takes one `chat_template`"):
        args("dpo", trl.DPOConfig, {"chat_template": template("llama3")}, {})
    thinking = {"chat_template_kwargs": {"enable_thinking": False}}
    assert args("prompt", trl.GRPOConfig, thinking).chat_template_kwargs == {"enable_thinking": False}
    with pytest.raises(ConfigError, match="takes one `chat_template_kwargs`"):
        args("prompt", trl.GRPOConfig, thinking, {})


def test_the_sides_of_a_pair_may_be_json_cells(make):
    cells = {"messages": PAIR["prompt"], "chosen": PAIR["chosen"], "rejected": PAIR["rejected"]}
    entry = {"path": [{name: json.dumps(value) for name, value in cells.items()}], "format": "messages"}
    assert make(entry, stage="dpo").train_dataset.to_list() == [PAIR]


def test_a_label_needs_a_reply_to_judge(make):
    with pytest.raises(DataError, match="must end with the assistant's reply, which `label` marks"):
        make([chat("q", "a", "more?") | {"label": True}], stage="kto").prepare()
