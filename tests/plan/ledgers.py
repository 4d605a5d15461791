"""Datasets made of lengths alone, since planning needs no tokenizer."""

import numpy as np

from tuning_data import DataConfig
from tuning_data.plan.ledger import RowLedger
from tuning_data.plan.planner import CutRule, RowPlanner
from tuning_data.store.block import EncodedShard, RowFlag, TokenBlock, spans_of
from tuning_data.store.origins import ShardStart, SourceFile
from tuning_data.store.ragged import Ragged, offsets_of
from tuning_data.store.token_store import HeldShard, TokenStore

CAUSAL = CutRule("whole replies", first_trained=1)


def shard(lengths, spans=None, *, keys=None, documents=False, sides=1):
    """Each row is one example. `spans` are `start, stop, start, stop...` for each sequence: by default, all."""
    rows = len(lengths) // sides
    ids = Ragged(np.zeros(sum(lengths), np.int32), offsets_of(lengths))
    return EncodedShard(
        tokens=TokenBlock(ids, spans_of(spans or [(0, length) for length in lengths])),
        example_rows=np.arange(rows, dtype=np.int32),
        example_extras=Ragged(np.zeros(0, np.uint8), np.zeros(rows + 1, int)),
        row_lines=np.arange(rows, dtype=np.int32),
        row_keys=np.array(range(rows) if keys is None else keys, np.uint64),
        row_flags=np.full(rows, RowFlag.DOCUMENT * documents, RowFlag.DTYPE),
    )


def planned(*shards, entries=None, rule=CAUSAL, packs=None, sides=1, **keys):
    """A planner, and a ledger for each shard. The datasets are named a, b, c."""
    names = "abc"[: len(shards)]
    config = DataConfig(datasets=[{"path": name, **own} for name, own in zip(names, entries or [{}] * 3)], **keys)
    starts = [ShardStart(SourceFile(name, name), line=1) for name in names]
    store = TokenStore(list(zip(map(HeldShard, shards), starts)), sides)
    ledgers = [RowLedger(entry, store, range(at, at + 1)) for at, entry in enumerate(config.resolved()[0])]
    return RowPlanner(config, rule, packs), ledgers


def pieces(plan):
    """Each row, as its pieces' `(sequence, start, stop)`."""
    columns = list(zip(plan.sequences.tolist(), plan.starts.tolist(), plan.stops.tolist()))
    return [columns[first:stop] for first, stop in zip(plan.offsets, plan.offsets[1:])]
