"""Randomness as a function of the seed and a purpose. Checkpoints count on these values never changing."""

from dataclasses import dataclass

import numpy as np
import xxhash


class Literally(str):
    """A purpose that is hashed as written, without the quotes of a string's `repr`."""

    def __repr__(self) -> str:
        return str(self)


def generator(seed: int, *purpose: str | int | None) -> np.random.Generator:
    """Independent for each purpose, as `seed + n` would not be."""
    return np.random.default_rng([seed, xxhash.xxh3_64_intdigest(repr(purpose).encode())])


def scramble(values: np.ndarray) -> np.ndarray:
    """A bijection of 64-bit integers that looks random (the output function of SplitMix64)."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


@dataclass(frozen=True)
class HashSampler:
    """Maps a row's hash to a seeded number in [0, 1), so that duplicates land in the same split."""

    salt: int

    @classmethod
    def of(cls, seed: int, purpose: str) -> "HashSampler":
        return cls(int(generator(seed, purpose).integers(2**63)))

    def numbers(self, keys: np.ndarray) -> np.ndarray:
        return (scramble(keys ^ np.uint64(self.salt)) >> np.uint64(11)) / 2**53
