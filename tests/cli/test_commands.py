import json
import os
import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.pages import use_the_result
from tests.processes import SCRIPTS, command, launch_two, log_of, python, train
from tests.samples import ROOT, SMOL, chat, chats, numbered, tiny_llama, tiny_t5, write_jsonl

CACHE = "data.cache_dir=cache"
QUICK = CACHE, "training.max_steps=2", "training.report_to=none"
FOR_OTHER_MODELS = "ul2", "images", "audio", "video"  # which have tests of their own


@pytest.fixture(autouse=True)
def recipes(in_own_folder):
    shutil.copytree(ROOT / "recipes", "recipes")


@pytest.mark.parametrize(
    "words",
    [
        *([path.stem] for path in sorted((ROOT / "recipes").glob("*.yaml")) if path.stem not in FOR_OTHER_MODELS),
        ["grpo", "trainer=rloo"],
        ["sft", "trainer=trainer", "model.use_peft=true"],
    ],
    ids=" ".join,
)
def test_every_recipe_trains(model_folder, words, capsys, monkeypatch):
    name, *overrides = words
    assert (
        command(
            "train",
            f"recipes/{name}.yaml",
            "--model",
            model_folder,
            "--import",
            "recipes/rewards.py",
            *QUICK,
            *overrides,
        )
        == 0
    )
    assert [entry["step"] for entry in log_of(f"out/{name}") if "train_loss" in entry] == [2]
    is_adapter = name in ("dpo", "qlora") or "model.use_peft=true" in overrides
    assert Path("out", name, "adapter_model.safetensors" if is_adapter else "model.safetensors").exists()
    use_the_result(name, capsys, monkeypatch)


@pytest.mark.parametrize("kind", [[], ["data.tokenized_path=saved"], ["data.streaming=true", "training.max_steps=9"]])
def test_the_annealing_recipe_trains_what_it_says_in_the_order_that_it_says(model_folder, kind, capsys):
    quick = CACHE, "data.packing=false", "training.per_device_train_batch_size=4", "training.logging_steps=3", *kind
    assert command("train", "recipes/annealing.yaml", "--model", model_folder, *quick) == 0
    capsys.readouterr()
    assert not any(command("trace", "out/annealing", step) for step in range(1, 10))
    places = capsys.readouterr().out.split()
    assert [sum("answers.jsonl" in place for place in part) for part in (places[:24], places[24:])] == [4, 10]
    assert len(places) == 36 and max(map(places.count, places)) > 1  # the answers of one line
    assert "recipes/data/answers.jsonl:5" not in places
    rejected = [json.loads(line) for file in Path("cache/rejected").iterdir() for line in file.read_text().splitlines()]
    assert [(row["place"], row["benchmark"]) for row in rejected] == [
        ("recipes/data/answers.jsonl:5", "recipes/data/benchmark.jsonl:1")
    ] * 2
    assert {"loss/support", "loss/answers"} <= {key for entry in log_of("out/annealing") for key in entry}


def test_the_ul2_recipe_lowers_its_evaluation_loss(capsys, monkeypatch):
    steps = "training.max_steps=12", "training.eval_steps=12"  # 12 lower it by 0.16, and 10 by just under 0.1
    assert command("train", "recipes/ul2.yaml", CACHE, *steps, "training.save_strategy=no") == 0
    losses = [entry["eval_loss"] for entry in log_of("out/ul2") if "eval_loss" in entry]
    assert losses[-1] < losses[0] - 0.1
    use_the_result("ul2", capsys, monkeypatch)


def test_resuming_gives_the_same_weights(model_folder):
    words = (
        "train",
        "recipes/sft.yaml",
        "--model",
        model_folder,
        CACHE,
        "training.max_steps=4",
        "training.save_steps=2",
        "training.save_total_limit=9",
    )
    assert command(*words) == 0
    whole = load_file("out/sft/model.safetensors")
    assert command(*words, "training.output_dir=again", "training.resume_from_checkpoint=out/sft/checkpoint-2") == 0
    assert all(weights.equal(whole[name]) for name, weights in load_file("again/model.safetensors").items())


def test_a_moved_tokenized_path_trains_on_two_processes(model_folder):
    assert command("prepare", "recipes/sft.yaml", "--model", model_folder, CACHE, "data.tokenized_path=saved") == 0
    shutil.move("saved", "moved")
    for folder in ("recipes", "cache"):
        shutil.rmtree(folder)
    Path("r.yaml").write_text(f"model: {model_folder}\ndata:\n  tokenized_path: moved\n")
    watcher = "--import", SCRIPTS / "count_models_at_the_end.py"
    small = "training.use_cpu=true", "training.per_device_train_batch_size=1"
    result = launch_two("-m", "tuning_data", "train", "r.yaml", *QUICK, *small, *watcher)
    assert [Path(f"models_{rank}.txt").read_text() for rank in (0, 1)] == ["0", "0"]
    assert Path("out/checkpoint-2/rng_state_1.pth").exists() and result.stdout.count("rows for training") == 1


def test_push_to_hub_ends_with_the_evaluated_model(base_folder, monkeypatch):
    pushed = []
    monkeypatch.setattr("transformers.Trainer.init_hf_repo", lambda *_, **__: None)
    monkeypatch.setattr(
        "transformers.Trainer.push_to_hub", lambda *_, **__: pushed.append(Path("out/eval_results.json").exists())
    )
    assert train(base_folder, numbered(4), data={"eval_size": 1}, training={"push_to_hub": True}) == 0
    assert pushed[-1]


def test_a_recipes_template_is_saved_with_the_model(gpt2):
    tiny_llama(gpt2).save_pretrained("base")
    gpt2.save_pretrained("base")
    assert (
        command("train", "recipes/sft.yaml", "--model", "base", "data.chat_template=recipes/plain.jinja", *QUICK) == 0
    )
    assert Path("out/sft/chat_template.jinja").read_text() == Path("recipes/plain.jinja").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["prepare", "missing.jsonl", "--model", SMOL], "no data file found at missing.jsonl"),
        (["prepare", "missing.yaml"], "Cannot read missing.yaml"),
        (["prepare", "broken.jsonl", "--model", SMOL], "broken.jsonl:2"),
        (["prepare", "broken.jsonl"], "--model"),
        (["prepare", "recipes/sft.yaml", "--model", "./nowhere"], "Cannot load"),
        (["prepare", "recipes/sft.yaml", "data.max_lenght=5"], "Did you mean 'max_length'"),
        (["train", "recipes/sft.yaml", "training.learning_rat=1"], "Did you mean 'learning_rate'"),
        (["train", "recipes/sft.yaml", "training.max_steps=many"], "training.max_steps"),
        (["train", "recipes/sft.yaml", "model.lora_rank=1"], "Did you mean 'lora_r'"),
        (["train", "recipes/sft.yaml", "training.resume_from_checkpoint=nowhere"], "not a checkpoint"),
        (["train", "recipes/sft.yaml", "trainer=orpo"], "Choose from: sft, trainer"),
        (["train", "recipes/sft.yaml", "training.eval_strategy=daily"], "training: .*daily"),
        (["train", "recipes/grpo.yaml"], "contains_answer.*--import"),
    ],
)
def test_a_mistake_gives_a_short_message_and_no_output(words, message):
    Path("broken.jsonl").write_text(json.dumps(chat("a", "b")) + "\n{oops\n")
    exit_message = command(*words, CACHE, "data.tokenized_path=saved")
    assert re.search(message, exit_message) and len(exit_message) < 400
    assert not list(Path().glob("*saved*"))


def test_help_and_mistakes_import_no_torch():
    result = python("-X", "importtime", "-m", "tuning_data", "--help")
    assert "megatron" in result.stdout and not re.search(r"\| +(torch|transformers)$", result.stderr, re.MULTILINE)
    result = python("-m", "tuning_data", "prepare", "recipes/sft.yaml", "data.pakcing=true")
    assert (result.returncode, result.stderr) == (1, "Error: data: Unknown key 'pakcing'. Did you mean 'packing'?\n")


def test_prepare_imports_no_trainer_and_closes_a_modules_files(smol_folder):
    Path("mine.py").write_text("LOG = open('log', 'w')\nLOG.write('kept')\ndef cycle(): pass\n")
    words = "prepare", "recipes/data/support.jsonl", "--model", smol_folder, CACHE, "--import", "mine.py"
    result = python("-X", "importtime", "-m", "tuning_data", *words)
    assert "32 rows for training" in result.stdout and "| tuning_data.preparation" in result.stderr
    assert not re.search(r"\| +(datasets|peft|trl|transformers.modeling_utils)$", result.stderr, re.MULTILINE)
    assert Path("log").read_text() == "kept"


def test_a_package_that_a_tokenizer_needs_is_named(smol_folder, monkeypatch):
    def lacking(*_, **__):
        raise ImportError(
            "\nIt requires the Foo library but it was\nnot found. Check out the instructions on the\npage."
        )

    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", lacking)
    message = command("prepare", "recipes/data/support.jsonl", "--model", smol_folder)
    assert message.endswith(": It requires the Foo library but it was not found. Install what is missing.")


@pytest.fixture
def inspected(capsys, smol_folder):
    def inspected(*words):
        assert command("inspect", *words, "--model", smol_folder, CACHE, "--json") == 0
        return json.loads(capsys.readouterr().out)

    return inspected


def test_inspect_shows_rows_places_and_losses(inspected):
    result = inspected(
        write_jsonl("a.jsonl", [chat("q", "short"), chat("q", "word " * 99 + "end")]), "data.max_length=64"
    )
    assert [sample["place"] for sample in result["samples"]] == ["a.jsonl:1", "a.jsonl:2"]
    assert [run["text"] for run in result["samples"][0]["runs"] if run["state"] == "trained"] == ["short<|im_end|>"]
    assert [run["state"] for run in result["samples"][1]["runs"]] == ["context", "trained", "cut"]
    assert sum(each["rows"] for each in result["lengths"]) == 2
    losses = {loss["max_length"]: loss for loss in result["losses"]}
    assert (losses[64]["rows_too_long"], losses[256]["trained_tokens_lost"]) == (0.5, 0)
    assert losses[64]["trained_tokens_lost"] == pytest.approx(
        1 - result["report"]["datasets"]["a"]["trained_tokens"] / 103
    )


@pytest.mark.parametrize(
    ("overrides", "kinds"),
    [
        ([], []),
        (["data.eval_datasets=[a.jsonl]"], ["eval_in_train"]),
        (
            ["data.chat_template='{% for m in messages %}{{ m.role }}: {{ m.content }}; {% endfor %}'"],
            ["untrained_end_token"],
        ),
        (
            ["data.chat_template='{{ bos_token * 2 }}{% for m in messages %}{{ m.content + eos_token }}{% endfor %}'"],
            ["doubled_bos"],
        ),
        (["data.max_length=50"], ["much_cut"]),
    ],
)
def test_inspect_findings_and_strict(inspected, smol_folder, overrides, kinds):
    write_jsonl("a.jsonl", chats(9))
    assert [finding["kind"] for finding in inspected("a.jsonl", *overrides)["findings"]] == kinds
    assert command("inspect", "a.jsonl", "--model", smol_folder, CACHE, "--strict", *overrides) == len(kinds)


@pytest.mark.parametrize("name", ["pt", "rm", "kto", "grpo", "stream", "ul2"])
def test_inspect_serves_every_stage(capsys, name):
    assert command("inspect", f"recipes/{name}.yaml", CACHE, "--html", "page.html") == 0
    assert "«" in capsys.readouterr().out and 'class="trained"' in Path("page.html").read_text()


def test_users_text_stays_text(capsys, smol_folder):
    text = "<script>alert(1)</script> [bold red]x[/] \x1b[2J"
    path = write_jsonl("<i>.jsonl", [chat("q", text)])
    assert command("inspect", path, "--model", smol_folder, CACHE, "--html", "page.html") == 0
    page, terminal = Path("page.html").read_text(), capsys.readouterr().out
    assert "&lt;script&gt;" in page and not re.search("<script|<i>|https?://", page)
    assert "[bold red]x[/] \\x1b[2J" in terminal and "\x1b" not in terminal


def test_cache_lists_and_prunes(make, capsys):
    for name in ("old", "new"):
        make({"path": [chat("a", name)], "name": name, "default_system": name}).prepare()
        for shard in Path("cache").rglob("*.shard") if name == "old" else ():
            os.utime(shard, (1, 1))
    assert command("cache", "prune", "--cache-dir", "cache") == command("cache", "--cache-dir", "cache") == 0
    listing = capsys.readouterr().out
    assert "Removed 1 files" in listing and " new\n" in listing and " old\n" not in listing
    assert command("cache", "prune", "--all", "--cache-dir", "cache") == 0 and not list(Path("cache/shards").iterdir())


def test_the_model_decides_the_layout_before_a_folder_is_saved(t5):
    tiny_t5(t5).save_pretrained("t5")
    t5.save_pretrained("t5")
    keys = *QUICK, "data.chat_template=recipes/plain.jinja", "data.tokenized_path=saved"
    assert command("train", write_jsonl("a.jsonl", chats(4)), *keys, "--model", "t5") == 0
    assert json.loads(Path("saved/tuning_data.json").read_text())["provenance"]["options"]["encoder_decoder"]


def test_a_folder_alone_says_which_trainer_it_is_for(model_folder):
    words = "--model", model_folder, "data.tokenized_path=saved"
    assert command("prepare", "recipes/dpo.yaml", *words, CACHE) == 0
    Path("alone.yaml").write_text("training: {logging_steps: 1}")
    assert command("train", "alone.yaml", *words, *QUICK) == 0
    assert "rewards/margins" in log_of("out")[0]


def test_tf32_does_not_stop_a_run_on_a_cpu(base_folder, capsys):
    assert train(base_folder, numbered(2), training={"tf32": True}) == 0
    assert "`tf32` has no effect" in capsys.readouterr().err
