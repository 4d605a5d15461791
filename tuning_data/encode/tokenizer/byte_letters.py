"""A byte-level vocabulary writes each byte as one printable letter, such as "Ġ" for a space."""

from tokenizers.pre_tokenizers import ByteLevel


def byte_of_letter() -> dict[str, int]:
    """The byte that each letter stands for: its own code, or else one of the remaining bytes, in order."""
    letters = sorted(ByteLevel.alphabet())
    own = {letter: ord(letter) for letter in letters if ord(letter) < 256}
    return own | dict(zip(letters[len(own) :], sorted(set(range(256)) - set(own.values()))))
