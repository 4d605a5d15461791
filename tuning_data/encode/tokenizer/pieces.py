"""A long text that a fast encoder fails on is cut into pieces, so that the reference gets only those at fault.

Each piece but the first begins with a *lead*: the last characters before its cut. A cut holds if the later piece's ids
start with the lead's own, and the earlier piece's ids end in the same token as those. BPE then merges nothing across
it. The lead's ids are dropped, and with them any space that the tokenizer puts before a text.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tuning_data.store.block import TokenBlock
from tuning_data.store.ragged import Ragged, offsets_of, ranges, sums

# Both take texts and their spans of characters. The first also tells which texts it failed on.
FastBlock = Callable[[list[str], Ragged], tuple[TokenBlock, np.ndarray]]
ReferenceBlock = Callable[[list[str], Ragged], TokenBlock]

WORTH_CUTTING_CHARS = 8192
_MOST_PIECES = 64  # of one text. A piece that fails is cut again
_SHORTEST_PIECE = 128
_SHORTEST_LEAD = 32
# Pre-tokenizers count digits and look ahead over white space, so a cut within those could seem to hold and be wrong.
_TWO_LETTERS = re.compile(r"[^\W\d_]{2}")
_WORD_END = re.compile(r"[^\W\d_][\W\d_]|\d\D")


@dataclass
class PieceEncoder:
    """Gives what `reference` would, and asks it as little as it can."""

    fast_ids: Callable[[list[str]], tuple[Ragged, np.ndarray]]
    fast_block: FastBlock
    reference: ReferenceBlock
    longest_special: int  # the check of a cut must see the whole of a special token that lies across it

    @property
    def _lead(self) -> int:
        return max(_SHORTEST_LEAD, self.longest_special)

    def completed(
        self, texts: list[str], char_spans: Ragged, block: TokenBlock, failed: np.ndarray, worth_cutting: int = 0
    ) -> TokenBlock:
        """The `block` that `fast_block` gave, with the texts that it `failed` on done too."""
        if not failed.any():
            return block
        failed, worth_cutting = failed.copy(), worth_cutting or WORTH_CUTTING_CHARS
        long = np.array([row for row in np.flatnonzero(failed).tolist() if len(texts[row]) >= worth_cutting], int)
        if len(long):
            cuts, leads = self._cuts([texts[row] for row in long], char_spans.take(long))
            if len(rows := long[cuts.lengths > 0]):
                pieces = _Pieces([texts[row] for row in rows], cuts.take(np.flatnonzero(cuts.lengths)), self._lead)
                joined, holds = pieces.encode(self._encode_pieces, char_spans.take(rows), leads)
                block = block.replaced(rows, joined)
                failed[rows[holds]] = False
        rest = np.flatnonzero(failed)
        return block.replaced(rest, self.reference([texts[row] for row in rest], char_spans.take(rest)))

    def _encode_pieces(self, texts: list[str], char_spans: Ragged) -> TokenBlock:
        return self.completed(texts, char_spans, *self.fast_block(texts, char_spans), 2 * _SHORTEST_PIECE + self._lead)

    def _cuts(self, texts: list[str], char_spans: Ragged) -> tuple[Ragged, Ragged]:
        """Each text's cuts that hold in the few characters around them, and the ids of each cut's lead."""
        lead = self._lead
        tried = Ragged.of([list(_likely_cuts(text, char_spans[row], lead)) for row, text in enumerate(texts)], np.int64)
        around = [texts[row][at - lead : at + lead] for row, at in zip(tried.owners.tolist(), tried.values.tolist())]
        leads, ids = self.fast_ids([text[:lead] for text in around])[0], self.fast_ids(around)[0]
        holds = _starts_with(ids, np.arange(len(ids)), leads)
        return Ragged(tried.values[holds], offsets_of(sums(holds, tried.offsets))), leads.take(np.flatnonzero(holds))


def _likely_cuts(text: str, char_spans: np.ndarray, lead: int) -> Iterator[int]:
    """Evenly spread. Each is at the end of a word or, where none is near, inside one."""
    # After a byte that it drops, the reference shifts the offsets of the rest of the word, so it must see all of that.
    keeps_words = any(_TWO_LETTERS.match(text, edge - 1) for edge in char_spans.ravel().tolist() if edge)
    step = max(len(text) // _MOST_PIECES, _SHORTEST_PIECE, 4 * lead)
    for start in range(step, len(text) - step // 2, step):
        stop = start + min(step // 2, 1024)
        if found := _WORD_END.search(text, start, stop) or (not keeps_words and _TWO_LETTERS.search(text, start, stop)):
            yield found.start() + 1


def _starts_with(ids: Ragged, rows: np.ndarray, leads: Ragged) -> np.ndarray:
    """Whether each of the rows starts with its lead. An empty lead, such as one that was refused, shows nothing."""
    fits = (leads.lengths > 0) & (leads.lengths <= ids.lengths[rows])
    lengths = leads.lengths * fits
    differs = ids.values[ranges(ids.offsets[rows], lengths)] != leads.values[ranges(leads.offsets[:-1], lengths)]
    return fits & (sums(differs, offsets_of(lengths)) == 0)


class _Pieces:
    """The pieces of some texts, numbered through."""

    def __init__(self, texts: list[str], cuts: Ragged, lead: int) -> None:
        self._texts = [
            text[max(start - lead, 0) : stop]
            for row, text in enumerate(texts)
            for start, stop in pairwise([0, *cuts[row].tolist(), len(text)])
        ]
        self._cuts, self._firsts = cuts, offsets_of(cuts.lengths + 1)
        self._with_lead = np.delete(np.arange(len(self._texts)), self._firsts[:-1])
        self._char_starts = np.zeros(len(self._texts), np.int64)
        self._char_starts[self._with_lead] = cuts.values - lead

    def encode(
        self, encode: Callable[[list[str], Ragged], TokenBlock], char_spans: Ragged, leads: Ragged
    ) -> tuple[TokenBlock, np.ndarray]:
        """The block of the whole texts, and the texts whose cuts all hold."""
        # A span may start in one piece and stop in another, so each edge is located as an empty span of its own.
        edges, owners = char_spans.values.ravel(), np.repeat(char_spans.owners, 2)
        homes = self._piece_at(owners, edges)
        order = np.argsort(homes, kind="stable")
        points = np.repeat((edges - self._char_starts[homes])[order, None], 2, axis=1).astype(np.int32)
        block = encode(self._texts, Ragged(points, offsets_of(np.bincount(homes, minlength=len(self._texts)))))

        ids, dropped = block.ids, np.zeros(len(self._texts), np.int64)
        dropped[self._with_lead] = np.minimum(leads.lengths, ids.lengths[self._with_lead])
        starts = offsets_of(ids.lengths - dropped)
        kept = np.split(ids.values, np.stack([ids.offsets[:-1], ids.offsets[:-1] + dropped], axis=1).ravel())[::2]
        located = np.empty_like(block.spans.values)
        located[order] = (
            block.spans.values + (starts[homes] - dropped[homes] - starts[self._firsts[owners]])[order, None]
        )
        spans = np.stack([located[::2, 0], located[1::2, 1]], axis=1)
        joined = TokenBlock(Ragged(np.concatenate(kept), starts[self._firsts]), Ragged(spans, char_spans.offsets))
        return joined, sums(~self._holding(ids, leads), self._cuts.offsets) == 0

    def _piece_at(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        cuts_before = np.searchsorted(self._cuts.owners << 32 | self._cuts.values, rows << 32 | positions, "right")
        return cuts_before + rows

    def _holding(self, ids: Ragged, leads: Ragged) -> np.ndarray:
        """For each cut. One that held nearby may not now, as in a run of one letter that is paired from its start."""
        ends_alike = ids.values[ids.offsets[self._with_lead] - 1] == leads.values[leads.offsets[1:] - 1]
        return ends_alike & _starts_with(ids, self._with_lead, leads)
