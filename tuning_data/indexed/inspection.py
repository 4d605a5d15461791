"""What a model would learn from a recipe: sample rows, lengths, and signs of trouble."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from tuning_data.indexed.prepare import plan_tokenized
from tuning_data.indexed.tokenize import tokenize
from tuning_data.media.references import name_of
from tuning_data.pipeline import Pipeline
from tuning_data.plan.cut import cut_lengths
from tuning_data.plan.ledger import RowLedger
from tuning_data.plan.pieces import Plan
from tuning_data.plan.seeds import generator
from tuning_data.report import BAD_ROW, CONTAMINATED, Report
from tuning_data.store.block import IGNORE, EncodedShard, RowFlag
from tuning_data.store.ragged import sums
from tuning_data.store.rows import Rows, as_dicts

# By name, the datasets that are splits of a `tokenized_path`.
SavedSplits = Mapping[str, Rows]
# A task's collator, which gives tensors.
Collator = Callable[[list[dict[str, Any]]], Mapping[str, Any]]

_MUCH_LOST = 0.1
_MESSAGES = {
    "doubled_bos": "start with BOS twice. Remove it from the text or from the template",
    "doubled_eos": "end with EOS twice. Remove it from the text",
    "untrained_end_token": (
        "train a reply that no special token ends, so the model may not learn to stop. Check that the chat template or "
        "your formatted text ends each reply with one"
    ),
    "unknown_tokens": (
        "hold the unknown token: the vocabulary lacks some of their characters. Clean the text, or list those under "
        "`tokenizer.add_tokens`"
    ),
    "eval_in_train": (
        "are for evaluation, and are in the training data too, which flatters the metrics. Remove them from one side"
    ),
}


@dataclass
class Segment:
    text: str
    state: str  # "trained", "context" or "cut"


@dataclass
class MediaFile:
    kind: str
    name: str
    reference: str  # it may be a whole file, so the JSON leaves it out


@dataclass
class Sample:
    dataset: str
    place: str
    side: str
    tokens: int
    trained_tokens: int
    runs: list[Segment]
    media: list[MediaFile] = field(default_factory=list)


@dataclass
class Bin:
    shortest: int
    longest: int
    rows: int


@dataclass
class LossAtLength:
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
    """All that `inspect` shows. Its fields are the keys of the JSON that it prints."""

    samples: list[Sample]
    report: Report
    lengths: list[Bin]
    losses: list[LossAtLength]
    findings: list[Finding]


def inspect_data(pipeline: Pipeline, rows: int, saved: SavedSplits, add_noise: Collator | None) -> Inspection:
    """`add_noise` is for a task whose rows are not yet what the model sees."""
    tokenized = tokenize(pipeline, pipeline.training + pipeline.evaluation, needs_keys=bool(pipeline.evaluation))
    training = tokenized.ledgers[: len(pipeline.training)]
    plan = plan_tokenized(pipeline, tokenized, len(training))
    reports = plan.report.datasets | plan.report.eval_datasets
    plan.report.train_rows = plan.report.train_rows or 0
    samples_of = partial(_noisy_samples, add_noise) if add_noise else _samples
    samples = [sample for ledger in tokenized.ledgers for sample in samples_of(pipeline, ledger, rows, saved)]
    measured = training or tokenized.ledgers
    lengths = np.concatenate([_lengths(ledger) for ledger in measured])
    limits = sorted({max(int(pipeline.config.max_length * factor), 2) for factor in (0.25, 0.5, 1, 2, 4)})
    findings = [finding for ledger in tokenized.ledgers for finding in _findings(pipeline, ledger, training, saved)]
    for ledger in tokenized.ledgers:
        own, lost = reports[ledger.name], _loss([ledger], ledger.config.max_length).trained_tokens_lost
        if lost > _MUCH_LOST:
            message = f"`max_length` loses {lost:.0%} of the trained tokens. Raise it."
            findings.append(Finding("much_cut", ledger.name, own.rows_cut, message))
        if own.bad_rows:
            findings.append(
                Finding("bad_rows", ledger.name, own.dropped[BAD_ROW], f"Bad rows were skipped: {own.bad_rows[0]}")
            )
    return Inspection(samples, plan.report, _histogram(lengths), [_loss(measured, limit) for limit in limits], findings)


def _place(ledger: RowLedger, example: int, saved: SavedSplits) -> str:
    """For a row of a `tokenized_path`, this is where it was first read from, if the folder says so."""
    row = ledger.example_rows[example]
    if ledger.name in saved and (own := saved[ledger.name].origins(np.array([row]))):
        first, stop = np.searchsorted(ledger.example_rows, [row, row + 1])
        places = own.places(0)
        # The documents of a pack are examples again, unless they were joined.
        return places[example - first] if len(places) == stop - first else ", ".join(places)
    return ledger.place(example)


def _all_sequences(ledger: RowLedger) -> np.ndarray:
    return ledger.sequences(np.arange(len(ledger.example_rows)))


def _uncontaminated(ledger: RowLedger) -> np.ndarray:
    return np.flatnonzero(~ledger.dropped_as(CONTAMINATED)[ledger.example_rows])


def _lengths(ledger: RowLedger) -> np.ndarray:
    return ledger.store.lengths[_all_sequences(ledger)].reshape(-1, ledger.sequences_per_example).max(axis=1)


def _samples(pipeline: Pipeline, ledger: RowLedger, count: int, saved: SavedSplits) -> Iterator[Sample]:
    examples = _uncontaminated(ledger)[:count]
    sides = pipeline.task.sides
    kept = pipeline.task.planner.kept_lengths(ledger, examples)
    for at, sequence in enumerate(ledger.sequences(examples)):
        (ids,) = ledger.store.slices(sequence[None], np.zeros(1, int), ledger.store.lengths[sequence][None])
        states = np.full(len(ids), "context")
        for start, stop in ledger.store.spans[sequence]:
            states[start:stop] = "trained"
        states[kept[at] :] = "cut"
        place = _place(ledger, int(examples[at // len(sides)]), saved)
        trained = int((states == "trained").sum())
        (extras,) = ledger.store.extras(sequence[None] // len(sides))
        media = [
            MediaFile(medium.kind, name_of(reference), reference)
            for medium in pipeline.task.taken_media
            for reference in extras.get(medium.column, ())
        ]
        runs = _runs(pipeline.tokenizer, ids, states)
        yield Sample(ledger.name, place, sides[at % len(sides)], len(ids), trained, runs, media)


def _noisy_samples(
    add_noise: Collator, pipeline: Pipeline, ledger: RowLedger, count: int, saved: SavedSplits
) -> Iterator[Sample]:
    """The input and the target of a dataset's first rows, under one draw of the noise."""
    examples, rng = _uncontaminated(ledger), generator(pipeline.config.seed, "rows", ledger.name)
    rows = saved.get(ledger.name) or pipeline.task.rows(ledger.store, pipeline.task.planner.rows(ledger, examples, rng))
    first = np.arange(min(count, len(rows.lengths)))
    origins = rows.origins(first) if len(first) else None
    for number, row in enumerate(as_dicts(rows, first, rows.schema.names, arrays=True) if len(first) else ()):
        batch = add_noise([row | {"noise_key": number}])
        source, labels = (np.asarray(batch[name][0]) for name in ("input_ids", "labels"))
        if not pipeline.task.support.encoder_decoder:
            source, labels = source[labels == IGNORE], labels[labels != IGNORE]
        place, *more = origins.places(number) if origins else [ledger.place(number)]
        place += f" (joined with {len(more):,} more)" if more else ""
        for side, ids, state in (("input", source, "context"), ("target", labels, "trained")):
            runs = _runs(pipeline.tokenizer, ids, np.full(len(ids), state))
            yield Sample(ledger.name, place, side, len(ids), len(ids) * (state == "trained"), runs)


def _runs(tokenizer: Any, ids: np.ndarray, states: np.ndarray) -> list[Segment]:
    return segments_of(partial(tokenizer.decode, clean_up_tokenization_spaces=False), ids, states)


def segments_of(decode: Callable[[list[int]], str], ids: np.ndarray, states: np.ndarray) -> list[Segment]:
    """Each segment is decoded after what precedes it, or SentencePiece would drop its first space."""
    runs, stop, shown = [], 0, 0
    for state, group in groupby(states.tolist()):
        stop += len(list(group))
        text = decode(ids[:stop].tolist())
        runs.append(Segment(text[shown:], state))
        shown = len(text)
    return runs


def _histogram(lengths: np.ndarray) -> list[Bin]:
    powers = range(max(int(lengths.min()) - 1, 1).bit_length(), max(int(lengths.max()) - 1, 1).bit_length() + 1)
    edges = [int(lengths.min()) - 1, *(2**power for power in powers)]
    return [Bin(low + 1, high, int(((lengths > low) & (lengths <= high)).sum())) for low, high in pairwise(edges)]


def _loss(ledgers: list[RowLedger], limit: int) -> LossAtLength:
    totals = Counter[str]()
    for ledger in ledgers:
        sequences, spans = _all_sequences(ledger), ledger.store.spans
        lengths = ledger.store.lengths[sequences]
        is_cut = np.repeat(ledger.flags[ledger.example_rows] & RowFlag.DOCUMENT == 0, ledger.sequences_per_example) & (
            lengths > limit
        )
        kept = np.where(
            is_cut,
            0 if ledger.config.overflow in ("drop", "split") else cut_lengths(lengths, spans.take(sequences), limit),
            lengths,
        )
        before, after = (
            int(Plan.of_prefixes(sequences, stops).trained_lengths(spans).sum()) for stops in (lengths, kept)
        )
        too_long = int(is_cut.reshape(-1, ledger.sequences_per_example).any(axis=1).sum())
        totals.update(rows=len(ledger.example_rows), too_long=too_long, trained=before, lost=before - after)
    return LossAtLength(limit, totals["too_long"] / max(totals["rows"], 1), totals["lost"] / max(totals["trained"], 1))


def _findings(
    pipeline: Pipeline, ledger: RowLedger, training: list[RowLedger], saved: SavedSplits
) -> Iterator[Finding]:
    signs: dict[str, list[np.ndarray]] = {}
    for shard in ledger.shards:
        for kind, found in _signs(pipeline, ledger.store.shard(shard)).items():
            signs.setdefault(kind, []).append(found)
    sequences = _all_sequences(ledger)
    rows = {
        kind: np.unique(ledger.rows_of(sequences[np.concatenate(found)[: len(sequences)]]))
        for kind, found in signs.items()
    }
    if training and ledger not in training:
        trained_keys = np.concatenate([other.keys[other.example_rows] for other in training])
        rows["eval_in_train"] = np.unique(ledger.example_rows[np.isin(ledger.keys[ledger.example_rows], trained_keys)])
    for kind, own in rows.items():
        if len(own):
            first = _place(ledger, int(np.searchsorted(ledger.example_rows, own[0])), saved)
            message = f"{len(own):,} rows {_MESSAGES[kind]}. The first is {first}."
            yield Finding(kind, ledger.name, len(own), message)


def _signs(pipeline: Pipeline, shard: EncodedShard) -> dict[str, np.ndarray]:
    """For each kind of finding, the sequences that show it."""
    tokenizer, ids, spans = pipeline.tokenizer, shard.tokens.ids, shard.tokens.spans
    values = np.append(ids.values, [0, 0])  # so that a look past an empty last sequence is harmless
    firsts, lasts, is_long = ids.offsets[:-1], ids.offsets[1:] - 1, ids.lengths > 2
    signs = {
        "doubled_bos": is_long & ids.starts_with(tokenizer.bos_token_id) & (values[firsts + 1] == values[firsts]),
        "doubled_eos": is_long & ids.ends_with(tokenizer.eos_token_id) & (values[lasts - 1] == values[lasts]),
    }
    if (unknown := pipeline.texts.reference.unknown_id) is not None:
        signs["unknown_tokens"] = sums(ids.values == unknown, ids.offsets) > 0
    if pipeline.task.teaches_replies and not pipeline.task.serves_text:
        special = [index for token, index in pipeline.texts.reference.added_tokens.items() if token.strip()]
        ends = firsts[spans.owners] + spans.values[:, 1] - 1
        # With `train_on: all`, white space after the last end token is a span too.
        is_open = ~np.isin(values[ends], special) & ~np.isin(values[ends - 1], special)
        signs["untrained_end_token"] = sums(is_open, spans.offsets) > 0
    return signs
