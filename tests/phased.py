"""A recipe with two phases, whose rows tell by their first id which dataset they are from."""

from tests.samples import numbered

FIRST_OF_MATH = 300
DATASETS = [
    {"name": "web", "path": numbered(280, first=10)},
    {"name": "math", "path": numbered(110, first=FIRST_OF_MATH)},
]
PHASES = [{"size": 160, "weights": {"web": 9, "math": 1}}, {"size": 40, "weights": {"web": 1, "math": 3}}]
PHASED = {"datasets": DATASETS, "phases": PHASES}
KINDS_OF_DATA = {
    "indexed": {},
    "saved": {"tokenized_path": "saved"},
    "streamed": {"streaming": True, "buffer_size": 64},
    "saved and streamed": {"streaming": True, "tokenized_path": "saved"},
}


def math_in(ids):
    return sum(first >= FIRST_OF_MATH for first in ids)


def check_phases(ids):
    assert (math_in(ids[:160]), math_in(ids[160:200]), len(set(ids[:200]))) == (16, 30, 200)
