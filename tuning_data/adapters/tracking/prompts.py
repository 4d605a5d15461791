"""Which prompts a forward pass of GRPO or RLOO was given.

Their loader gives all the prompts whose replies are generated together, again for each pass that trains on some of
those replies. The trainer shuffles the replies among these passes, which may belong to several steps.
"""

from collections import deque
from typing import Any

from tuning_data.adapters.tracking.contents import Contents
from tuning_data.store.block import IGNORE
from tuning_data.store.origin_column import Origin
from tuning_data.store.track_folder import Held, marked


class PromptFinder:
    """Knows a line by its prompt's ids. Rows that have the same prompt take turns."""

    def __init__(self, trainer: Any) -> None:
        self._tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        self._options = {
            "tools": getattr(trainer, "tools", None) or None,
            "chat_template": getattr(trainer, "chat_template", None) or trainer.processing_class.chat_template,
            **(getattr(trainer.args, "chat_template_kwargs", None) or {}),
        }
        self._generation: Contents | None = None
        self._by_ids: dict[tuple[int, ...], deque[list[Origin]]] = {}

    def held_by(self, inputs: dict[str, Any], generation: Contents) -> list[Held] | None:
        """Each prompt with its reply. None if the trainer has changed a prompt, as an environment does."""
        if not inputs.keys() >= {"input_ids", "attention_mask", "labels"}:
            return None
        if not (self._generation and is_repeat(generation, self._generation)):
            self._learn(generation)
        held = []
        for ids, mask, labels in zip(
            *(inputs[name].cpu().numpy() for name in ("input_ids", "attention_mask", "labels"))
        ):
            ids, is_reply = ids[mask > 0], labels[mask > 0] != IGNORE
            if not (rows := self._by_ids.get(tuple(ids[~is_reply].tolist()))):
                return None
            held.append(Held(rows[0], {"": marked(ids, is_reply)}))
            rows.rotate(-1)
        return held

    def _learn(self, generation: Contents) -> None:
        self._generation, self._by_ids = generation, {}
        previous, ids = None, tuple[int, ...]()
        for prompt, each in zip(generation.prompts, generation.held):
            if prompt != previous:  # each comes once for each of its replies
                previous, ids = prompt, self._ids_of(prompt)
            self._by_ids.setdefault(ids, deque()).append(each.origins)

    def _ids_of(self, prompt: Any) -> tuple[int, ...]:
        if isinstance(prompt, str):
            return tuple(self._tokenizer(prompt)["input_ids"])
        encoded = self._tokenizer.apply_chat_template(prompt, add_generation_prompt=True, **self._options)
        return tuple(encoded["input_ids"])


def is_repeat(generation: Contents, earlier: Contents) -> bool:
    is_same_place = [each.origins for each in generation.held] == [each.origins for each in earlier.held]
    return is_same_place and generation.prompts == earlier.prompts
