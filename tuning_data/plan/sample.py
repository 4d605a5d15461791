"""Seeded choices of rows. Those that split data go by content, so that equal rows stay together."""

from dataclasses import dataclass

import numpy as np
import xxhash


def generator(seed: int, *purpose: object) -> np.random.Generator:
    """Independent for each purpose, as `seed + n` would not be."""
    return np.random.default_rng([seed, xxhash.xxh3_64_intdigest(repr(purpose).encode())])


def scramble(values: np.ndarray) -> np.ndarray:
    """A bijection of 64-bit integers that looks random (the output function of SplitMix64)."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


@dataclass(frozen=True)
class Lottery:
    """Gives each content key a fixed ticket from 0 to 1."""

    salt: int

    @classmethod
    def of(cls, seed: int, purpose: str) -> "Lottery":
        return cls(int(generator(seed, purpose).integers(2**63)))

    def tickets(self, keys: np.ndarray) -> np.ndarray:
        return (scramble(keys ^ np.uint64(self.salt)) >> np.uint64(11)) / 2**53


@dataclass(frozen=True)
class KeyFilter:
    """Chooses rows one at a time, where there is no whole dataset to choose from."""

    lottery: Lottery
    share: float
    held_out: frozenset[int] = frozenset()

    def __call__(self, key: int) -> bool:
        if key in self.held_out:
            return False
        return self.share >= 1 or self.lottery.tickets(np.array([key], np.uint64))[0] < self.share


def held_out(keys: np.ndarray, size: float, lottery: Lottery) -> np.ndarray:
    """A mask of `size` rows (below 1, that fraction). The lowest tickets win, so new rows displace few old ones."""
    wanted = int(size) if size >= 1 else max(round(size * len(keys)), 1)
    contents, copies = np.unique(keys, return_counts=True)
    order = np.argsort(lottery.tickets(contents))
    whole = int(np.searchsorted(np.cumsum(copies[order]), wanted, "right"))
    winners = order[:whole].tolist()
    missing = wanted - int(copies[order[:whole]].sum())
    for content in order[whole:][copies[order[whole:]] <= missing]:  # pass over sets of copies that would overshoot
        if not missing:
            break
        if copies[content] <= missing:
            winners.append(content)
            missing -= copies[content]
    return np.isin(keys, contents[winners or order[:1]])


def repeated(keys: np.ndarray) -> np.ndarray:
    """A mask of the rows whose content an earlier row has."""
    mask = np.ones(len(keys), bool)
    mask[np.unique(keys, return_index=True)[1]] = False
    return mask


def draw(size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` of `size` positions, in order. Past `size`, all of them in each round before any comes again."""
    rounds, rest = divmod(count, size)
    return np.concatenate([np.tile(np.arange(size), rounds), np.sort(rng.permutation(size)[:rest])])
