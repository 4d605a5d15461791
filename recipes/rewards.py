"""A reward function for `grpo.yaml`. The data's `answer` column arrives by name."""

import re


def contains_answer(completions: list[list[dict[str, str]]], answer: list[str], **_: object) -> list[float]:
    return [float(right in re.findall(r"\d+", reply[-1]["content"])) for reply, right in zip(completions, answer)]
