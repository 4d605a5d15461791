"""Data whose every token tells its file and line, and what a model was really given of it."""

import contextlib
import io
import json
from collections import Counter, defaultdict
from itertools import groupby
from pathlib import Path

import torch
from transformers import TrainerCallback

from tests.processes import command

FIRST_IDS = {"a": 100, "b": 200}


def two_files(lines=40):
    """A row is made of one id, which is its file's first plus its line. Every seventh line is blank."""
    for name, first in FIRST_IDS.items():
        rows = ({"input_ids": [first + line] * (3 + line % 6)} for line in range(1, lines + 1))
        text = "".join(f"{json.dumps(row) if line % 7 else ''}\n" for line, row in enumerate(rows, 1))
        Path(f"{name}.jsonl").write_text(text)
    return [f"{name}.jsonl" for name in FIRST_IDS]


def name_of(token):
    return next((name for name, first in FIRST_IDS.items() if first < token < first + 100), None)


def place_of(token):
    return f"{name_of(token)}.jsonl:{token % 100}"


def trace(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert (status := command("trace", *words)) == 0, status
    return output.getvalue().splitlines()


class Witness(TrainerCallback):
    """For each step, the inputs of its training passes; and each dataset's losses, from logits that it makes itself."""

    def __init__(self, trainer, *, scores=True, loss=None):
        self.inputs, self.losses = defaultdict(list), defaultdict(lambda: defaultdict(list))
        self._trainer, self._scores = trainer, scores
        self._loss = loss or (lambda *pair: torch.nn.functional.cross_entropy(*pair, reduction="none"))
        self._in_step = False
        trainer.add_callback(self)
        trainer.model.register_forward_pre_hook(torch.compiler.disable(self._see), with_kwargs=True)

    def on_step_begin(self, *_, **__):
        self._in_step = True

    def on_step_end(self, *_, **__):
        self._in_step = False

    def places(self, step):
        """Of the rows of `two_files`, one for each run of an id."""
        lines = (line for inputs in self.inputs[step] for line in inputs["input_ids"].tolist())
        return [place_of(token) for line in lines for token, _ in groupby(line) if name_of(token)]

    def entry(self, steps):
        """What a log entry after these steps should have."""
        return mean_losses(self.losses[step] for step in steps)

    def _see(self, model, args, inputs):
        if not (self._in_step and torch.is_grad_enabled()):
            return
        step, inputs = self._trainer.state.global_step + 1, dict(zip(["input_ids"], args)) | inputs
        self.inputs[step].append(inputs)
        if self._scores:
            self._score(model, inputs, self.losses[step])

    @torch.no_grad()
    def _score(self, model, inputs, losses):
        given = {name: value for name, value in inputs.items() if name not in ("fused_lm_head", "num_items_in_batch")}
        logits = model.forward(**given).logits.float()
        labels = inputs.get(
            "labels", inputs["input_ids"].masked_fill(inputs.get("attention_mask", torch.tensor(1)) == 0, -100)
        )
        if not model.config.is_encoder_decoder:
            logits, labels = logits[:, :-1], labels[:, 1:]
        for ids, line_logits, line in zip(inputs["input_ids"].tolist(), logits, labels):
            of_line = Counter(filter(None, map(name_of, ids + line.tolist()))).most_common(1)  # for sentinels and EOS
            for label, loss in zip(line.tolist(), self._loss(line_logits, line).tolist()):
                if label != -100:
                    losses[name_of(label) or (of_line[0][0] if of_line else None)].append(loss)


def mean_losses(parts):
    losses = defaultdict(list)
    for part in parts:
        for name, own in part.items():
            losses[f"loss/{name}"] += own
    return {key: sum(own) / len(own) for key, own in losses.items()}


def logged_losses(history):
    """By the step of each entry that has the trainer's loss. No other entry may have ours."""
    ours = [(entry, {key: value for key, value in entry.items() if key.startswith("loss/")}) for entry in history]
    assert not any(own for entry, own in ours if "loss" not in entry)
    return {entry["step"]: own for entry, own in ours if "loss" in entry}
