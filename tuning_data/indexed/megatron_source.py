"""A Megatron prefix as indexed data. Its tokens need no cache, but what is learnt by reading them all is kept there."""

from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from tuning_data.errors import DataError
from tuning_data.store.file_index import FileIndex
from tuning_data.store.mapped_shards import MappedShard
from tuning_data.store.megatron import pair


class _BinFacts(msgspec.Struct, array_like=True):
    id_range: tuple[int, int]
    keys: list[bytes] | None = None  # of each shard's documents, once some option has needed them


def mapped_shards(prefix: str, vocabulary_size: int, cache_dir: Path, *, needs_keys: bool) -> list[MappedShard]:
    if not (shards := MappedShard.all_of(prefix)):
        return []
    file, path = shards[0].file, pair(prefix)[0].absolute()
    index = FileIndex[_BinFacts](cache_dir, [path], file.index_stamp, _BinFacts)
    facts = index.get(path, file.stamp) or index.put(path, file.stamp, _BinFacts(file.id_range()))
    if needs_keys:
        facts.keys = facts.keys or [shard.hash_documents().tobytes() for shard in shards]
        shards = [replace(shard, keys=np.frombuffer(keys, np.uint64)) for shard, keys in zip(shards, facts.keys)]
    index.save()
    for extreme in reversed(facts.id_range):
        if not 0 <= extreme < vocabulary_size:
            raise DataError(
                f"{prefix}.bin holds the id {extreme}, beyond the tokenizer's vocabulary of {vocabulary_size}. "
                "Use the tokenizer that wrote it."
            )
    return shards
