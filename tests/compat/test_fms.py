import base64
import json
from pathlib import Path

import pytest

from tests.compat.configs import END, MASKING, fms, texts
from tests.samples import chat, documents, template, trained, write_jsonl
from tuning_data import register_handler


@pytest.mark.parametrize(
    ("keys", "text", "learnt"),
    [
        (fms(MASKING), "q0 a0", " a0"),
        (
            fms(
                ("tokenize_and_apply_instruction_masking", {"input_field_name": "input", "output_field_name": "output"})
            ),
            "more a0",
            " a0",
        ),
        (
            fms(
                (
                    "apply_custom_jinja_template",
                    {"formatted_text_column_name": "f", "template": "{{input}}/{{element['output']}}"},
                )
            ),
            "more/a0",
            "more/a0",
        ),
        (
            fms(("apply_custom_data_formatting_template", {"dataset_text_field": "f", "template": "{% {{output}}"})),
            "{% a0",
            "{% a0",
        ),
        (
            fms(
                ("rename_columns", {"column_mapping": {"output": "t"}}),
                ("retain_columns", {"columns": ["t"]}),
                ("add_tokenizer_eos_token", {"text_column_name": "t"}),
            ),
            "a0",
            "a0",
        ),
        (
            fms(
                ("skip_large_text", {"column_name": "input", "max_length": 0}),
                ("tokenize", {"text_column_name": "output"}),
                ("duplicate_columns", {"existing_column_name": "input_ids", "new_column_name": "labels"}),
                ("skip_samples_with_large_columns", {"column_name": "input_ids", "max_allowed_length": 50}),
            ),
            "a1",
            "a1",
        ),
        ({"training_data_path": "data/alpaca.jsonl"}, "more a0", " a0"),
        (
            {
                "training_data_path": "data/alpaca.jsonl",
                "data_formatter_template": "é{{input}}\\n#:{{output}}",
                "response_template": "\\n#:",
            },
            "émore\n#:a0",
            "a0",
        ),
    ],
)
def test_fms_handlers_and_flags(opened, smol, keys, text, learnt):
    data = opened(keys)
    assert (texts(smol, data)[0], trained(smol, data.train_dataset[0])) == (text + END, [learnt + END])


def test_fms_sampling_splits_and_templates(opened, smol):
    shares = [
        (0.7, {"train": 0.6, "validation": 0.2}),
        (0.2, {"train": 1}),
        (0.1, {"train": 0.5}),
        (None, {"validation": 0.3}),
    ]
    entries = [
        fms(MASKING, name=f"d{n}", sampling=weight, split=split)["datasets"][0]
        for n, (weight, split) in enumerate(shares)
    ]
    data = opened({"datasets": entries})
    assert len(data.eval_dataset) == 5 and [own.share for own in data.report.datasets.values()] == pytest.approx(
        [0.7, 0.2, 0.1], abs=0.02
    )
    source = template("llama3")
    Path("t.jinja").write_text(source)
    rows = fms(
        ("apply_tokenizer_chat_template", {"formatted_text_column_name": "f"}),
        data_paths=[write_jsonl("c.jsonl", [chat("a", "b")])],
    )
    ways = {
        "chat_template": source.replace("= messages", "= messages['messages']"),
        "chat_template_path": "t.jinja",
        "chat_template_base64": base64.b64encode(source.encode()).decode(),
    }
    for key, value in ways.items():
        assert (
            trained(smol, opened(rows | {"dataprocessor": {key: value}}).train_dataset[0])[0].strip() == "b<|eot_id|>"
        )


def test_fms_flags_beside_a_data_config(opened, smol, caplog):
    copying = "duplicate_columns", {"existing_column_name": "output", "new_column_name": "body"}
    Path("d.yaml").write_text(json.dumps(fms(copying)))
    data = opened({"data_config_path": "d.yaml", "dataset_text_field": "body", "packing": True})
    assert sorted(smol.decode(labels) for _, labels in documents(data.train_dataset)) == [
        f"a{n}{END}" for n in range(10)
    ]
    assert len(data.train_dataset) == 1 and "best-fit" in caplog.text


@pytest.mark.parametrize(
    ("flags", "learnt"),
    [
        ({"dataset_text_field": "body"}, "c d"),
        ({"dataset_conversation_field": "log", "instruction_template": "user", "response_template": "assistant"}, "b"),
    ],
)
def test_fms_reads_validation_data_as_it_reads_training_data(opened, smol, flags, learnt):
    path = write_jsonl("a.jsonl", [{"log": chat("a", "b")["messages"], "body": "c d"}])
    data = opened({"training_data_path": path, "validation_data_path": path} | flags)
    assert trained(smol, data.train_dataset[0]) == trained(smol, data.eval_dataset[0]) == [learnt + END]


IMAGE_FIELDS = {"dataset_text_field": "log", "dataset_image_field": "photo"}


@pytest.mark.parametrize(
    "keys",
    [
        {"training_data_path": "a.jsonl", **IMAGE_FIELDS},
        fms(("prepare_multimodal_data_processor", {"fields_name": IMAGE_FIELDS, "processor_kwargs": {}})),
    ],
)
def test_fms_image_fields(opened, keys):
    (entry,) = opened(keys).config.datasets
    assert (entry.format, entry.columns) == ("messages", {"messages": "log", "images": "photo"})


def test_an_fms_handler_that_we_do_not_know_is_the_users_own(opened, smol, caplog):
    register_handler("shout")(lambda row, column: {"text": row[column].upper()})
    assert texts(smol, opened(fms(("shout", {"column": "output"}))))[0] == "A0" + END
    assert "`shout` is taken for a handler of your own" in caplog.text
