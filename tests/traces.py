"""Agent traces, and what exact training of them is by the template alone."""

import random

from tests.samples import reply, sentence, user

SYSTEM = {"role": "system", "content": sentence(random.Random(0), 40, 40)}


def trace(seed, questions=3, system=SYSTEM):
    """Each question has up to two reasoned calls, and then an answer. The first has at least one."""
    rng, messages = random.Random(seed), [system]
    for question in range(questions):
        messages.append(user(sentence(rng, 6)))
        for _ in range(rng.randint(question == 0, 2)):
            call = {"type": "function", "function": {"name": "find", "arguments": {"word": sentence(rng, 1, 1)}}}
            messages.append(reply("", reasoning_content=sentence(rng), tool_calls=[call]))
            messages.append({"role": "tool", "content": sentence(rng)})
        messages.append(reply(sentence(rng), reasoning_content=sentence(rng)))
    return {"messages": messages}


def traces(count, **options):
    return [trace(seed, **options) for seed in range(count)]


def lessons(documents):
    """For each trained token, all the ids up to and including it. Equal lessons are equal training."""
    return sorted(
        tuple(ids[: at + 1]) for ids, labels in documents for at, label in enumerate(labels) if at and label != -100
    )


def distinct_prefixes(documents):
    return len({tuple(ids[: at + 1]) for ids, _ in documents for at in range(len(ids))})
