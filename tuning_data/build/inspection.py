"""What a model would learn from a recipe: sample rows, lengths, and signs of trouble."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from tuning_data.build.setup import Setup
from tuning_data.build.tokens import tokenize
from tuning_data.plan.corpus import Corpus
from tuning_data.plan.cut import cut_lengths
from tuning_data.plan.rows import Plan
from tuning_data.plan.run import plan_run
from tuning_data.report import BAD_ROW, Report
from tuning_data.store.block import EncodedShard, Trait
from tuning_data.store.ragged import sums

_MUCH_LOST = 0.1
_MESSAGES = {
    "doubled_bos": "start with BOS twice. Remove it from the text or from the template",
    "doubled_eos": "end with EOS twice. Remove it from the text",
    "untrained_end_token": "train a reply that no special token ends, so the model may not learn to stop",
    "unknown_tokens": "hold the unknown token: the tokenizer cannot spell some of their text",
    "eval_in_train": "are for evaluation, and are in the training data too",
}


@dataclass
class Run:
    text: str
    state: str  # "trained", "context" or "cut"


@dataclass
class Sample:
    dataset: str
    place: str
    side: str
    tokens: int
    trained_tokens: int
    runs: list[Run]


@dataclass
class Bin:
    shortest: int
    longest: int
    rows: int


@dataclass
class Loss:
    max_length: int
    rows_too_long: float
    trained_tokens_lost: float


@dataclass
class Finding:
    kind: str
    dataset: str
    rows: int
    message: str


@dataclass
class Inspection:
    samples: list[Sample]
    report: Report
    lengths: list[Bin]
    losses: list[Loss]
    findings: list[Finding]


def inspect_data(setup: Setup, rows: int) -> Inspection:
    tokenized = tokenize(setup, setup.training + setup.evaluation, keyed=bool(setup.evaluation))
    training, evaluation = tokenized.corpora[: len(setup.training)], tokenized.corpora[len(setup.training) :]
    plan = plan_run(setup.shaper, training, evaluation)
    reports = plan.report.datasets | plan.report.eval_datasets
    tokenized.record_bad_rows(reports)
    samples = [sample for corpus in tokenized.corpora for sample in _samples(setup, corpus, rows)]
    lengths = np.concatenate([_lengths(corpus) for corpus in training])
    limits = sorted({max(int(setup.config.max_length * factor), 2) for factor in (0.25, 0.5, 1, 2, 4)})
    findings = [finding for corpus in tokenized.corpora for finding in _findings(setup, corpus, training)]
    for corpus in tokenized.corpora:
        own, lost = reports[corpus.name], _loss([corpus], corpus.config.max_length).trained_tokens_lost
        if lost > _MUCH_LOST:
            message = f"`max_length` loses {lost:.0%} of the trained tokens. Raise it."
            findings.append(Finding("much_cut", corpus.name, own.rows_cut, message))
        if own.bad_rows:
            findings.append(
                Finding("bad_rows", corpus.name, own.dropped[BAD_ROW], f"Bad rows were skipped: {own.bad_rows[0]}")
            )
    return Inspection(samples, plan.report, _histogram(lengths), [_loss(training, limit) for limit in limits], findings)


def _all_sequences(corpus: Corpus) -> np.ndarray:
    return corpus.sequences(np.arange(len(corpus.example_rows)))


def _lengths(corpus: Corpus) -> np.ndarray:
    return corpus.store.lengths[_all_sequences(corpus)].reshape(-1, corpus.width).max(axis=1)


def _samples(setup: Setup, corpus: Corpus, count: int) -> Iterator[Sample]:
    examples = np.arange(min(count, len(corpus.example_rows)))
    sides = ("",) if corpus.width == 1 else ("source", "target") if setup.encoder_decoder else ("chosen", "rejected")
    kept = setup.shaper.kept_lengths(corpus, examples)
    for at, sequence in enumerate(corpus.sequences(examples)):
        (ids,) = corpus.store.slices(sequence[None], np.zeros(1, int), corpus.store.lengths[sequence][None])
        states = np.full(len(ids), "context")
        for start, stop in corpus.store.spans[sequence]:
            states[start:stop] = "trained"
        states[kept[at] :] = "cut"
        place = corpus.place(int(corpus.example_rows[at // corpus.width]))
        trained = int((states == "trained").sum())
        yield Sample(
            corpus.name, place, sides[at % corpus.width], len(ids), trained, _runs(setup.tokenizer, ids, states)
        )


def _runs(tokenizer: Any, ids: np.ndarray, states: np.ndarray) -> list[Run]:
    """Each run is decoded after what precedes it, or SentencePiece would drop its first space."""
    runs, stop, shown = [], 0, 0
    for state, group in groupby(states.tolist()):
        stop += len(list(group))
        text = tokenizer.decode(ids[:stop].tolist(), clean_up_tokenization_spaces=False)
        runs.append(Run(text[shown:], state))
        shown = len(text)
    return runs


def _histogram(lengths: np.ndarray) -> list[Bin]:
    powers = range(max(int(lengths.min()) - 1, 1).bit_length(), max(int(lengths.max()) - 1, 1).bit_length() + 1)
    edges = [int(lengths.min()) - 1, *(2**power for power in powers)]
    return [Bin(low + 1, high, int(((lengths > low) & (lengths <= high)).sum())) for low, high in pairwise(edges)]


def _loss(corpora: list[Corpus], limit: int) -> Loss:
    totals = Counter[str]()
    for corpus in corpora:
        sequences, spans = _all_sequences(corpus), corpus.store.spans
        lengths = corpus.store.lengths[sequences]
        is_cut = np.repeat(corpus.traits[corpus.example_rows] & Trait.DOCUMENT == 0, corpus.width) & (lengths > limit)
        kept = np.where(
            is_cut,
            0 if corpus.config.overflow == "drop" else cut_lengths(lengths, spans.take(sequences), limit),
            lengths,
        )
        before, after = (
            int(Plan.of_prefixes(sequences, stops).trained_lengths(spans).sum()) for stops in (lengths, kept)
        )
        too_long = int(is_cut.reshape(-1, corpus.width).any(axis=1).sum())
        totals.update(rows=len(corpus.example_rows), too_long=too_long, trained=before, lost=before - after)
    return Loss(limit, totals["too_long"] / max(totals["rows"], 1), totals["lost"] / max(totals["trained"], 1))


def _findings(setup: Setup, corpus: Corpus, training: list[Corpus]) -> Iterator[Finding]:
    signs: dict[str, list[np.ndarray]] = {}
    for shard in corpus.shards:
        for kind, marks in _signs(setup, corpus.store.shard(shard)).items():
            signs.setdefault(kind, []).append(marks)
    sequences = _all_sequences(corpus)
    rows = {
        kind: np.unique(corpus.rows_of(sequences[np.concatenate(marks)[: len(sequences)]]))
        for kind, marks in signs.items()
    }
    if corpus not in training:
        trained_keys = np.concatenate([other.keys[other.example_rows] for other in training])
        rows["eval_in_train"] = np.unique(corpus.example_rows[np.isin(corpus.keys[corpus.example_rows], trained_keys)])
    for kind, own in rows.items():
        if len(own):
            message = f"{len(own):,} rows {_MESSAGES[kind]}. The first is {corpus.place(int(own[0]))}."
            yield Finding(kind, corpus.name, len(own), message)


def _signs(setup: Setup, shard: EncodedShard) -> dict[str, np.ndarray]:
    """For each kind of finding, the sequences that show it."""
    tokenizer, ids, spans = setup.tokenizer, shard.tokens.ids, shard.tokens.spans
    values = np.append(ids.values, [0, 0])  # so that a look past an empty last sequence is harmless
    firsts, lasts, is_long = ids.offsets[:-1], ids.offsets[1:] - 1, ids.lengths > 2
    signs = {
        "doubled_bos": is_long & ids.starts_with(tokenizer.bos_token_id) & (values[firsts + 1] == values[firsts]),
        "doubled_eos": is_long & ids.ends_with(tokenizer.eos_token_id) & (values[lasts - 1] == values[lasts]),
    }
    if "unk" in str(tokenizer.unk_token).lower():  # byte-level tokenizers name EOS as their unknown token
        signs["unknown_tokens"] = sums(ids.values == tokenizer.unk_token_id, ids.offsets) > 0
    if setup.config.stage == "sft":
        special = [index for token, index in setup.texts.reference.added_tokens.items() if token.strip()]
        ends = firsts[spans.owners] + spans.values[:, 1] - 1
        # With `train_on: all`, white space after the last end token is a span too.
        is_open = ~np.isin(values[ends], special) & ~np.isin(values[ends - 1], special)
        signs["untrained_end_token"] = sums(is_open, spans.offsets) > 0
    return signs
