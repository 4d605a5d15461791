"""An encoder-decoder model's ids are those of `tokenizer(source, text_target=target)`."""

import copy
import json
from pathlib import Path

import pytest
import sentencepiece
import transformers
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, MBartConfig

from tests.processes import command, train
from tests.samples import saved, sentences, write_jsonl
from tuning_data import ConfigError, DataError, DataModule, apply_tokenizer
from tuning_data.tasks.seq2seq import SequenceToSequence

PAIRS = [("the river", "der Fluss"), ("a stone", "ein Stein"), ("seven blue lamps", "sieben blaue Lampen")]
ROWS = [{"prompt": source, "completion": target} for source, target in PAIRS]
WORDS = sorted({f"▁{word}" for pair in PAIRS for text in pair for word in text.split()})
PIECES = [(piece, -1.0) for piece in ("<unk>", "<s>", "</s>", "▁", *WORDS)]


def mbart50(**languages):
    return transformers.MBart50Tokenizer(vocab=PIECES, **languages)


def marian():
    """Each side is split into pieces in its own way."""
    vocabulary = {"</s>", "<unk>", "<pad>"}
    for side, kind in (("source", "word"), ("target", "char")):
        texts = iter([*sentences(20), *(text for pair in PAIRS for text in pair)])
        options = {"model_type": kind, "vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=texts, model_prefix=side, **options)
        vocabulary |= {line.split("\t")[0] for line in Path(f"{side}.vocab").read_text().splitlines()}
    Path("vocab.json").write_text(json.dumps({piece: index for index, piece in enumerate(sorted(vocabulary))}))
    return transformers.MarianTokenizer("source.model", "target.model", "vocab.json")


def m2m100(**languages):
    marian()
    return transformers.M2M100Tokenizer("vocab.json", "target.model", bos_token="</s>", **languages)


def nllb():
    letters = ["<s>", "<pad>", "</s>", "<unk>", *sorted(set("".join(WORDS)))]
    vocabulary = {letter: index for index, letter in enumerate(letters)}
    return transformers.NllbTokenizer(vocabulary, [], src_lang="eng_Latn", tgt_lang="deu_Latn")


TOKENIZERS = {
    "mBART-50": lambda: mbart50(src_lang="en_XX", tgt_lang="de_DE"),
    "mBART": lambda: transformers.MBartTokenizer(vocab=mbart50()._vocab_scores, src_lang="en_XX", tgt_lang="de_DE"),
    "NLLB": nllb,
    "Marian": marian,
    "M2M100": lambda: m2m100(src_lang="en", tgt_lang="de"),
    "ByT5": transformers.ByT5Tokenizer,
    "T5": lambda: AutoTokenizer.from_pretrained("google-t5/t5-small"),
    "BART": lambda: AutoTokenizer.from_pretrained("facebook/bart-large-cnn"),
    "BERT": lambda: AutoTokenizer.from_pretrained("google-bert/bert-base-uncased"),
}


def wanted(tokenizer, **options):
    rows = (tokenizer(source, text_target=target, **options) for source, target in PAIRS)
    return [{name: row[name] for name in ("input_ids", "labels")} for row in rows]


@pytest.mark.parametrize("name", TOKENIZERS)
def test_ids_are_the_tokenizers_own(make, fast_encoders, name):
    tokenizer, given = TOKENIZERS[name](), {"input_ids": [15, 16], "labels": [17]}
    data = make([*ROWS[:2], given, ROWS[2]], tokenizer, encoder_decoder=True)
    *first, last = wanted(tokenizer)
    assert data.train_dataset.to_list() == [*first, given, last]
    assert not data.report.datasets["rows"].notes
    assert data.report.datasets["rows"].trained_tokens == sum(len(row["labels"]) for row in data.train_dataset)


@pytest.mark.parametrize("name", ["mBART-50", "mBART", "NLLB"])
def test_a_side_that_is_cut_keeps_its_language_and_end(make, name):
    tokenizer = TOKENIZERS[name]()
    assert make(ROWS, tokenizer, max_length=4).train_dataset.to_list() == wanted(
        tokenizer, max_length=4, truncation=True
    )


def test_a_target_gets_an_eos_where_the_tokenizer_adds_none(make, llama2):
    rows = [row | {"labels": [*row["labels"], llama2.eos_token_id]} for row in wanted(llama2)]
    assert make(ROWS, llama2, encoder_decoder=True).train_dataset.to_list() == rows


def test_another_target_language_is_another_result(make):
    german, french = (mbart50(src_lang="en_XX", tgt_lang=code) for code in ("de_DE", "fr_XX"))
    make(ROWS, german, tokenized_path="saved").prepare()
    assert make(ROWS, french).train_dataset.to_list() == wanted(french) != wanted(german)
    assert make(None, german, tokenized_path="saved").train_dataset.to_list() == wanted(german)
    with pytest.raises(DataError, match="tokenizer or processor has changed"):
        make(ROWS, french, tokenized_path="saved").prepare()


def test_a_folder_that_did_not_record_the_target_language_opens_with_a_warning(make, monkeypatch, caplog):
    tokenizer = mbart50(src_lang="en_XX", tgt_lang="de_DE")
    with monkeypatch.context() as patch:
        patch.setattr(SequenceToSequence, "target_sample", [])
        make(ROWS, tokenizer, tokenized_path="saved").prepare()
    assert len(make(ROWS, tokenizer, tokenized_path="saved").train_dataset) == 3 and "rebuild: true" in caplog.text
    make(ROWS, tokenizer, tokenized_path="saved", rebuild=True).prepare()
    caplog.clear()
    make(ROWS, tokenizer, tokenized_path="saved").prepare()
    assert "rebuild" not in caplog.text


def test_a_language_that_is_missing_or_unknown(make, t5, caplog):
    tokenizer = mbart50()
    make(ROWS, tokenizer).prepare()
    assert "Set `tokenizer.tgt_lang`" in caplog.text and tokenizer.tgt_lang is None
    with pytest.raises(ConfigError, match="unknown token around each text"):
        make(ROWS, mbart50(tgt_lang="de")).prepare()
    with pytest.raises(ConfigError, match="cannot encode a target"):
        make(ROWS, m2m100()).prepare()
    recipe = {"tokenizer": {"tgt_lang": "de_de"}, "data": {"datasets": [ROWS]}}
    with pytest.raises(ConfigError, match="its tgt_lang is None"):
        DataModule(recipe, tokenizer)
    with pytest.raises(ConfigError, match="no language 'de_de'. Did you mean 'de_DE'"):
        apply_tokenizer(recipe, tokenizer)
    with pytest.raises(ConfigError, match="no language codes"):
        apply_tokenizer(recipe, copy.deepcopy(t5))


def test_the_trained_model_translates_into_the_recipes_language():
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = MBartConfig(vocab_size=len(tokenizer := mbart50()), dropout=0.0, decoder_start_token_id=2, **sizes)
    transformers.set_seed(0)
    folder = saved("mbart", AutoModelForSeq2SeqLM.from_config(config), tokenizer)
    write_jsonl("a.jsonl", [{"translation": {"de": target, "en": source}} for source, target in PAIRS])
    data = {"datasets": [{"path": "a.jsonl", "columns": {"prompt": "translation.de", "completion": "translation.en"}}]}
    languages = {"src_lang": "de_DE", "tgt_lang": "en_XX"}
    assert train(folder, [], data=data, tokenizer=languages, training={"max_steps": 150, "learning_rate": 5e-3}) == 0
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained("out"), AutoTokenizer.from_pretrained("out")
    assert (tokenizer.src_lang, tokenizer.tgt_lang) == ("de_DE", "en_XX")
    for english, german in PAIRS:
        written = model.generate(**tokenizer(german, return_tensors="pt"), max_new_tokens=9)[0, 1:]
        assert written.tolist() == tokenizer(text_target=english)["input_ids"]
    assert command("inspect", "recipe.json", "--strict") == 0


@pytest.mark.parametrize("side", ["src_lang", "tgt_lang"])
def test_a_stream_does_not_resume_in_another_language(make, side):
    def loader(**changes):
        tokenizer = mbart50(**{"src_lang": "en_XX", "tgt_lang": "de_DE"} | changes)
        return make(ROWS, tokenizer, encoder_decoder=True, streaming=True).train_dataloader(1)

    with pytest.raises(ConfigError, match="the tokenizer has changed"):
        loader(**{side: "fr_XX"}).load_state_dict(loader().state_dict())


@pytest.mark.parametrize("keys", [{}, {"streaming": True}], ids=str)
def test_text_that_the_tokenizer_cannot_spell_is_noted(make, t5, keys):
    data = make([*ROWS, {"prompt": "river", "completion": "河"}, {"prompt": "{ }", "completion": "{}"}], t5, **keys)
    assert len(list(data.train_dataset)) == 5
    assert [("cannot spell" in note, rows) for note, rows in data.report.datasets["rows"].notes.items()] == [(True, 2)]
