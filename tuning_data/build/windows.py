"""A stream's windows: `buffer_size` rows are mixed, shuffled and packed by the code that plans indexed data.

Nothing carries from one window to the next but the feeds' cursors, so a saved position is a few hundred bytes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import msgspec
import numpy as np

from tuning_data.build.feed import Chunk, Feed, FeedState, Supply
from tuning_data.build.indexed import warn_of_losses
from tuning_data.errors import DataError
from tuning_data.plan.corpus import Corpus
from tuning_data.plan.rows import Plan
from tuning_data.plan.run import nothing_left
from tuning_data.plan.sample import generator
from tuning_data.plan.shape import Shaper
from tuning_data.report import Report
from tuning_data.serve.lanes import Lane
from tuning_data.serve.planned import served_rows
from tuning_data.serve.rows import Rows
from tuning_data.serve.stream import Window
from tuning_data.store.tokens import HeldShard, TokenStore


class _State(msgspec.Struct):
    feeds: list[FeedState]
    windows: int = 0


@dataclass
class LiveWindows:
    shaper: Shaper
    supplies: list[Supply]

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))  # spawned workers need handlers that are lambdas or closures too

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    def with_buffer(self, rows: int) -> "LiveWindows":
        return replace(
            self, shaper=replace(self.shaper, config=self.shaper.config.model_copy(update={"buffer_size": rows}))
        )

    def windows(self, lane: Lane, saved: Any) -> Iterator[Window]:
        state = _State([FeedState() for _ in self.supplies]) if saved is None else self._restored(saved)
        feeds = [Feed(supply, self.shaper, lane, own) for supply, own in zip(self.supplies, state.feeds)]
        warned: set[object] = set()
        while True:
            before = msgspec.to_builtins(state)
            taken, ends_pass = self._fill(feeds, lane)
            rng = generator(self.shaper.config.seed, "window", lane, state.windows)
            rows, order = self._rows(taken, rng) if taken else (None, np.zeros(0, np.int64))
            state.windows += 1
            if ends_pass:
                _start_pass(feeds)
            reports = {str(feed.config.name): feed.state.report for feed in feeds}
            _warn_of_new_losses(reports, warned)
            yield Window(rows, order, before, ends_pass, reports)

    def _restored(self, saved: Any) -> _State:
        try:
            state = msgspec.convert(saved, _State)
        except (ValueError, OverflowError) as error:
            raise DataError(
                f"The stream's saved position is damaged: {error}. Resume from another checkpoint."
            ) from None
        cursors = [(own.cursor, len(supply.parts)) for own, supply in zip(state.feeds, self.supplies)]
        if len(state.feeds) != len(self.supplies) or any(
            part >= parts for cursor, parts in cursors for part, _, _ in cursor.open
        ):
            raise DataError(
                "The stream's saved position lies outside this data. Resume with the data that it was saved for."
            )
        return state

    def _fill(self, feeds: list[Feed], lane: Lane) -> tuple[dict[Feed, list[tuple[Chunk, np.ndarray]]], bool]:
        """The next examples of each feed, in the proportions of the mix; and whether they end a pass."""
        config = self.shaper.config
        stop = config.stop if config.interleaves else "all_exhausted_without_replacement"
        taken: dict[Feed, list[tuple[Chunk, np.ndarray]]] = {feed: [] for feed in feeds}
        room, ends_pass = config.buffer_size, False
        while not ends_pass:
            for feed in feeds:
                if not len(feed.pending_times):
                    _check_not_empty(feed, lane)
                    feed.state.is_finished = True
            finished = [feed.state.is_finished for feed in feeds]
            # A lane that was dealt none of a tiny dataset has not exhausted it.
            ran_out = any(feed.state.is_finished and feed.state.has_rows for feed in feeds)
            ends_pass = all(finished) or (stop == "first_exhausted" and ran_out)
            if ends_pass or room <= 0:
                break
            if stop == "all_exhausted":
                _repeat_exhausted(feeds, lane)
            pending = {feed: times for feed in feeds if len(times := feed.pending_times)}
            due = np.sort(np.concatenate(list(pending.values())))
            horizon = min(due[:room][-1], *(times[-1] for times in pending.values()))
            for feed, times in pending.items():
                if count := int(np.searchsorted(times, horizon, "right")):
                    taken[feed].append(feed.take(count))
                    room -= count
        return {feed: parts for feed, parts in taken.items() if parts}, ends_pass

    def _rows(
        self, taken: dict[Feed, list[tuple[Chunk, np.ndarray]]], rng: np.random.Generator
    ) -> tuple[Rows, np.ndarray]:
        chunks = {feed: {id(chunk): chunk for chunk, _ in parts} for feed, parts in taken.items()}
        store = TokenStore([HeldShard(chunk.encoded) for own in chunks.values() for chunk in own.values()])
        plans, first = [], 0
        for feed, parts in taken.items():
            shards = range(first, first + len(chunks[feed]))
            bases = dict(zip(chunks[feed], store.first_examples[shards] - store.first_examples[first]))
            examples = np.concatenate([own + bases[id(chunk)] for chunk, own in parts])
            plans.append(self.shaper.rows(Corpus(feed.config, store, shards, []), rng.permutation(examples), rng))
            feed.state.report.tokens += int(plans[-1].piece_lengths.sum())
            feed.state.report.trained_tokens += int(plans[-1].trained_lengths(store.spans).sum())
            first = shards.stop
        plan = Plan.concatenate(plans)
        capacity = max(supply.encoder.config.max_length for supply in self.supplies)
        plan = self.shaper.packed(plan.take(rng.permutation(len(plan))), capacity)
        return served_rows(self.shaper, store, plan), np.arange(len(plan))


def _repeat_exhausted(feeds: list[Feed], lane: Lane) -> None:
    for feed in feeds:
        for _ in range(lane.count):  # a cycle of a tiny dataset may deal this lane nothing
            if not len(feed.pending_times):
                feed.next_cycle()


def _start_pass(feeds: list[Feed]) -> None:
    """Datasets that ran out start again. The rest go on, so that a large one is read to its end in time."""
    now = max(feed.state.spent / feed.supply.weight for feed in feeds)
    for feed in feeds:
        if feed.chunk is None:
            feed.next_cycle()
        feed.state.is_finished = False
    if all(feed.chunk is None for feed in feeds):
        for feed in feeds:
            feed.state.spent = now * feed.supply.weight


def _check_not_empty(feed: Feed, lane: Lane) -> None:
    """One lane's share may well be empty, but not in as many cycles as there are lanes."""
    report = feed.state.report
    if report.rows_kept == report.rows_held_out and feed.state.cursor.cycle + 1 >= lane.count:
        raise nothing_left(str(feed.config.name), report)


def _warn_of_new_losses(reports: dict[str, Any], warned: set[object]) -> None:
    kinds = {(name, kind) for name, own in reports.items() for kind in (*own.dropped, *own.notes)}
    kinds |= {(name, "cut") for name, own in reports.items() if own.rows_cut}
    if kinds - warned:
        warned |= kinds
        warn_of_losses(Report(reports))
