"""The embeddings of single tokens: making room for new ones, training them under LoRA, and spotting untrained ones."""

import logging
from collections.abc import Collection
from typing import Any

import torch
from peft.tuners.tuners_utils import check_target_module_exists
from transformers import TrainerCallback

from tuning_data.adapters.models import is_whole, unwrapped
from tuning_data.adapters.stop_tokens import ReplyTokens
from tuning_data.errors import ConfigError, show

logger = logging.getLogger(__name__)

# As a share of a usual row's distance from the mean. The turn tokens of SmolLM2's base models lie 0.02 to 0.07 from
# another row, and those of its instruction-tuned models 0.14 to 0.2.
_ALIKE = 0.1
_ROWS_AT_ONCE = 8192


def embedding_count(model: Any) -> int:
    """As the layer declares it: its weights may be sharded, and PEFT may have wrapped it."""
    layers = [each for each in model.get_input_embeddings().modules() if hasattr(each, "num_embeddings")]
    return layers[0].num_embeddings if layers else model.config.get_text_config().vocab_size


def grow_embeddings(model: Any, size: int) -> None:
    """Many models have spare rows, which stay."""
    if size > embedding_count(model):
        model.resize_token_embeddings(size)


def train_embeddings(model: Any, peft_config: Any, ids: Collection[int]) -> None:
    """Have the adapter train these rows of the input and the output layer, unless it trains all of a layer's rows."""
    if not ids:
        return
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    names = [next(name for name, each in model.named_modules() if each is layer) for layer in layers if layer]
    targets = [name for name in names if peft_config.target_modules and check_target_module_exists(peft_config, name)]
    in_part = [name for name in names if not name.endswith((*targets, *(peft_config.modules_to_save or ())))]
    if len(names) == 2 and getattr(model.config, "tie_word_embeddings", False):
        if targets:
            raise ConfigError(
                f"LoRA on {targets[0]} would leave the layer that is tied to it unable to learn new tokens. "
                "Remove it from the LoRA targets; the new tokens' embeddings are trained without it."
            )
        # PEFT has one of the two layers follow the other.
        if len(in_part) == 1:
            peft_config.ensure_weight_tying = True
        in_part = names[:1] if in_part == names else []
    rows = peft_config.trainable_token_indices or {}
    rows = dict(rows) if isinstance(rows, dict) else {names[0]: rows}
    for name in in_part:
        key = next((key for key in rows if name.endswith(key)), name)
        rows[key] = sorted({*rows.get(key, ()), *ids})
    peft_config.trainable_token_indices = rows or None


class EmbeddingsCallback(TrainerCallback):
    """Sees to the embeddings once the trainer has loaded the model and added its adapter."""

    def __init__(self, tokenizer: Any, named_tokens: list[str], replies: ReplyTokens) -> None:
        """`named_tokens` are those that the recipe asks for."""
        ids = tokenizer.get_added_vocab()
        self._needed = replies.trained | {ids[token] for token in named_tokens if token in ids}
        self._trained = replies.trained | self._needed - {tokenizer.pad_token_id}
        self._tokenizer, self._context = tokenizer, replies.context
        self._checked: int | None = None

    def check(self, model: Any, args: Any) -> None:
        inner = unwrapped(model)
        if inner is None or not self._needed or self._checked == id(model):
            return
        self._checked, count = id(model), embedding_count(inner)
        if missing := [index for index in sorted(self._needed) if index >= count]:
            raise ConfigError(
                f"The model has no embeddings for {show(self._tokenizer.convert_ids_to_tokens(missing))}. Load it, and "
                "call `tuning_data.apply_tokenizer(recipe, tokenizer, model)` or its `resize_token_embeddings`."
            )
        if inner.can_generate() and args.process_index == 0:
            context = {index for index in self._context if index < count}
            _warn_of_frozen_embeddings(inner, self._tokenizer, self._trained, context)

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        self.check(model, args)
        for layer in model.modules():
            if hasattr(layer, "token_adapter"):
                _suit_to_trl(layer)


def _suit_to_trl(layer: Any) -> None:
    """For PEFT's wrapper of a layer in which single tokens are trained."""
    # TRL's losses read the output layer's `bias`, which the wrapper does not pass on.
    vars(layer)["bias"] = getattr(layer.original_module, "bias", None)
    # TRL copies a trained adapter as its reference model, and misses these rows.
    if "ref" in (rows := layer.token_adapter.trainable_tokens_delta):
        rows["ref"].data.copy_(rows["default"].data)


def _warn_of_frozen_embeddings(model: Any, tokenizer: Any, trained: set[int], context: set[int]) -> None:
    """A frozen row that was never trained cannot be told from its like, so the model cannot learn to write it."""
    untrained: set[int] = set()
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        if frozen := _frozen_rows(layer, trained | context):
            if not is_whole(layer):
                logger.warning("The embeddings are frozen and sharded, so they were not checked for untrained tokens.")
                return
            untrained |= _never_trained(layer.weight.detach(), sorted(frozen))
    if untrained & trained:
        tokens = show(tokenizer.convert_ids_to_tokens(sorted(untrained)))
        logger.warning(
            "The embeddings of %s are frozen and look as if they were never trained, so the model may not learn to "
            "write these tokens, or to stop. A new adapter trains them if they are under `tokenizer.add_tokens`; from "
            "Python, also pass the `LoraConfig` to `apply_tokenizer`, or set its `trainable_token_indices=%s`. "
            "An adapter that exists must be merged first, with `tuning-data merge`.",
            tokens,
            sorted(untrained),
        )


def _frozen_rows(layer: Any, ids: set[int]) -> set[int]:
    if adapter := getattr(layer, "token_adapter", None):  # PEFT's `trainable_token_indices`
        return ids.difference(*adapter.token_indices.values())
    return set() if any(weights.requires_grad for weights in layer.parameters()) else ids


def _never_trained(weights: torch.Tensor, ids: list[int]) -> set[int]:
    """Pre-training moves all unused rows alike or leaves them near zero, and resizing starts new ones at the mean."""
    parts, rows = weights.split(_ROWS_AT_ONCE), weights[ids].float()
    mean = torch.stack([part.float().sum(0) for part in parts]).sum(0) / len(weights)
    usual = torch.cat([(part.float() - mean).norm(dim=1) for part in parts]).median()
    distances = torch.cat([torch.cdist(rows, part.float()) for part in (*parts, mean[None], 0 * mean[None])], dim=1)
    distances[range(len(ids)), ids] = torch.inf
    return {index for index, nearest in zip(ids, distances.min(dim=1).values) if nearest < _ALIKE * usual}
