"""A recipe's `tokenizer` section: applying it to a tokenizer and a model, and checking that it was applied."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from tuning_data.compat import load_recipe
from tuning_data.config import DataConfig
from tuning_data.config.dataset import CHATML
from tuning_data.config.recipe import Recipe
from tuning_data.config.stages import support_of
from tuning_data.config.tokenizer import TokenizerConfig
from tuning_data.encode.chat.template_setting import CHATML_TOKENS
from tuning_data.errors import ConfigError, show, suggest
from tuning_data.ranks import is_main_process
from tuning_data.settle import with_template_chosen

logger = logging.getLogger(__name__)


def apply_tokenizer(
    recipe: DataConfig | Mapping[str, Any] | str | os.PathLike[str],
    tokenizer: Any,
    model: Any = None,
    peft_config: Any = None,
) -> None:
    """Give `tokenizer` the tokens that the recipe's `tokenizer` section names, and `model` embeddings for them.

    >>> recipe = {"tokenizer": {"add_tokens": ["<|note|>"]}, "data": {"datasets": ["recipes/data/support.jsonl"]}}
    >>> apply_tokenizer(recipe, tokenizer, model)
    >>> tokenizer.tokenize("<|note|>"), model.get_input_embeddings().num_embeddings >= len(tokenizer)
    (['<|note|>'], True)
    >>> data = DataModule(recipe, tokenizer)

    `recipe` is whatever `DataModule` takes. With `peft_config`, a `LoraConfig` that is yet to be applied, the adapter
    trains and saves those embeddings. All three are changed in place.
    """
    loaded = load_recipe(recipe)
    check_kind(tokenizer)
    _check_origin(loaded.tokenizer, tokenizer)
    add_tokens(loaded, tokenizer)
    if model is not None:
        fit_model(loaded, tokenizer, model, peft_config)


def add_tokens(recipe: Recipe, tokenizer: Any) -> None:
    from tokenizers import AddedToken

    _set_languages(recipe.tokenizer, tokenizer)
    if not (named := named_tokens(recipe, tokenizer)):
        return
    size, known, roles = len(tokenizer), tokenizer.get_added_vocab(), recipe.tokenizer.special_tokens
    special = {*roles.values(), *_chatml_tokens(recipe, tokenizer)}
    ordinary = [token for token in named if token in special and token not in known and token in tokenizer.get_vocab()]
    if ordinary and is_main_process():
        logger.warning(
            "Ordinary tokens become special: %s. Text is now split wherever it holds one, which changes its ids. "
            "To keep them, name a token that is special already, or a new one.",
            show(ordinary),
        )
    # Adding a known token again would reset how it treats the spaces around it, and so change ids.
    # A normalized token would be matched only after a space by SentencePiece tokenizers.
    tokenizer.add_tokens(
        [AddedToken(token, normalized=False, special=token in special) for token in named if token not in known]
    )
    for role, token in roles.items():
        setattr(tokenizer, role, token)
    if len(tokenizer) > size and is_main_process():
        new = tokenizer.convert_ids_to_tokens(list(range(size, len(tokenizer))))
        logger.warning("Added to the vocabulary: %s.", show(new))


def _set_languages(wanted: TokenizerConfig, tokenizer: Any) -> None:
    for side, code in wanted.languages.items():
        if not hasattr(tokenizer, side):
            raise ConfigError(f"tokenizer.{side}: {type(tokenizer).__name__} has no language codes. Remove it.")
        codes = getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_added_vocab()
        if code not in codes:
            raise ConfigError(f"tokenizer.{side}: there is no language {show(code)}. {suggest(code, codes)}")
        setattr(tokenizer, side, code)
        tokenizer.init_kwargs[side] = code  # which is what it saves


def fit_model(recipe: Recipe, tokenizer: Any, model: Any, peft_config: Any) -> None:
    """For a tokenizer that has the recipe's tokens already."""
    from tuning_data.adapters.embeddings import embedding_count, grow_embeddings, train_embeddings

    # Some tokenizers have a token that their own model lacks, and that no row holds.
    named = tokenizer.convert_tokens_to_ids(named_tokens(recipe, tokenizer))
    if recipe.tokenizer.name_or_path or max(named, default=0) >= embedding_count(model):
        grow_embeddings(model, len(tokenizer))
    if peft_config is None:
        return
    ids = tokenizer.convert_tokens_to_ids([*recipe.tokenizer.add_tokens, *_chatml_tokens(recipe, tokenizer)])
    # Configs often repeat the model's own BOS and EOS, which have nothing to learn. Nor has a pad token.
    for role in recipe.tokenizer.special_tokens.keys() - {"pad_token"}:
        own, wanted = getattr(model.config.get_text_config(), f"{role}_id", None), getattr(tokenizer, f"{role}_id")
        ids += [] if wanted in (own if isinstance(own, list) else [own]) else [wanted]
    train_embeddings(model, peft_config, ids)


def named_tokens(recipe: Recipe, tokenizer: Any) -> list[str]:
    section = recipe.tokenizer
    return list(
        dict.fromkeys([*section.add_tokens, *_chatml_tokens(recipe, tokenizer), *section.special_tokens.values()])
    )


def _chatml_tokens(recipe: Recipe, tokenizer: Any) -> tuple[str, ...]:
    """`chat_template: chatml` brings its own, to the stages that render conversations."""
    if not support_of(recipe.data.stage).reads_conversations:
        return ()
    config = with_template_chosen(recipe.data, has_own_template=bool(tokenizer.chat_template))
    sections = config, *config.datasets, *config.eval_datasets
    return CHATML_TOKENS if any(section.chat_template == CHATML for section in sections) else ()


def check_kind(tokenizer: Any) -> None:
    if type(tokenizer).__name__ == "MistralCommonBackend":
        raise ConfigError(
            "This tokenizer wraps `mistral-common`, which has no chat template to mask by. "
            "Load it with `AutoTokenizer.from_pretrained(name, mistral_format=False)`."
        )
    if not hasattr(tokenizer, "added_tokens_decoder"):
        raise ConfigError(
            f"Pass a Transformers tokenizer, as from `AutoTokenizer.from_pretrained`, not {show(tokenizer)}."
        )


def check_applied(wanted: TokenizerConfig, tokenizer: Any) -> None:
    _check_origin(wanted, tokenizer)
    faults = [f"it lacks {show(token)}" for token in wanted.add_tokens if token not in tokenizer.get_added_vocab()]
    for role, token in (wanted.special_tokens | wanted.languages).items():
        if (own := getattr(tokenizer, role, None)) != token:
            faults.append(f"its {role} is {show(own)}, not {show(token)}")
    if faults:
        raise ConfigError(
            f"The tokenizer does not match the recipe's `tokenizer` section: {'; '.join(faults[:5])}. "
            "Call `tuning_data.apply_tokenizer(recipe, tokenizer, model)` first."
        )


def _check_origin(wanted: TokenizerConfig, tokenizer: Any) -> None:
    """A copy under another name will do, so the vocabularies are compared."""
    name = wanted.name_or_path
    if name in (None, tokenizer.name_or_path):
        return
    from transformers import AutoTokenizer

    try:
        named = AutoTokenizer.from_pretrained(name, trust_remote_code=False, mistral_format=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"tokenizer.name_or_path: cannot load {name}. Check the name or folder.") from error
    if not named.get_vocab().items() <= tokenizer.get_vocab().items():
        raise ConfigError(
            f"The tokenizer is not the recipe's `tokenizer.name_or_path`. Load it from {name}, or remove that key."
        )
