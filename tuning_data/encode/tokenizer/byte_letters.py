"""How vocabularies write a byte: a byte-level one as a letter, such as "Ġ" for a space, and others as "<0x20>"."""

import re

from tokenizers.pre_tokenizers import ByteLevel

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def byte_of_letter() -> dict[str, int]:
    """The byte that each letter stands for: its own code, or else one of the remaining bytes, in order."""
    letters = sorted(ByteLevel.alphabet())
    own = {letter: ord(letter) for letter in letters if ord(letter) < 256}
    return own | dict(zip(letters[len(own) :], sorted(set(range(256)) - set(own.values()))))
