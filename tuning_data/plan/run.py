"""The plan of a whole indexed run: choose and split each dataset's rows, then mix and pack them."""

from dataclasses import dataclass

import numpy as np

from tuning_data.errors import DataError
from tuning_data.plan.corpus import Corpus
from tuning_data.plan.mix import interleave
from tuning_data.plan.rows import Plan
from tuning_data.plan.sample import Lottery, draw, generator, held_out, repeated
from tuning_data.plan.shape import Shaper
from tuning_data.report import DatasetReport, Report
from tuning_data.store.ragged import Ragged, offsets_of

MERGED_EVAL = "all"


@dataclass
class RunPlan:
    train: Plan | None
    evaluation: dict[str, Plan]
    report: Report


def plan_run(shaper: Shaper, training: list[Corpus], evaluation: list[Corpus]) -> RunPlan:
    config = shaper.config
    examples = {corpus: _chosen(shaper, corpus) for corpus in (*training, *evaluation)}
    held = {corpus: _hold_out(corpus, examples, config.seed) for corpus in training if corpus.config.eval_size}
    if held:
        held_keys = np.concatenate([corpus.keys[corpus.example_rows[part]] for corpus, part in held.items()])
        for corpus in training:  # a copy in another dataset would leak just as well
            leaks = np.isin(corpus.keys[corpus.example_rows[examples[corpus]]], held_keys)
            examples[corpus] = corpus.drop(examples[corpus], leaks, "copy of a held-out row")
    plans = {corpus: _rows(shaper, corpus, examples.pop(corpus)) for corpus in (*training, *evaluation)}

    eval_plans = {
        corpus: shaper.rows(corpus, part, generator(config.seed, "eval", corpus.name)) for corpus, part in held.items()
    }
    eval_plans |= {corpus: plans.pop(corpus) for corpus in evaluation}
    for corpus, plan in eval_plans.items():
        corpus.note_served(plan.sequences, for_evaluation=True)
    report = Report(eval_datasets={corpus.name: _report(corpus, eval_plans[corpus]) for corpus in evaluation})
    evaluation_sets = _evaluation_sets(shaper, eval_plans)
    report.eval_rows = {name: len(plan) for name, plan in evaluation_sets.items()}
    if not training:
        return RunPlan(None, evaluation_sets, report)

    capacity = max(corpus.config.max_length for corpus in training)
    train = shaper.packed(_mixed(shaper, plans, report), capacity)
    report.train_rows = len(train)
    if config.packs and not (shaper.encoder_decoder or shaper.mixture):
        report.pack_fill = int(train.piece_lengths.sum()) / (len(train) * capacity)
    return RunPlan(train, evaluation_sets, report)


def _chosen(shaper: Shaper, corpus: Corpus) -> np.ndarray:
    examples = shaper.usable(corpus)
    if corpus.config.deduplicate:
        rows = np.unique(corpus.example_rows[examples])
        copies = rows[repeated(corpus.keys[rows])]
        examples = corpus.drop(examples, np.isin(corpus.example_rows[examples], copies), "duplicate")
    if corpus.config.subsample and corpus.config.subsample_by == "documents" and len(examples):
        rng = generator(shaper.config.seed, "subsample", corpus.name)
        examples = _draw_rows(corpus, examples, rng, "subsample", times=corpus.config.subsample)
    return examples


def _hold_out(corpus: Corpus, examples: dict[Corpus, np.ndarray], seed: int) -> np.ndarray:
    """Move a dataset's evaluation examples out of `examples`."""
    own, size = _some(corpus, examples[corpus]), corpus.config.eval_size or 0
    rows = np.unique(corpus.example_rows[own])
    is_held = np.isin(corpus.example_rows[own], rows[held_out(corpus.keys[rows], size, Lottery.of(seed, "eval"))])
    if is_held.all():
        raise DataError(
            f"Dataset {corpus.name!r} has {len(rows)} usable rows, and `eval_size: {size:g}` leaves none to train on. "
            "Lower it."
        )
    examples[corpus] = own[~is_held]
    return own[is_held]


def _rows(shaper: Shaper, corpus: Corpus, examples: np.ndarray) -> Plan:
    options, rng = corpus.config, generator(shaper.config.seed, "rows", corpus.name)
    examples = _some(corpus, examples)
    if options.num_samples or options.repeats:
        examples = _draw_rows(corpus, examples, rng, "not drawn", times=options.repeats or 1, count=options.num_samples)
    plan = shaper.rows(corpus, examples, rng)
    if options.subsample and options.subsample_by == "rows":
        corpus.note_loss(corpus.rows_of(plan.sequences), "subsample")
        plan = plan.take(draw(len(plan), max(int(len(plan) * options.subsample), 1), rng))
    return plan


def _draw_rows(
    corpus: Corpus,
    examples: np.ndarray,
    rng: np.random.Generator,
    reason: str,
    *,
    times: float,
    count: int | None = None,
) -> np.ndarray:
    """The examples of `count` rows, or else of `times` as many as there are."""
    rows, counts = np.unique(corpus.example_rows[examples], return_counts=True)
    drawn = draw(len(rows), count or max(int(len(rows) * times + 1e-9), 1), rng)
    corpus.note_loss(np.delete(rows, drawn), reason)
    return Ragged(examples, offsets_of(counts)).take(drawn).values


def _some(corpus: Corpus, examples: np.ndarray) -> np.ndarray:
    if not len(examples):
        raise nothing_left(corpus.name, corpus.report())
    return examples


def nothing_left(name: str, report: DatasetReport) -> DataError:
    reasons = ", ".join(f"{count:,} as {reason!r}" for reason, count in report.dropped.items())
    if report.rows_held_out:
        return DataError(f"Dataset {name!r} has no row to train on but those held out. Lower `eval_size`.")
    if not reasons:
        return DataError(f"Dataset {name!r} is empty: it has no rows. Check its `path`.")
    remedy = "Raise `max_length`" if "max_length" in reasons else "Check its rows, handlers and `train_on`"
    return DataError(f"Dataset {name!r} is left empty: all rows were dropped ({reasons}). {remedy}.")


def _mixed(shaper: Shaper, plans: dict[Corpus, Plan], report: Report) -> Plan:
    """Empties `plans`, so that their memory is free while the mix is packed."""
    config, corpora = shaper.config, list(plans)
    edges = offsets_of([len(plan) for plan in plans.values()])
    order = None
    if config.interleaves and len(corpora) > 1:
        costs = [shaper.costs(plan, corpus.store.spans) for corpus, plan in plans.items()]
        weights = [corpus.config.weight or 1.0 for corpus in corpora]
        order = interleave(
            costs, weights, config.stop, [generator(config.seed, "mix", corpus.name) for corpus in corpora]
        )
        del costs
    spent = {}
    for corpus, first, stop in zip(corpora, edges, edges[1:]):
        plan = plans[corpus]
        if order is not None:
            corpus.note_loss(corpus.rows_of(plan.sequences), "not reached before the mix stopped")
            plan = plan.take(order[(order >= first) & (order < stop)] - first)
            if not len(plan):
                raise DataError(
                    f"Dataset {corpus.name!r} gives no row before the mix stops. Raise its `weight`, or change `stop`."
                )
        corpus.note_served(plan.sequences)
        own = report.datasets[corpus.name] = _report(corpus, plan)
        own.repeats = _repeats(corpus, plan)
        spent[corpus.name] = len(plan) if config.mix_by == "rows" else getattr(own, config.mix_by)
    for name, own in report.datasets.items():
        own.share = spent[name] / sum(spent.values())
    del plan
    whole = Plan.concatenate([plans.pop(corpus) for corpus in corpora])
    return whole if order is None else whole.take(order)


def _report(corpus: Corpus, plan: Plan) -> DatasetReport:
    report = corpus.report()
    report.tokens = int(plan.piece_lengths.sum())
    report.trained_tokens = int(plan.trained_lengths(corpus.store.spans).sum())
    return report


def _repeats(corpus: Corpus, plan: Plan) -> float:
    """How often the examples that are served at all are served, on average."""
    openings = plan.sequences[(plan.train_from == 0) & (plan.starts == 0)] - corpus.first_sequence
    return len(openings) / int(np.count_nonzero(np.bincount(openings))) if len(openings) else 1.0


def _evaluation_sets(shaper: Shaper, plans: dict[Corpus, Plan]) -> dict[str, Plan]:
    if shaper.config.merge_eval and plans:
        capacity = max(corpus.config.max_length for corpus in plans)
        return {MERGED_EVAL: shaper.packed(Plan.concatenate(list(plans.values())), capacity)}
    return {corpus.name: shaper.packed(plan, corpus.config.max_length) for corpus, plan in plans.items()}
