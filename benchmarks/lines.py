"""Two sides' results as a line of the table. Where the sides must agree, that is checked here."""

from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch

Line = tuple[str, str, str, str]


def faster(work: str, ours: dict[str, Any], name: str, peer: dict[str, Any]) -> Line:
    return (
        work,
        f"{ours['seconds']:.2f} s",
        f"{name}: {peer['seconds']:.2f} s",
        f"{peer['seconds'] / ours['seconds']:.2f}x",
    )


def times(work: str, ours: dict[str, Any], name: str, other: dict[str, Any]) -> Line:
    return work, f"{ours['seconds']:.3f} s", f"{name}: {other['seconds']:.3f} s", ratio_of(ours, other, "seconds")


def memory_and_time(own: dict[str, Any]) -> str:
    return f"{own['added']:,.0f} MB, {own['seconds']:.1f} s"


def ratio_of(ours: dict[str, Any], other: dict[str, Any], key: str) -> str:
    return f"{ours[key] / other[key]:.2f} times"


def step(work: str, ours: dict[str, Any], name: str, peer: dict[str, Any]) -> Line:
    *cells, ratio = faster(work, ours, name, peer)
    return (*cells, f"{ratio}; {ours['tokens']:,.0f} and {peer['tokens']:,.0f} tokens")


def same_step(work: str, ours: dict[str, Any], name: str, peer: dict[str, Any]) -> Line:
    """Adam makes much of the rounding in gradients that are nearly 0, so updates may differ by more."""
    own, theirs = (torch.load(each["folder"] / "update.pt") for each in (ours, peer))
    for key, allowed in (("gradient", 1e-4), ("update", 1e-2)):
        if not (error := (own[key] - theirs[key]).norm() / theirs[key].norm()) < allowed:
            raise SystemExit(f"{work}: our {key} differs from that of {name}, by {error:.1e} of its size.")
    return step(work, ours, name, peer)


def rate(work: str, unit: str, ours: dict[str, Any], name: str, peer: dict[str, Any]) -> Line:
    return work, f"{ours['rate']:,.0f} {unit}/s", f"{name}: {peer['rate']:,.0f}", f"{ours['rate'] / peer['rate']:.2f}x"


def prepared(work: str, ours: dict[str, Any], name: str, peer: dict[str, Any]) -> Line:
    """Each of our runs has checked its ids against the tokenizer. This says how many documents the peer shares."""
    own, theirs = (_documents(each["folder"] / "saved") for each in (ours, peer))
    *cells, ratio = faster(work, ours, name, peer)
    return (*cells, f"{ratio}; {len(own & theirs) / len(theirs):.1%} of its documents are identical")


def _documents(folder: Path) -> set[int]:
    found = set()
    for batch in datasets.load_from_disk(folder)["train"].with_format("numpy").iter(500):
        for at, ids in enumerate(batch["input_ids"]):
            edges = np.cumsum(batch["seq_lengths"][at])[:-1] if "seq_lengths" in batch else []
            edges = np.flatnonzero(batch["position_ids"][at] == 0)[1:] if "position_ids" in batch else edges
            found.update(hash(part.tobytes()) for part in np.split(ids, edges) if len(part) > 1)
    return found
