"""`batch_tokens`: rows regrouped so that each is a whole batch."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa

from tuning_data.media import MEDIA_COLUMNS
from tuning_data.plan.batch import token_batches
from tuning_data.plan.seeds import generator
from tuning_data.ranks import is_main_process
from tuning_data.store.origins import Origins
from tuning_data.store.ragged import Ragged, offsets_of, ranges
from tuning_data.store.rows import Rows, joined_lists, list_array, ragged_view, with_seq_lengths
from tuning_data.tasks.media_columns import COUNTS, media_of_documents, with_media_counts

logger = logging.getLogger(__name__)

_PACKS_AT_ONCE = 4096


class TokenBatches(msgspec.Struct, frozen=True):
    """How rows are grouped, which the model and the trainer have a say in. A stream's position stores this."""

    budget: int
    flatten: bool
    multiple: Annotated[int, msgspec.Meta(ge=1, lt=2**31)] = 1


def in_token_batches(rows: Rows, batches: TokenBatches) -> Rows:
    """Padded batches need documents of like length, so for them any packs are taken apart first."""
    if not batches.flatten and "seq_lengths" in rows.schema.names:
        rows = _DocumentRows(rows)
    if (longest := int(rows.lengths.max())) > batches.budget and is_main_process():  # as a `tokenized_path` may have
        logger.warning(
            "Some batches exceed `batch_tokens`, as a row has %s tokens. Raise `batch_tokens`.", f"{longest:,}"
        )
    grouped = partial(token_batches, budget=batches.budget, flatten=batches.flatten, multiple=batches.multiple)
    if not rows.phase_sizes:
        return _BatchRows(rows, grouped(rows.lengths), ())
    phases = []
    for first, stop in pairwise(np.unique(offsets_of(rows.phase_sizes)).tolist()):
        own = grouped(rows.lengths[first:stop])
        # Batches come sorted by length, and no trainer shuffles phases.
        order = generator(0, "batches", first, stop).permutation(len(own))
        phases.append(Ragged(own.values + first, own.offsets).take(order))
    return _BatchRows(rows, Ragged.concatenate(phases), list(map(len, phases)))


class _DocumentRows:
    """The documents of packed rows, each as a row."""

    def __init__(self, packs: Rows) -> None:
        self._packs = packs
        self.schema = pa.schema(field for field in packs.schema if field.name not in ("seq_lengths", COUNTS.name))
        parts = np.array_split(np.arange(len(packs.lengths)), -(-len(packs.lengths) // _PACKS_AT_ONCE))
        documents = Ragged.concatenate(
            [ragged_view(packs.take(part, ["seq_lengths"])["seq_lengths"]) for part in parts]
        )
        self.lengths, self._pack_of, self._first_documents = documents.values, documents.owners, documents.offsets
        edges = offsets_of(self.lengths)
        self._starts = edges[:-1] - edges[documents.offsets[self._pack_of]]  # within their packs
        self.phase_sizes = np.diff(documents.offsets[offsets_of(packs.phase_sizes)]).tolist()

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        packs, starts = self._locate(rows)
        of_media = [name for name in names if name in MEDIA_COLUMNS]
        columns, lengths = self._packs.take(packs, [*names, *[COUNTS.name] * bool(of_media)]), self.lengths[rows]
        tokens = ranges(starts, lengths)
        places = offsets_of(np.diff(self._first_documents)[packs])[np.searchsorted(packs, self._pack_of[rows])]
        documents = places + rows - self._first_documents[self._pack_of[rows]]  # among those of these packs
        return {
            name: media_of_documents(columns, name, documents)
            if name in of_media
            else list_array(ragged_view(columns[name]).values[tokens], offsets_of(lengths))
            for name in names
        }

    def origins(self, rows: np.ndarray) -> Origins | None:
        packs, starts = self._locate(rows)
        if not (origins := self._packs.origins(packs)):
            return None
        edges = offsets_of(origins.pieces.values["tokens"])
        firsts, stops = np.searchsorted(edges, [starts, starts + self.lengths[rows]])
        return Origins(
            origins.files, Ragged(origins.pieces.values[ranges(firsts, stops - firsts)], offsets_of(stops - firsts))
        )

    def _locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The packs that hold these documents, and where each document starts among those packs' tokens."""
        packs, places = np.unique(self._pack_of[rows], return_inverse=True)
        return packs, offsets_of(self._packs.lengths[packs])[places] + self._starts[rows]


class _BatchRows:
    """Groups of rows, each as one packed row."""

    def __init__(self, rows: Rows, groups: Ragged, phase_sizes: Sequence[int]) -> None:
        self._rows, self._groups, self.phase_sizes = with_media_counts(with_seq_lengths(rows)), groups, phase_sizes
        self.schema = self._rows.schema
        self.lengths = np.add.reduceat(rows.lengths[groups.values], groups.offsets[:-1])

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        groups = self._groups.take(rows)
        columns = self._rows.take(groups.values, names)
        return {name: joined_lists(columns[name], groups.offsets) for name in names}

    def origins(self, rows: np.ndarray) -> Origins | None:
        groups = self._groups.take(rows)
        origins = self._rows.origins(groups.values)
        return origins and Origins(origins.files, Ragged(origins.pieces.values, origins.pieces.offsets[groups.offsets]))
