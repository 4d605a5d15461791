from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xxhash

from tuning_data.collators._noise import masked_share, span_runs, subkeys, uniform
from tuning_data.collators._rows import Row, padded, padded_inputs
from tuning_data.config import UL2Config
from tuning_data.encode.sentinels import DenoisingTokens
from tuning_data.encode.tokenizer.word_starts import WordStarts
from tuning_data.errors import DataError
from tuning_data.plan.denoisers import Limits, Mixture, Objective
from tuning_data.plan.seeds import scramble
from tuning_data.store.block import IGNORE
from tuning_data.store.ragged import Ragged, offsets_of, ranges, sums

_ATTEMPTS = 24
_SHRINKING = 16


class UL2Collator:
    """Corrupts rows of `input_ids`. `options` are the keys of a recipe's `ul2` section.

    >>> from transformers import AutoTokenizer
    >>> tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    >>> ids = tokenizer("The first line of a note is its title.")["input_ids"]
    >>> batch = UL2Collator(tokenizer, denoisers="t5")([{"input_ids": ids, "noise_key": 1}])
    >>> tokenizer.decode(batch["input_ids"][0]), tokenizer.decode(batch["labels"][0])
    ('The first line of a<extra_id_0> its title.</s>', '<extra_id_0> note is</s>')

    A row's noise follows from `seed` and its `noise_key`. Rows without one take it from the batch's content and from
    `set_epoch`. A row is never cut: one that no denoiser can fit into `max_length` is an error.

    An EOS that ends a row is no part of its text, unless rows are documents that were `joined` with EOS between them.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        max_length: int | None = None,
        encoder_decoder: bool = True,
        seed: int = 42,
        pad_to_multiple_of: int | None = None,
        joined: bool = False,
        **options: Any,
    ) -> None:
        self.pad_to_multiple_of, self._joined = pad_to_multiple_of, joined
        config = UL2Config(**options)
        tokens = DenoisingTokens(tokenizer, config)
        self._sentinels, self._never_masked = tokens.sentinels, tokens.never_masked
        self._eos = tokenizer.eos_token_id
        self.pad_token_id = self._eos if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self._encoder_decoder, self._seed, self._epoch = encoder_decoder, seed, 0
        self._word_starts = WordStarts(tokens.vocabulary, tokenizer.all_special_ids) if config.whole_words else None
        limits = Limits.of(config, len(tokens.sentinels), max_length, encoder_decoder=encoder_decoder)
        self._mixture = Mixture(config, tokens.prefixes, limits)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __call__(self, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
        arrays = [np.asarray(row["input_ids"], np.int64) for row in rows]
        if not self._joined:
            arrays = [ids[:-1] if len(ids) > 1 and ids[-1] == self._eos else ids for ids in arrays]
        texts = Ragged(np.concatenate(arrays), offsets_of(list(map(len, arrays))))
        if not texts.lengths.all():
            raise DataError("A row has no `input_ids`, and so nothing to denoise. Filter out empty rows.")
        keys = self._keys(rows, texts)
        kinds = self._kinds(rows, keys, texts.lengths)
        inputs, targets = self._corrupt(texts, self._mask(texts, keys, kinds), keys)
        eos = [self._eos]
        prefixes = [self._mixture.objectives[kind].prefix for kind in kinds.tolist()]
        sources = [np.concatenate([prefix, inputs[row], eos]).astype(np.int64) for row, prefix in enumerate(prefixes)]
        labels = [np.concatenate([targets[row], eos]) for row in range(len(rows))]
        if not self._encoder_decoder:
            pairs = list(zip(sources, labels))
            sources = [np.concatenate(pair) for pair in pairs]
            labels = [np.concatenate([np.full(len(source), IGNORE), target]) for source, target in pairs]
        batch = padded_inputs(sources, self.pad_token_id, self.pad_to_multiple_of)
        return batch | {"labels": torch.from_numpy(padded(labels, IGNORE, self.pad_to_multiple_of))}

    def _keys(self, rows: Sequence[Row], texts: Ragged) -> np.ndarray:
        is_keyed = all("noise_key" in row for row in rows)
        batch = 0 if is_keyed else xxhash.xxh3_64_intdigest(texts.values.data, self._epoch) >> 1
        keys = np.array([int(row.get("noise_key", batch + at)) % 2**64 for at, row in enumerate(rows)], np.uint64)
        return scramble(scramble(keys) ^ scramble(np.array([self._seed + 1], np.uint64)))

    def _kinds(self, rows: Sequence[Row], keys: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        if all("denoiser" in row for row in rows):
            return np.array([int(row["denoiser"]) for row in rows])
        mixture = self._mixture
        chances = np.cumsum(
            [
                objective.fits(lengths, mixture.limits) * weight
                for objective, weight in zip(mixture.objectives, mixture.weights)
            ],
            axis=0,
        )
        if not chances[-1].all():
            raise DataError(
                f"A row of {lengths[chances[-1].argmin()]} tokens is too long for every denoiser; the longest takes "
                f"{mixture.raw_lengths.max()}. Split the text, or raise `max_length`."
            )
        return (chances <= uniform(subkeys(keys, 10))[:, 0] * chances[-1]).sum(axis=0)

    def _mask(self, texts: Ragged, keys: np.ndarray, kinds: np.ndarray) -> np.ndarray:
        mask = np.empty(len(texts.values), bool)
        for kind in set(kinds.tolist()):
            rows = np.flatnonzero(kinds == kind)
            objective, lengths = self._mixture.objectives[kind], texts.lengths[rows]
            wanted = lengths * masked_share(objective, subkeys(keys[rows], 11))
            for attempt in range(_ATTEMPTS):
                tokens = ranges(texts.offsets[rows], lengths)
                own = Ragged(texts.values[tokens], offsets_of(lengths))
                mask[tokens], correction = self._attempt(
                    objective, own, subkeys(keys[rows], 20 + attempt), wanted, attempt
                )
                again = correction != 0
                rows, lengths, wanted = rows[again], lengths[again], (wanted + correction)[again]
                if not len(rows):
                    break
        return mask

    def _attempt(
        self, objective: Objective, texts: Ragged, keys: np.ndarray, wanted: np.ndarray, attempt: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """A mask, and for each row that it does not suit, how many more tokens to mask when trying again."""
        lengths, limits = texts.lengths, self._mixture.limits
        masked, spans = objective.counts(lengths, wanted)
        # Each span costs a sentinel on both sides, so later attempts make room by having fewer.
        spans = np.maximum(
            np.minimum(spans, limits.sentinels) * (_SHRINKING - min(attempt, _SHRINKING)) // _SHRINKING, 1
        )
        runs = span_runs(objective, keys, lengths, masked, spans)
        mask = np.repeat(ranges(np.zeros_like(spans), 2 * spans + 1) % 2 == 1, runs)
        if self._word_starts is None and self._never_masked is None:
            return mask, np.zeros(len(texts))
        if self._word_starts is not None and attempt < _SHRINKING:  # a word longer than a target must be split
            starts_word = self._word_starts.of(texts.values, texts.offsets[:-1])
            mask = mask[starts_word][np.cumsum(starts_word) - 1]
        if self._never_masked is not None:
            mask &= texts.values != self._never_masked
        mask &= _span_numbers(mask, texts)[1] < limits.sentinels
        masked, spans = sums(mask, texts.offsets), sums(_span_numbers(mask, texts)[0], texts.offsets)
        long_input, long_target = objective.excess(lengths, masked, spans, limits)
        return mask, np.where(long_target > 0, -long_target, np.maximum(long_input, spans == 0))

    def _corrupt(self, texts: Ragged, mask: np.ndarray, keys: np.ndarray) -> tuple[Ragged, Ragged]:
        opens, numbers = _span_numbers(mask, texts)
        sentinels = self._sentinels[numbers[opens]]
        inputs = texts.values.copy()
        inputs[opens] = sentinels
        stays = opens | ~mask
        span_starts = np.flatnonzero(opens[mask])
        span_counts = sums(opens, texts.offsets)
        targets = np.insert(texts.values[mask], span_starts, sentinels)
        if self._mixture.config.permute_spans and len(sentinels):
            tickets = uniform(subkeys(keys, 12), span_counts.max())[np.arange(span_counts.max()) < span_counts[:, None]]
            order = np.lexsort((tickets, np.repeat(np.arange(len(texts)), span_counts)))
            spans = Ragged(targets, np.append(span_starts + np.arange(len(span_starts)), len(targets)))
            targets = spans.take(order).values
        input_offsets = offsets_of(stays)[texts.offsets]
        target_offsets = offsets_of(sums(mask, texts.offsets) + span_counts)
        return Ragged(inputs[stays], input_offsets), Ragged(targets, target_offsets)


def _span_numbers(mask: np.ndarray, texts: Ragged) -> tuple[np.ndarray, np.ndarray]:
    """Which tokens open a span, and for each token the number within its row of the latest span."""
    opens = mask.copy()
    opens[1:] &= ~mask[:-1]
    opens[texts.offsets[:-1]] = mask[texts.offsets[:-1]]
    opened = offsets_of(opens)
    return opens, opened[1:] - 1 - np.repeat(opened[texts.offsets[:-1]], texts.lengths)
