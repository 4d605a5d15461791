"""The steps of planning in their order: over whole datasets, and over one buffer of a stream."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tuning_data.config.dataset import BY_ROW
from tuning_data.errors import DataError
from tuning_data.plan.ledger import RowLedger, not_empty
from tuning_data.plan.mix import Mix, set_shares
from tuning_data.plan.phases import order_of_phases, phases_of, shuffled_within
from tuning_data.plan.pieces import Plan
from tuning_data.plan.planner import RowPlanner
from tuning_data.plan.seeds import generator
from tuning_data.plan.select import SUBSAMPLE, Selector, hold_out_all
from tuning_data.report import IN_NO_PHASE, DatasetReport, Report
from tuning_data.store.ragged import offsets_of

MERGED_EVAL = "all"
_NOT_REACHED = "not reached before the mix stopped"


@dataclass
class RunPlan:
    train: Plan | None
    evaluation: dict[str, Plan]
    report: Report
    unjoined: dict[str, Plan]  # the evaluation sets as they are without packing, where packing joins documents


def plan_run(
    planner: RowPlanner, training: list[RowLedger], evaluation: list[RowLedger], *, joins_documents: bool = False
) -> RunPlan:
    """Select and split each dataset's rows, and then mix and pack them."""
    seed = planner.config.seed
    examples = {ledger: _selected(planner, ledger) for ledger in (*training, *evaluation)}
    held_out = hold_out_all(training, examples, seed)
    for ledger in filter(_splits_by_group, training):
        examples[ledger] = Selector(ledger.config, seed).subsample_documents(ledger, examples[ledger])
    given = {ledger: examples[ledger] for ledger in evaluation}
    plans = {ledger: _rows(planner, ledger, examples.pop(ledger)) for ledger in (*training, *evaluation)}

    eval_plans = _held_out_rows(planner, held_out) | {ledger: plans.pop(ledger) for ledger in evaluation}
    for ledger, plan in eval_plans.items():
        ledger.note_served(plan.sequences, for_evaluation=True)
    report = Report(eval_datasets={ledger.name: _report(ledger, eval_plans[ledger]) for ledger in evaluation})
    evaluation_sets = _evaluation_sets(planner, eval_plans)
    report.eval_rows = {name: len(plan) for name, plan in evaluation_sets.items()}
    unjoined = {}
    if joins_documents:
        plain = replace(planner, packing=None)
        own = _held_out_rows(plain, held_out) | {ledger: _rows(plain, ledger, given[ledger]) for ledger in evaluation}
        unjoined = _evaluation_sets(plain, own)
    if not training:
        return RunPlan(None, evaluation_sets, report, unjoined)

    capacity, store = max(ledger.config.max_length for ledger in training), training[0].store
    mixed = _mixed(planner, plans, report)
    packed = [planner.packed(phase, store, capacity) for phase in mixed.by_phase()]
    computed = sum(int(phase.computed_lengths.sum()) for phase in packed)
    train = _one_after_another(planner, packed, report) if mixed.phase_sizes else packed[0]
    if planner.groups_by_prefix:
        report.shared_tokens = int(train.piece_lengths.sum()) - computed
    else:
        report.shared_tokens = planner.shared_tokens(mixed, store, capacity)
    report.train_rows, report.sharing_needs = len(train), planner.sharing_needs
    if planner.packing and not planner.denoisers:
        report.pack_fill = computed / (len(train) * capacity)
    return RunPlan(train, evaluation_sets, report, unjoined)


def plan_buffer(
    planner: RowPlanner,
    taken: Sequence[tuple[RowLedger, np.ndarray, DatasetReport]],
    capacity: int,
    rng: np.random.Generator,
) -> tuple[Plan, list[int]]:
    """Shuffle and pack the examples that a stream has selected and mixed, and count them in their datasets' reports.

    Also gives how many rows each dataset has in the plan before packing.
    """
    plans = []
    for ledger, examples, report in taken:
        plan = planner.rows(ledger, rng.permutation(examples), rng)
        selector = Selector(ledger.config, planner.config.seed, sees_all_rows=False)
        if selector.share_of_rows < 1:
            plan = selector.subsample_rows(ledger, plan, rng)
            if (ledger.config.repeats or 1) <= 1:  # or else another cycle may serve the row
                report.drop(_unserved(planner, ledger, examples, plan), SUBSAMPLE)
        _count_tokens(report, ledger, plan)
        plans.append(plan)
    plan = Plan.concatenate(plans)
    return planner.packed(plan.take(rng.permutation(len(plan))), taken[0][0].store, capacity), list(map(len, plans))


def _unserved(planner: RowPlanner, ledger: RowLedger, examples: np.ndarray, plan: Plan) -> DatasetReport:
    """How the rows were counted of which the plan has nothing. A row that goes on in another buffer stays as kept."""
    elsewhere = ledger.example_rows[np.setdiff1d(planner.usable(ledger), examples)]
    is_lost = ~np.isin(ledger.example_rows[examples], np.union1d(elsewhere, ledger.rows_of(plan.sequences)))
    ledger.note_served(ledger.sequences(examples[is_lost]))
    return ledger.report()


def _selected(planner: RowPlanner, ledger: RowLedger) -> np.ndarray:
    selector = Selector(ledger.config, planner.config.seed)
    examples = selector.without_duplicates(ledger, planner.usable(ledger))
    return examples if _splits_by_group(ledger) else selector.subsample_documents(ledger, examples)


def _splits_by_group(ledger: RowLedger) -> bool:
    """Then `subsample` comes after the split, so that the groups are the same as in other stages and in streams."""
    return bool(ledger.config.eval_size) and ledger.config.split_by != BY_ROW


def _rows(planner: RowPlanner, ledger: RowLedger, examples: np.ndarray) -> Plan:
    selector, rng = Selector(ledger.config, planner.config.seed), generator(planner.config.seed, "rows", ledger.name)
    drawn = selector.resize(ledger, not_empty(ledger, examples), rng)
    ledger.times_drawn = len(drawn) / len(examples)
    return selector.subsample_rows(ledger, planner.rows(ledger, drawn, rng), rng)


def _held_out_rows(planner: RowPlanner, held_out: dict[RowLedger, np.ndarray]) -> dict[RowLedger, Plan]:
    seed = planner.config.seed
    return {ledger: planner.rows(ledger, own, generator(seed, "eval", ledger.name)) for ledger, own in held_out.items()}


def _mixed(planner: RowPlanner, plans: dict[RowLedger, Plan], report: Report) -> Plan:
    """Empties `plans`, so that their memory is free while the mix is packed."""
    config, ledgers = planner.config, list(plans)
    edges = offsets_of([len(plan) for plan in plans.values()])
    order, phase_sizes = None, list[int]()
    if config.phases or (config.interleaves and len(ledgers) > 1):
        mix = Mix([ledger.config.weight or 1.0 for ledger in ledgers], config.mix_by, config.stop)
        costs = [mix.costs(plan, ledger.store.spans) for ledger, plan in plans.items()]
        rngs = [generator(config.seed, "mix", ledger.name) for ledger in ledgers]
        if config.phases:
            order, phase_sizes = _phased(planner, costs, [ledger.times_drawn for ledger in ledgers], rngs, report)
        else:
            order = mix.order(costs, rngs)
        del costs
    rows = {}
    for ledger, first, stop in zip(ledgers, edges, edges[1:]):
        plan = plans[ledger]
        if order is not None:
            ledger.note_loss(ledger.rows_of(plan.sequences), IN_NO_PHASE if phase_sizes else _NOT_REACHED)
            plan = plan.take(order[(order >= first) & (order < stop)] - first)
            if not len(plan) and not phase_sizes:
                raise DataError(
                    f"Dataset {ledger.name!r} gives no row before the mix stops. Raise its `weight`, or change `stop`."
                )
        ledger.note_served(plan.sequences)
        own = report.datasets[ledger.name] = _report(ledger, plan)
        own.repeats, rows[ledger.name] = ledger.times_drawn * len(plan) / len(plans[ledger]), len(plan)
    set_shares(report.datasets, rows, config.mix_by)
    del plan
    whole = Plan.concatenate([plans.pop(ledger) for ledger in ledgers])
    return whole if order is None else replace(whole.take(order), phase_sizes=phase_sizes)


def _phased(
    planner: RowPlanner, costs: list[np.ndarray], copies: list[float], rngs: list[np.random.Generator], report: Report
) -> tuple[np.ndarray, list[int]]:
    """The order of the mix, and how many of its rows each phase has."""
    orders, reports = zip(*order_of_phases(phases_of(planner.config), costs, copies, rngs))
    report.phases = list(reports)
    if not any(map(len, orders)):
        raise DataError(f"{report.phases[0].note} Raise it.")
    return np.concatenate(orders), list(map(len, orders))


def _one_after_another(planner: RowPlanner, phases: list[Plan], report: Report) -> Plan:
    """No trainer shuffles these rows, and packs come in the order of their documents' lengths."""
    sizes, whole = list(map(len, phases)), Plan.concatenate(phases)
    for own, size in zip(report.phases, sizes):
        own.train_rows = size
    if planner.packing == "best_fit" or planner.groups_by_prefix:
        whole = whole.take(shuffled_within(sizes, generator(planner.config.seed, "packs")))
    return replace(whole, phase_sizes=sizes)


def _report(ledger: RowLedger, plan: Plan) -> DatasetReport:
    report = ledger.report()
    _count_tokens(report, ledger, plan)
    return report


def _count_tokens(report: DatasetReport, ledger: RowLedger, plan: Plan) -> None:
    report.tokens += int(plan.piece_lengths.sum())
    report.trained_tokens += int(plan.trained_lengths(ledger.store.spans).sum())


def _evaluation_sets(planner: RowPlanner, plans: dict[RowLedger, Plan]) -> dict[str, Plan]:
    if planner.config.merge_eval and plans:
        capacity, store = max(ledger.config.max_length for ledger in plans), next(iter(plans)).store
        return {MERGED_EVAL: planner.packed(Plan.concatenate(list(plans.values())), store, capacity)}
    return {ledger.name: planner.packed(plan, ledger.store, ledger.config.max_length) for ledger, plan in plans.items()}
