"""The arithmetic of denoising: how many tokens and spans are masked, and how long a row must be to fill the model."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tuning_data.config import Denoiser, UL2Config
from tuning_data.errors import ConfigError

# Whole words and an unmaskable token move span edges after the lengths are set, so rows leave this share free.
_SLACK = 0.03


@dataclass(frozen=True)
class Limits:
    """With `total`, input and target share one row, as in a decoder-only model."""

    sentinels: int
    inputs: float = np.inf
    targets: float = np.inf
    total: float = np.inf

    @classmethod
    def of(cls, config: UL2Config, sentinels: int, max_length: int | None, *, encoder_decoder: bool) -> "Limits":
        longest = max_length or np.inf
        return cls(sentinels, longest, config.max_target_length or longest, np.inf if encoder_decoder else longest)


class Objective:
    """A denoiser, with its span lengths tabulated."""

    def __init__(self, denoiser: Denoiser, prefix: Sequence[int]) -> None:
        self.denoiser, self.prefix = denoiser, prefix
        self.min_span, self.max_span = denoiser.min_span, denoiser.max_span or 2**30
        self.mean_span = denoiser.mean_span
        self.span_lengths = np.arange(self.min_span, (denoiser.max_span or int(20 * self.mean_span)) + 1)
        above = self.span_lengths - self.min_span
        if denoiser.spans == "normal":
            chances = np.exp(-((self.span_lengths - self.mean_span) ** 2) / (2 * self.mean_span))
        elif denoiser.spans == "uniform":
            chances = np.ones(len(above))
        else:
            chances = (1 - 1 / (self.mean_span - self.min_span + 1)) ** above
        chances = chances * self.span_lengths**denoiser.favor_long
        self.cumulative_chances = np.cumsum(chances) / chances.sum()
        if denoiser.spans == "uniform" or denoiser.favor_long:
            self.mean_span = float(np.average(self.span_lengths, weights=chances))

    @property
    def rate_range(self) -> tuple[float, float]:
        """A varying pivot gives shares from 0 to twice the rate, or as far above it as there is room."""
        rate = self.denoiser.rate
        reach = 0 if self.denoiser.pivot == "fixed" else min(rate, 1 - rate)
        return rate - reach, rate + reach

    def counts(self, lengths: np.ndarray, masked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Masked tokens and spans for texts of these lengths, given about how many tokens to mask. T5's rule."""
        most = np.maximum(lengths - 1, 1)
        masked = np.clip(np.rint(masked), 1, most).astype(np.int64)
        if self.denoiser.kind == "s":
            return masked, np.ones_like(masked)
        spans = np.clip(np.rint(masked / self.mean_span), -(-masked // self.max_span), masked // self.min_span)
        spans = np.clip(spans, 1, lengths - masked + 1).astype(np.int64)
        return np.minimum(np.clip(masked, spans * self.min_span, spans * self.max_span), most), spans

    def excess(
        self, lengths: np.ndarray, masked: np.ndarray, spans: np.ndarray, limits: Limits
    ) -> tuple[np.ndarray, np.ndarray]:
        """By how much the input, and the target, are too long. Each ends with EOS."""
        inputs, targets = len(self.prefix) + lengths - masked + spans + 1, masked + spans + 1
        return inputs - limits.inputs, np.maximum(targets - limits.targets, inputs + targets - limits.total)

    def fits(self, lengths: np.ndarray, limits: Limits) -> np.ndarray:
        counts = [self.counts(lengths, lengths * rate) for rate in self.rate_range]
        return np.all([np.maximum(*self.excess(lengths, *each, limits)) <= 0 for each in counts], axis=0)

    def raw_length(self, limits: Limits) -> int:
        """The longest text that fits; 0 if none does."""

        def is_too_long(length: int) -> bool:
            lengths = np.array([length])
            return (
                not self.fits(lengths, limits)[0]
                or self.counts(lengths, lengths * self.denoiser.rate)[1][0] > limits.sentinels
            )

        return bisect_left(range(1, 2**26), True, key=is_too_long)


class Mixture:
    """All the denoisers of a recipe. It draws one for each row, and knows how much text each can take."""

    def __init__(self, config: UL2Config, prefixes: Sequence[Sequence[int]], limits: Limits) -> None:
        self.config, self.limits = config, limits
        self.objectives = [Objective(denoiser, prefix) for denoiser, prefix in zip(config.denoisers, prefixes)]
        self.weights = np.array([denoiser.weight for denoiser in config.denoisers])

    @cached_property
    def raw_lengths(self) -> np.ndarray:
        slack = _SLACK if self.config.whole_words or self.config.never_mask else 0
        lengths = np.array([int(objective.raw_length(self.limits) * (1 - slack)) for objective in self.objectives])
        if lengths.min() < 2:
            raise ConfigError(
                f"Denoiser {lengths.argmin() + 1} has no room for text beside its prefix, a sentinel and EOS. "
                "Raise `max_length` or `ul2.max_target_length`."
            )
        return lengths

    @property
    def mean_length(self) -> float:
        """Of the rows that `draw` gives."""
        return float(np.average(self.raw_lengths, weights=self.weights)) * (1 - self.config.short_share / 2)

    def shortfalls(self) -> list[str]:
        """The denoisers whose rows are shorter than the encoder would take, and why."""
        notes = []
        for number, objective in enumerate(self.objectives, 1):
            limits, length = self.limits, objective.raw_length(self.limits)
            if length < objective.raw_length(Limits(2**31, limits.inputs, total=limits.total)) - 2:
                has_room = objective.fits(np.array([length + 1]), limits)[0]
                cause = f"the tokenizer has {limits.sentinels} sentinels" if has_room else "of `ul2.max_target_length`"
                notes.append(f"denoiser {number} reads {length} tokens, too few to fill the input, because {cause}")
        return notes

    def draw(self, rows: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Each row's length and denoiser."""
        kinds = rng.choice(len(self.objectives), rows, p=self.weights / self.weights.sum()).astype(np.int8)
        sizes = self.raw_lengths[kinds]
        return np.where(rng.random(rows) < self.config.short_share, rng.integers(2, sizes + 1), sizes), kinds

    def draw_enough(self, tokens: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        draws = [self.draw(tokens // int(self.raw_lengths.min()) + 1, rng)]
        while sum(sizes.sum() for sizes, _ in draws) < tokens:
            draws.append(self.draw(len(draws[0][0]), rng))
        sizes, kinds = zip(*draws)
        return np.concatenate(sizes), np.concatenate(kinds)
