"""What became of every row."""

import logging
import re
from collections import Counter
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from tuning_data.errors import printable
from tuning_data.ranks import is_main_process

logger = logging.getLogger(__name__)

BAD_ROWS_SHOWN = 5
SLOW_ROWS_WARNED = 1000  # fewer cost a second at most
_SLOW_SHARE_SHOWN = 0.01
_NOTES_SHOWN = 24
_FURTHER_NOTES = "further notes of these kinds, which show once the others are dealt with"
_WORTH_SUGGESTING = 0.2  # of the tokens, saved by `share_prefixes`

# Reasons for dropping a row that more than one step gives or looks for.
BAD_ROW = "bad row"
CONTAMINATED = "contaminated by a benchmark"
IN_NO_PHASE = "not reached by the phases"
NOT_DRAWN = "not drawn"
NOTHING_TO_TRAIN = "nothing to train"


def bounded(notes: dict[str, int]) -> dict[str, int]:
    """Each row may have keys of its own, and a report must stay short."""
    shown = dict(islice(((note, count) for note, count in notes.items() if note != _FURTHER_NOTES), _NOTES_SHOWN))
    further = sum(notes.values()) - sum(shown.values())
    return shown | ({_FURTHER_NOTES: further} if further else {})


@dataclass
class DatasetReport:
    """`rows_read` is `rows_kept` plus all of `dropped`. Tokens are those served, repeats included.

    `slow_paths` counts the rows that missed a fast path, by the reason. They have the same tokens, and took longer.
    """

    rows_read: int = 0
    rows_kept: int = 0
    rows_cut: int = 0
    rows_held_out: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    notes: dict[str, int] = field(default_factory=dict)
    tokens: int = 0
    trained_tokens: int = 0
    tokens_cut: int = 0
    share: float = 1.0
    repeats: float = 1.0
    bad_rows: list[str] = field(default_factory=list)
    rejected_file: str | None = None
    slow_paths: dict[str, int] = field(default_factory=dict)

    def add(self, other: "DatasetReport") -> None:
        for name in ("rows_read", "rows_kept", "rows_cut", "rows_held_out", "tokens", "trained_tokens", "tokens_cut"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in ("dropped", "notes", "slow_paths"):
            counts = getattr(self, name)
            for reason, count in getattr(other, name).items():
                counts[reason] = counts.get(reason, 0) + count
        self.notes = bounded(self.notes)
        self.rejected_file = self.rejected_file or other.rejected_file
        self.bad_rows = list(dict.fromkeys(self.bad_rows + other.bad_rows))[:BAD_ROWS_SHOWN]

    def drop(self, lost: "DatasetReport", reason: str) -> None:
        """Count the rows that `lost` has as kept, and that are counted here as kept, under `reason` instead."""
        if not lost.rows_kept:
            return
        for name in ("rows_kept", "rows_cut", "tokens_cut"):
            setattr(self, name, getattr(self, name) - getattr(lost, name))
        self.notes = dict(Counter(self.notes) - Counter(lost.notes))
        self.dropped[reason] = self.dropped.get(reason, 0) + lost.rows_kept

    def _unused(self) -> list[str]:
        if self.repeats >= 0.995 or IN_NO_PHASE in self.dropped:  # the first is shown as 1.00
            return []
        remedy = "" if NOT_DRAWN in self.dropped else "; to use them, raise its `weight` or change `stop`"
        return [f"{1 - self.repeats:.0%} of its training rows go unused{remedy}"]

    def slow_paths_of_note(self, fewest_rows: int = 0) -> dict[str, int]:
        """Without those that too few rows took for anyone to notice."""
        fewest = max(fewest_rows, _SLOW_SHARE_SHOWN * self.rows_read)
        return {reason: count for reason, count in self.slow_paths.items() if count >= fewest}

    def remarks(self, fewest_slow_rows: int = 0) -> list[str]:
        cut = [f"{self.rows_cut:,} cut to `max_length`, losing {self.tokens_cut:,} tokens"] if self.rows_cut else []
        dropped = [f"{count:,} dropped: {reason}" for reason, count in self.dropped.items()]
        notes = [
            f"{count:,} {note}" for note, count in (self.notes | self.slow_paths_of_note(fewest_slow_rows)).items()
        ]
        kinds = " and ".join(["bad"] * (BAD_ROW in self.dropped) + ["contaminated"] * (CONTAMINATED in self.dropped))
        more = ", or in another worker's file beside it" * bool(re.search(r"\.\d+\.jsonl$", self.rejected_file or ""))
        rejected = [f"all {kinds} rows are in {self.rejected_file}{more}"] if self.rejected_file else []
        return cut + dropped + self._unused() + notes + self.bad_rows + rejected


@dataclass
class PhaseShare:
    """One dataset in one phase. A stream knows its `repeats` only once it has read the dataset to the end."""

    served: int
    share: float
    repeats: float | None


@dataclass
class PhaseReport:
    """`size` is what the recipe asks for, and `served` what the phase has, both in `unit`. `note` says why they differ.

    `train_rows` counts packs, where there are any. It is None for a stream.
    """

    name: str
    size: int | None
    served: int
    unit: str
    datasets: dict[str, PhaseShare]
    note: str | None = None
    train_rows: int | None = None


@dataclass
class Report:
    """What became of each dataset's rows. It prints as a table. `train_rows` is None for a stream.

    `shared_tokens` is how many of the training tokens `share_prefixes` saves, or would save; None where unknown.
    `sharing_needs` lists the settings that the recipe still lacks for that.
    """

    datasets: dict[str, DatasetReport] = field(default_factory=dict)
    eval_datasets: dict[str, DatasetReport] = field(default_factory=dict)
    train_rows: int | None = None
    eval_rows: dict[str, int] = field(default_factory=dict)
    pack_fill: float | None = None
    shared_tokens: int | None = None
    sharing_needs: list[str] = field(default_factory=list)
    phases: list[PhaseReport] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def warn_of_losses(self) -> None:
        for name, own in (self.datasets | self.eval_datasets).items():
            if (remarks := own.remarks(SLOW_ROWS_WARNED)) and is_main_process():
                logger.warning("Dataset %r, of %s rows: %s.", name, f"{own.rows_read:,}", "; ".join(remarks))
        for phase in self.phases:
            if phase.note and is_main_process():
                logger.warning("%s", phase.note)

    def __rich__(self) -> Group:
        table = table_of("dataset", "read", "kept", "cut", "dropped", "eval", "tokens", "trained", "share", "repeats")
        lines = []
        for name, each in (self.datasets | self.eval_datasets).items():
            counts = each.rows_read, each.rows_kept, each.rows_cut, sum(each.dropped.values()), each.rows_held_out
            # A stream does not know its size, and so only what the recipe's `repeats` asks for.
            repeats = "" if self.train_rows is None and each.repeats == 1 else f"{each.repeats:.2f}"
            mix = (f"{each.share:.1%}", repeats) if name in self.datasets else ("", "")
            numbers = (f"{count:,}" for count in (*counts, each.tokens, each.trained_tokens))
            table.add_row(Text(printable(name)), *numbers, *mix)
            lines += [f"{name}: {remark}" for remark in each.remarks()]
        lines += [phase.note for phase in self.phases if phase.note]
        if self.train_rows is None:
            lines.append("A stream counts rows as it reads them.")
        else:
            fill = "" if self.pack_fill is None else f", {self.pack_fill:.2%} full"
            evaluation = f"; {sum(self.eval_rows.values()):,} for evaluation" if self.eval_rows else ""
            lines.append(f"{self.train_rows:,} row{'s' * (self.train_rows != 1)} for training{fill}{evaluation}.")
        lines += filter(None, [self.saving()])
        phases: list[RenderableType] = [Text(), self._phase_table()] if self.phases else []
        return Group(table, *phases, *(Text(printable(line)) for line in lines))

    def _phase_table(self) -> Table:
        table = table_of("phase", "size", self.phases[0].unit, "share", "repeats")
        for phase in self.phases:
            table.add_row(Text(printable(phase.name)), f"{phase.size:,}" if phase.size else "", f"{phase.served:,}")
            for name, own in phase.datasets.items():
                repeats = "" if own.repeats is None else f"{own.repeats:.2f}"
                table.add_row(Text(f"  {printable(name)}"), "", f"{own.served:,}", f"{own.share:.1%}", repeats)
        return table

    def saving(self) -> str:
        """A sentence on what `share_prefixes` saves, or would. It is empty where that is unknown."""
        if (saved := self.shared_tokens) is None:
            return ""
        tokens = sum(each.tokens for each in self.datasets.values())
        amount = f"about {saved:,} of the {tokens:,} tokens ({saved / tokens:.0%})"
        if not self.sharing_needs:
            return f"Sharing prefixes saves {amount}, all padding, and what else a batch's rows have in common."
        settings = " and ".join(f"`{setting}`" for setting in self.sharing_needs)
        advice = f" To train faster, set {settings}." if saved >= _WORTH_SUGGESTING * tokens else ""
        return f"Sharing prefixes would save {amount}, and all padding.{advice}"

    def __str__(self) -> str:
        return as_text(self)


def table_of(names: str, *numbers: str) -> Table:
    """An empty table with these titles: one column of names, and the rest of numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column(names, overflow="fold")
    for title in numbers:
        table.add_column(title, justify="right", no_wrap=True)
    return table


def as_text(table: RenderableType) -> str:
    console = Console(width=200, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        console.print(table)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())
