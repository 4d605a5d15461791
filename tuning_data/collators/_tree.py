"""The batch of `share_prefixes` in the stages sft and pt. Only a model that has our hooks can read it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tuning_data.collators._handover import for_handover
from tuning_data.collators._rows import Row, document_lengths, labels_of
from tuning_data.plan.prefix_tree import PrefixTree
from tuning_data.store.block import IGNORE
from tuning_data.store.ragged import offsets_of

TREE_KEY = "prefix_tree"


def collate_tree(rows: Sequence[Row]) -> dict[str, Any]:
    """All documents of all rows as one line, with each distinct prefix once and no padding.

    Each node's target is put in `labels` one place further on, where every loss looks for it. That is the next id,
    except at the end of a branch.
    """
    ids = np.concatenate([row["input_ids"] for row in rows], dtype=np.int64)
    labels = np.concatenate([labels_of(row) for row in rows], dtype=np.int64)
    edges = offsets_of(np.concatenate([document_lengths(row) for row in rows]))[:-1]
    labels[edges] = IGNORE  # otherwise one document is asked to predict the next
    targets = np.roll(labels, -1)
    has_target = targets != IGNORE
    tree = PrefixTree(np.split(ids, edges[1:]), np.split(has_target, edges[1:]))
    line_labels = np.full(len(tree), IGNORE)
    line_labels[tree.paths.values[has_target] + 1] = targets[has_target]
    columns = {"input_ids": tree.in_line(ids), "labels": line_labels, "position_ids": tree.depths}
    batch = {name: torch.tensor(column)[None] for name, column in columns.items()}
    return for_handover(batch | {"use_cache": False, TREE_KEY: tree})
