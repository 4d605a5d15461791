"""Megatron's own writer and reader, as the outside reference for ours."""

import warnings
from unittest import mock

import numpy as np
import torch

# Megatron decorates its kernels with `torch.jit.script`, which the newest torch lacks. Its reader uses none of them.
with warnings.catch_warnings(action="ignore"), mock.patch("torch.jit.script", lambda function: function, create=True):
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder


def write_with_megatron(prefix, docs, dtype=np.uint16):
    """Each document is a list of sequences."""
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for sequences in docs:
        for ids in sequences:
            builder.add_item(torch.tensor(ids))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return prefix


def read_with_megatron(prefix):
    dataset = IndexedDataset(prefix)
    return [dataset[at].tolist() for at in range(len(dataset))]
