"""Loading a recipe's model, with its adapter if it has one; and merging the two."""

import copy
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from peft import PeftConfig, PeftModel, get_peft_model
from transformers.trainer_utils import align_special_tokens

from tuning_data.adapters.embeddings import embedding_count, grow_embeddings
from tuning_data.adapters.stock_trainers import StockTrainer
from tuning_data.cli.loading import (
    ADAPTER,
    REFERENCE_RECORD,
    hub_options,
    loading,
    model_alone,
    model_config,
    takes_media,
    tokenizer_and_processor,
    with_base_model,
)
from tuning_data.config.recipe import Recipe
from tuning_data.errors import ConfigError, show
from tuning_data.store.disk import writing
from tuning_data.store.tokenized_path import is_vacant
from tuning_data.vocabulary import fit_model

_MERGE_FIRST = "Run `tuning-data merge {} FOLDER`, and name that folder as the model."


def trainable_config(recipe: Recipe) -> Any:
    config = model_config(recipe)
    if config is None:
        raise ConfigError(f"{recipe.model['model_name_or_path']} has no config.json, so it holds no model to train.")
    return config


class ModelSource:
    """The model that a recipe trains. What is wrong with it is refused on creation, before data or weights are read."""

    def __init__(
        self, recipe: Recipe, config: Any, trainer: StockTrainer, options: Any, args: Any, tokenizer: Any
    ) -> None:
        self._recipe, self._config, self._args, self._tokenizer = recipe, config, args, tokenizer
        self._trainer, self._adapter = trainer, recipe.model.get(ADAPTER)
        self._options = _loading_options(recipe, options, args)
        if getattr(args, "model_init_kwargs", None) is not None:
            args.model_init_kwargs = None  # they are used here, and trainers object to them beside a loaded model
        self._lora = None if self._adapter else trl.get_peft_config(options)
        if self._adapter:
            _check_adapter(recipe, trainer, tokenizer)

    def load(self) -> tuple[Any, dict[str, Any]]:
        """The model, and the arguments that go with it to the trainer."""
        args, lora, trainer = self._args, self._lora, self._trainer
        if self._adapter:
            return _with_adapter(self._base(), self._adapter, len(self._tokenizer)), {}
        model = self._fitted(lora)
        if lora:
            lora.revision = self._options["revision"]
            return (model, {"peft_config": lora}) if trainer.is_of_trl else (get_peft_model(model, lora), {})
        # TRL would load a reference model by name, without the new tokens or the revision.
        if trainer.has_reference_model and not args.precompute_ref_log_probs:
            return model, {"ref_model": self._fitted(None)}
        if trainer.generates and args.beta:
            if embedding_count(model) > self._config.get_text_config().vocab_size:
                raise ConfigError(
                    "This trainer loads its own reference model, which would lack the new tokens. "
                    "Set `beta: 0` or `model.use_peft: true`, or add the tokens in an earlier stage."
                )
            args.model_init_kwargs = self._options
        return model, {}

    def load_to_evaluate(self, reference: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        """As `load`, with no new weights to train. `reference` is the `model` section of DPO's reference model."""
        args, size = self._args, len(self._tokenizer)
        if self._adapter:
            model = _with_adapter(self._base(), self._adapter, size)
        else:
            model = self._fitted(None)
            if self._lora:  # it starts out changing nothing, and trainers refuse a quantized model without one
                model = get_peft_model(model, self._lora)
        if self._trainer.generates:
            args.beta = 0.0  # rewards need no reference model
        if not self._trainer.has_reference_model:
            return model, {}
        args.per_device_train_batch_size = 2  # KTO refuses 1
        # This keeps TRL from loading a second copy where none is compared with.
        args.precompute_ref_log_probs, args.sync_ref_model = reference is None, False
        if reference is None:
            return model, {}
        is_under_adapter = self._adapter and ADAPTER not in reference
        if is_under_adapter and _is_same(reference["model_name_or_path"], self._recipe.model["model_name_or_path"]):
            return model, {}
        options = self._options | {"revision": reference.get("model_revision")}
        other = _load_base(model_alone(reference), self._config, self._trainer.peft_task, options)
        if ADAPTER in reference:
            other = _with_adapter(other, reference[ADAPTER], size).merge_and_unload()
        fit_model(self._recipe, self._tokenizer, other, None)
        return model, {"ref_model": other}

    def without_weights(self) -> Any:
        """For what can be tried before the data is prepared."""
        options = {name: self._options[name] for name in ("attn_implementation", "trust_remote_code")}
        with torch.device("meta"), loading("config", self._recipe.model["model_name_or_path"]):
            return _auto_class(self._config, self._trainer.peft_task).from_config(
                copy.deepcopy(self._config), **options
            )

    def _base(self) -> Any:
        return _load_base(self._recipe, self._config, self._trainer.peft_task, self._options)

    def _fitted(self, lora: Any) -> Any:
        model = self._base()
        fit_model(self._recipe, self._tokenizer, model, lora)
        return model


def _is_same(name: str, other: str) -> bool:
    return Path(name).resolve() == Path(other).resolve()


def _loading_options(recipe: Recipe, options: Any, args: Any) -> dict[str, Any]:
    """For `from_pretrained`: from `model`, given as TRL's `options`, and from the trainer's `model_init_kwargs`."""
    keys = {"dtype": options.dtype, "attn_implementation": options.attn_implementation, **hub_options(recipe)}
    if options.load_in_4bit or options.load_in_8bit:
        if not find_spec("bitsandbytes"):
            raise ConfigError("A 4-bit or 8-bit model needs bitsandbytes. Install this package with the extra `qlora`.")
        if not (options.use_peft or recipe.model.get(ADAPTER)):
            raise ConfigError("The weights of a 4-bit or 8-bit model cannot be trained. Set `model.use_peft: true`.")
        # Without a map, each process loads the model onto its own GPU.
        keys |= {
            "quantization_config": trl.get_quantization_config(options),
            "device_map": "cpu" if args.use_cpu else None,
        }
    more = dict(getattr(args, "model_init_kwargs", None) or {})
    if "torch_dtype" in more:  # its older name, which would lose to the default
        more.setdefault("dtype", more.pop("torch_dtype"))
    for key in more.keys() & recipe.model.keys():
        if more[key] != recipe.model[key]:
            raise ConfigError(f"`model` and `training.model_init_kwargs` differ in `{key}`. Remove one of them.")
    return keys | more


def _load_base(recipe: Recipe, config: Any, peft_task: str, options: dict[str, Any]) -> Any:
    options = options | ({"num_labels": 1} if peft_task == "SEQ_CLS" else {})
    if config.model_type.endswith("_thinker"):  # the folder's own config may be of the whole model
        options["config"] = copy.deepcopy(config)
    with loading("weights", recipe.model["model_name_or_path"]):
        return _auto_class(config, peft_task).from_pretrained(recipe.model["model_name_or_path"], **options)


def _auto_class(config: Any, peft_task: str) -> Any:
    if peft_task == "SEQ_CLS":
        return transformers.AutoModelForSequenceClassification
    if takes_media(config) and type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return transformers.AutoModelForMultimodalLM
    if getattr(config, "vision_config", None) is not None:  # a model with code of its own names this one
        return transformers.AutoModelForImageTextToText
    is_listed_so = takes_media(config) and type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    is_seq2seq = config.is_encoder_decoder or is_listed_so  # as some decoder-only models for audio are
    return transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM


def _check_adapter(recipe: Recipe, trainer: StockTrainer, tokenizer: Any) -> None:
    """Whether this recipe can go on training its adapter."""
    adapter = recipe.model[ADAPTER]
    if not isinstance(adapter, str):
        raise ConfigError(
            f"Only one adapter can be trained further, but the recipe has {show(adapter)}. Merge them into the model "
            "first. " + _MERGE_FIRST.format("ADAPTER")
        )
    if (own := _peft_task_of(adapter)) != trainer.peft_task:
        raise ConfigError(
            f"The adapter {adapter} is for {own}, and {trainer.name} trains {trainer.peft_task}. "
            + _MERGE_FIRST.format(adapter)
        )
    if len(tokenizer) > len(tokenizer_and_processor(model_alone(recipe.model))[0]):
        raise ConfigError(f"The adapter {adapter} cannot gain new tokens. " + _MERGE_FIRST.format(adapter))


def _with_adapter(model: Any, adapter: str, vocabulary_size: int) -> Any:
    grow_embeddings(model, vocabulary_size)
    if (Path(adapter) / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(adapter)
    with loading("adapter", adapter):
        try:
            return PeftModel.from_pretrained(model, adapter, is_trainable=True, torch_device="cpu")
        except RuntimeError as error:  # as torch reports weights of another shape
            raise ValueError(f"it does not fit {model.name_or_path} ({' '.join(str(error).split())[:200]})") from error


def _peft_task_of(adapter: str) -> str:
    with loading("adapter", adapter):
        config = PeftConfig.from_pretrained(adapter)
    if config.is_prompt_learning:
        raise ConfigError(f"{adapter} adds virtual tokens, which PEFT can neither merge nor train further.")
    return config.task_type or "CAUSAL_LM"


def merge_adapter(model_keys: dict[str, Any], folder: Path) -> None:
    recipe = with_base_model(model_alone(model_keys))
    adapter = recipe.model.get(ADAPTER)
    if not adapter:
        raise ConfigError(f"{recipe.model['model_name_or_path']} has no adapter_config.json. Name a LoRA adapter.")
    if not is_vacant(folder):
        raise ConfigError(f"{folder} exists already, and will not be overwritten. Name a new folder.")
    tokenizer, processor = tokenizer_and_processor(recipe)
    options = {"dtype": recipe.model["dtype"], **hub_options(recipe)}
    base = _load_base(recipe, trainable_config(recipe), _peft_task_of(adapter), options)
    model = _with_adapter(base, adapter, len(tokenizer)).merge_and_unload()
    # A reward model reads its score at the last token before the padding, and converters read the EOS from here.
    align_special_tokens(model, tokenizer)
    with writing(folder, "the output folder"):
        model.save_pretrained(folder)
        (processor or tokenizer).save_pretrained(folder)
        if (record := Path(adapter, REFERENCE_RECORD)).is_file():
            shutil.copy(record, folder)
