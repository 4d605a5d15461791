"""What a batch holds: the origins and tokens of its pieces, and which piece each trained token belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal

import numpy as np
import torch

from tuning_data.collators._rows import Row, document_lengths, labels_of
from tuning_data.collators._tree import TREE_KEY
from tuning_data.plan.prefix_tree import common_length
from tuning_data.store.block import IGNORE
from tuning_data.store.origin_column import Origin, origins_of
from tuning_data.store.ragged import offsets_of
from tuning_data.store.track_folder import Held, marked, unmarked
from tuning_data.tasks.task import Task

Layout = Literal["documents", "lines", "input and target", "pairs", "prompts"]
_IDS_ADDED_BY_NOISE = 8


@dataclass
class Contents:
    """`targets` is the token that each position is trained to predict. For each such position, in the order of the
    batch, `owners` says which of the `held` it belongs to. Stage prompt has `prompts` instead, and no tokens yet.
    """

    held: list[Held]
    targets: np.ndarray | None = None
    owners: np.ndarray | None = None
    prompts: list[Any] = field(default_factory=list)
    label_checksum: int = 0


def label_checksum(labels: torch.Tensor) -> torch.Tensor:
    """It changes when labels move, as when a trainer sorts a batch's lines."""
    labels = labels.flatten().long()
    return ((labels - IGNORE) * torch.arange(len(labels), device=labels.device)).sum()


def layout_of(task: Task, *, generates: bool) -> Layout:
    if generates or task.is_causal_lm:
        return "prompts" if generates else "documents"
    return "input and target" if task.support.encoder_decoder else "pairs" if len(task.sides) > 1 else "lines"


def contents_of(rows: Sequence[Row], batch: Any, layout: Layout) -> Contents:
    origins = [origins_of(row) for row in rows]
    try:
        if layout == "prompts":
            return Contents([Held(own) for own in origins], prompts=[row["prompt"] for row in rows])
        contents = _of_documents(rows, origins, batch) if layout == "documents" else _of_lines(origins, batch, layout)
        if layout != "documents" and _are_reordered(rows, contents.held):
            return Contents([Held(own) for own in origins])
        if contents.targets is not None:
            contents.label_checksum = int(label_checksum(torch.as_tensor(batch["labels"])))
        return contents
    except (LookupError, TypeError, ValueError):  # a user's own collator may make anything of the rows
        return Contents([Held(own) for own in origins])


def _of_documents(rows: Sequence[Row], origins: list[list[Origin]], batch: Any) -> Contents:
    """However a collator pads, splits or joins these rows, their trained tokens keep their order. Only a tree sorts."""
    held = []
    for row, own in zip(rows, origins):
        is_trained = np.asarray(labels_of(row)) != IGNORE
        is_trained[offsets_of(document_lengths(row))[:-1]] = False  # nothing comes before to predict these from
        pieces = np.split(marked(row["input_ids"], is_trained), offsets_of([each.tokens for each in own])[1:-1])
        held += [Held([origin], {"": piece}) for origin, piece in zip(own, pieces)]
    pieces = [each.sides[""] for each in held]
    trained = np.flatnonzero(unmarked(np.concatenate(pieces))[1])
    if TREE_KEY in batch:
        trained = trained[np.argsort(batch[TREE_KEY].paths.values[trained - 1])]
    targets = _shifted(batch["labels"])
    if not np.array_equal(targets[targets != IGNORE], np.concatenate([labels_of(row) for row in rows])[trained]):
        return Contents(held)
    return Contents(held, targets, np.repeat(np.arange(len(held)), list(map(len, pieces)))[trained])


def _of_lines(origins: list[list[Origin]], batch: Any, layout: Layout) -> Contents:
    """Each row is one line of the batch, or one for each of its sides."""
    targets = None
    if layout == "pairs":
        sides = _pair_sides(batch)
    elif layout == "input and target":
        targets = np.asarray(batch["labels"])
        sides = {"input": _lines(batch, False), "target": [marked(line[line != IGNORE], True) for line in targets]}
    else:
        targets = _shifted(batch["labels"]) if "labels" in batch else None
        sides = {"": _lines(batch, batch["completion_mask"] if targets is None else batch["labels"] != IGNORE)}
    held = [Held(own, dict(zip(sides, lines))) for own, *lines in zip(origins, *sides.values(), strict=True)]
    return Contents(held) if targets is None else Contents(held, targets, np.nonzero(targets != IGNORE)[0])


def _are_reordered(rows: Sequence[Row], held: list[Held]) -> bool:
    """Whether a line has ids that only other rows have. Noise adds a few of its own: a prefix, and EOS."""
    names = [name for name in rows[0] if name.endswith(("_ids", "labels"))]
    of_rows = [set(chain.from_iterable(np.asarray(row[name]).tolist() for name in names)) for row in rows]
    of_all, added = set().union(*of_rows), _IDS_ADDED_BY_NOISE if "noise_key" in rows[0] else 0
    of_lines = (set(unmarked(np.concatenate(list(each.sides.values())))[0].tolist()) for each in held)
    return any(len(line & of_all - own) > added for line, own in zip(of_lines, of_rows))


def _pair_sides(batch: Any) -> dict[str, list[np.ndarray]]:
    if "chosen_input_ids" in batch:  # ORPO and CPO
        return {side: _lines(batch, batch[f"{side}_labels"] != IGNORE, f"{side}_") for side in ("chosen", "rejected")}
    lines = _lines(batch, batch.get("completion_mask", False))
    chosen, rejected = lines[: len(lines) // 2], lines[len(lines) // 2 :]
    if "completion_mask" not in batch:  # a reward model has no trained tokens, and learns from where the sides differ
        for pair in zip(chosen, rejected):
            alike = common_length(*pair)
            for line in pair:
                line[alike:] = marked(line[alike:], True)
    return {"chosen": chosen, "rejected": rejected}


def _lines(batch: Any, is_trained: Any, prefix: str = "") -> list[np.ndarray]:
    """Without their padding."""
    tokens = marked(batch[f"{prefix}input_ids"], np.asarray(is_trained, bool))
    return [line[is_real] for line, is_real in zip(tokens, np.asarray(batch[f"{prefix}attention_mask"], bool))]


def _shifted(labels: Any) -> np.ndarray:
    targets = np.roll(np.asarray(labels), -1, axis=1)
    targets[:, -1] = IGNORE
    return targets
