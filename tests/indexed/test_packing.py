from collections import Counter

import numpy as np
import pytest

from tests.samples import chat, chats, documents, numbered, sentences, trained
from tuning_data import DataError

END = "<|im_end|>"
BARE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>\n{% endfor %}"


def test_packing_keeps_every_document_whole(make):
    unpacked, packed = (make(chats(200), max_length=128, packing=packing) for packing in (False, True))
    assert sorted(documents(packed.train_dataset)) == sorted(documents(unpacked.train_dataset))
    assert max(map(len, packed.train_dataset["input_ids"])) <= 128
    assert packed.report.pack_fill == sum(map(len, packed.train_dataset["input_ids"])) / (
        128 * len(packed.train_dataset)
    )


def test_the_announced_length_is_the_real_one(make):
    loader = make(numbered(60, 5), max_length=20, packing=True).train_dataloader(3)
    assert len(loader) == len(list(loader)) == 5


@pytest.mark.parametrize(
    ("max_length", "expected"),
    [
        (99, ["b c d" + END, "f g" + END]),
        (18, ["b c d" + END, "f g" + END]),
        (17, ["b c d" + END]),
        (9, ["b c d" + END]),
        (8, ["b c d"]),
        (6, ["b"]),
    ],
)
def test_a_cut_row_is_a_prefix_with_no_false_end(make, smol, max_length, expected):
    whole, cut = (
        make([chat("a", "b c d", "e", "f g")], chat_template=BARE, max_length=limit) for limit in (99, max_length)
    )
    row = cut.train_dataset[0]
    assert trained(smol, row) == expected
    assert row["input_ids"] == whole.train_dataset[0]["input_ids"][: len(row["input_ids"])]
    report = cut.report.datasets["rows"]
    assert (report.rows_cut, report.tokens + report.tokens_cut) == (max_length < 19, 19)


def test_a_row_with_nothing_left_is_dropped_and_counted(make):
    long = chat("word " * 40, "a b c")
    report = make([long, chat("a", "b")], chat_template=BARE, max_length=16).report.datasets["rows"]
    assert (report.rows_kept, report.dropped) == (1, {"nothing to train within max_length": 1})
    with pytest.raises(DataError, match="'rows' is left empty.*max_length"):
        make([long], chat_template=BARE, max_length=16).prepare()


def test_overflow_drop_and_error(make):
    rows = [chat("a", "b"), chat("a", "b " * 50)]
    assert make(rows, max_length=50, overflow="drop").report.datasets["rows"].dropped == {"longer than max_length": 1}
    with pytest.raises(DataError, match=r"row 2: the row has \d+ tokens"):
        make(rows, max_length=50, overflow="error").prepare()


@pytest.mark.parametrize("seed", range(30))
def test_pretraining_trains_every_token_once(make, llama2, seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(4, 40))
    options = {
        "overlap": int(rng.integers(0, size - 1)) * (seed % 2),
        "bos_every_row": seed % 3 == 0,
        "isolate_documents": seed % 5 > 0,
        **[{}, {}, {"pack_documents": "best_fit"}, {"packing": False}][seed % 4],
    }
    texts = sentences(12, seed, low=1, high=25)
    data = make([{"text": text} for text in texts], llama2, stage="pt", max_length=size, **options)
    rows, bos = data.train_dataset.to_list(), llama2.bos_token_id
    expected = [index for text in texts for index in (*llama2(text)["input_ids"], llama2.eos_token_id)]
    labels = [label for row in rows for label in row["labels"] if label != -100]
    is_joined = seed % 4 < 2
    assert Counter(labels) == Counter(expected) and (labels == expected or seed % 4 == 2)
    assert all(len(row["input_ids"]) == size if is_joined else len(row["input_ids"]) <= size for row in rows[:-1])
    assert all(
        row["input_ids"][0] == bos != row["input_ids"][1]
        for row in rows
        if options["bos_every_row"] and len(row["input_ids"]) > 1
    )
    if is_joined and options["overlap"] and not options["bos_every_row"]:
        assert rows[1]["input_ids"][: options["overlap"]] == rows[0]["input_ids"][-options["overlap"] :]
    if is_joined:
        pieces = [ids for ids, _ in documents(rows)]
        assert len(pieces) == len(rows) or (
            options["isolate_documents"] and all(llama2.eos_token_id not in ids[:-1] for ids in pieces)
        )
    assert data.report.datasets["rows"].trained_tokens == len(expected)


def test_best_fit_splits_only_documents_longer_than_a_row(make):
    rows = [{"input_ids": [9] * length} for length in (11, 3, 2, 4)]
    dataset = make(rows, stage="pt", max_length=4, pack_documents="best_fit").train_dataset
    assert sorted(len(ids) for ids, _ in documents(dataset)) == [2, 3, 3, 4, 4, 4]


def test_a_document_gets_one_eos(make, gpt2, t5):
    for tokenizer in (gpt2, t5):
        rows = [{"text": "one"}, {"text": "one" + tokenizer.eos_token}, {"text": " "}]
        data = make(rows, tokenizer, stage="pt")
        assert (
            data.train_dataset[0]["input_ids"]
            == [*tokenizer.encode("one", add_special_tokens=False), tokenizer.eos_token_id] * 2
        )
        assert data.report.datasets["rows"].dropped == {"empty text": 1}
