"""Makes the trained model stop at the tokens that end its replies."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from transformers import TrainerCallback

from tuning_data.adapters.models import unwrapped
from tuning_data.encode.chat.turn_tokens import TurnTokens
from tuning_data.errors import show
from tuning_data.store.block import IGNORE
from tuning_data.store.ragged import offsets_of

logger = logging.getLogger(__name__)

# What each model stopped at before we changed it, for a second trainer that is built on the same model.
_OWN_STOPS: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()


@dataclass
class ReplyTokens:
    """The ids of the added tokens that the model is taught to write."""

    stops: list[int] = field(default_factory=list)  # all that end a reply
    end_of_turn: int | None = None  # the one that usually does
    trained: set[int] = field(default_factory=set)
    context: set[int] = field(default_factory=set)  # the template's tokens, which the model must at least read


def reply_tokens(
    tokenizer: Any, templates: list[TurnTokens], sample: Sequence[Mapping[str, Any]], limits: set[int]
) -> ReplyTokens:
    """The templates tell how conversations end. A sample of rows tells if there are any, and how other rows end.

    A document whose length is one of the `limits` may have been cut, so its last token says nothing.
    """
    added = {token: index for token, index in tokenizer.get_added_vocab().items() if token.strip()}
    template_ends = [added[token] for template in templates for token in template.reply_ends]
    is_added = np.zeros(len(tokenizer), bool)
    is_added[list(added.values())] = True
    ends, within, trained = Counter[int](), set[int](), set[int]()
    for reply, is_whole in _replies(sample, limits):
        while len(reply) > 1 and not is_added[reply[-1]] and tokenizer.decode(reply[-1:]).isspace():
            reply = reply[:-1]
        trained.update(reply[is_added[reply]].tolist())
        # Formatted text gets an EOS after its own last token.
        body = reply[:-2] if reply[-1] == tokenizer.eos_token_id else reply[:-1]
        within.update(body[is_added[body]].tolist())
        if is_whole and is_added[reply[-1]]:
            ends[int(reply[-1])] += 1
    if any(isinstance(row.get("prompt"), list) for row in sample):  # conversations, for a trainer that tokenizes
        trained.update(template_ends[:1])
    sample_ends = [index for index, _ in ends.most_common() if index not in within]
    stops = list(dict.fromkeys(template_ends + sample_ends))
    context = {added[token] for template in templates for token in template.control}
    return ReplyTokens(stops, next((index for index in stops if index in trained), None), trained, context)


def _replies(rows: Iterable[Mapping[str, Any]], limits: set[int]) -> Iterator[tuple[np.ndarray, bool]]:
    """Each run of trained tokens, and whether it is known to be whole."""
    for row in rows:
        if "labels" not in row:
            continue
        for start, stop in pairwise(offsets_of(row.get("seq_lengths", [len(row["labels"])]))):
            labels = row["labels"][start:stop]
            edges = np.flatnonzero(np.diff(labels != IGNORE, prepend=False, append=False))
            for first, last in edges.reshape(-1, 2):
                yield labels[first:last], last < len(labels) or len(labels) not in limits


class StopTokenCallback(TrainerCallback):
    """Puts the stop tokens in the generation config, of a model that the trainer loads or wraps too, and saves it."""

    def __init__(self, tokens: ReplyTokens, processing_class: Any) -> None:
        self._tokens, self._processing_class = tokens, processing_class
        self._tokenizer = getattr(processing_class, "tokenizer", processing_class)
        self._old_eos = self._tokenizer.eos_token_id

    def apply(self, model: Any, args: Any) -> None:
        inner, tokens = unwrapped(model), self._tokens
        if inner is None or not inner.can_generate():
            return
        known = inner.generation_config.eos_token_id
        known = [known] if isinstance(known, int) else list(known or ())
        own = _OWN_STOPS.setdefault(inner, known)
        if tokens.end_of_turn not in (None, *own) and not getattr(args, "eos_token", None):
            set_eos_token(self._processing_class, self._tokenizer.convert_ids_to_tokens(tokens.end_of_turn))
        if new := [index for index in tokens.stops if index not in known]:
            stops = [self._tokenizer.eos_token_id, *known, self._old_eos, *new]
            inner.generation_config.eos_token_id = [index for index in dict.fromkeys(stops) if index is not None]
            if args.process_index == 0:
                names = show(self._tokenizer.convert_ids_to_tokens(new))
                logger.warning(
                    "The model now stops at %s too, and is saved with the EOS %r.", names, self._tokenizer.eos_token
                )

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self.apply(model, args)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self.apply(model, args)  # `model_init` may have made it again
        _save_beside_adapter(model, args, Path(args.output_dir))

    def on_save(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        _save_beside_adapter(model, args, Path(args.output_dir, f"checkpoint-{state.global_step}"))


def _save_beside_adapter(model: Any, args: Any, folder: Path) -> None:
    """PEFT saves no generation config."""
    inner = unwrapped(model)
    if hasattr(model, "peft_config") and inner and inner.can_generate() and args.should_save and folder.is_dir():
        inner.generation_config.to_json_file(folder / "generation_config.json")


def set_eos_token(processing_class: Any, token: str) -> None:
    """A template that writes `eos_token` goes on writing the old one, as it did in the rows that were trained."""
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    old, tokenizer.eos_token = tokenizer.eos_token, token
    if old in (None, token):
        return

    def pinned(template: str) -> str:
        setting = f"{{% set eos_token = {json.dumps(old, ensure_ascii=False)} %}}\n"
        return setting + template if "eos_token" in template else template

    templates = processing_class.chat_template
    if isinstance(templates, dict):
        processing_class.chat_template = {name: pinned(template) for name, template in templates.items()}
    elif templates:
        processing_class.chat_template = pinned(templates)
