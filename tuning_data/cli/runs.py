"""What `train` and `evaluate` have in common: a recipe's data, its trainer's arguments, and that trainer."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
import transformers
import trl
from pydantic import TypeAdapter, ValidationError
from transformers.utils import is_torch_tf32_available

from tuning_data.adapters.metric_names import refuse_unknown_metric
from tuning_data.adapters.stock_trainers import TRAINERS, StockTrainer, refuse_other_model, refuse_unsupported
from tuning_data.cli import models
from tuning_data.cli.loading import ADAPTER, model_config, tokenizer_and_processor
from tuning_data.config.recipe import Recipe
from tuning_data.errors import ConfigError, TuningDataError, show, suggest
from tuning_data.module import DataModule, pipeline_in_force
from tuning_data.ranks import is_main_process
from tuning_data.tasks.task import Task

logger = logging.getLogger(__name__)

DEFAULT_OUTPUT_DIR = "out"


class Run:
    """A recipe, checked against its stock trainer. Neither data nor weights have been read yet."""

    def __init__(self, recipe: Recipe, modules: list[ModuleType]) -> None:
        config = models.trainable_config(recipe)
        self.recipe = recipe
        self.data = DataModule(recipe.data, *tokenizer_and_processor(recipe))
        self.pipeline = pipeline_in_force(self.data, model_config(recipe))
        refuse_other_model(self.pipeline, config)
        self.stock = stock = _chosen_trainer(recipe, self.pipeline.task)
        self._library = import_module(stock.module)
        model_keys = {name: value for name, value in recipe.model.items() if name not in ("trust_remote_code", ADAPTER)}
        options = _build(trl.ModelConfig, {"lora_task_type": stock.peft_task} | model_keys, "model")
        self._rewards = {"reward_funcs": _reward_functions(recipe, modules)} if stock.generates else {}
        if recipe.reward_functions and not self._rewards and is_main_process():
            logger.warning("`reward_functions` has no effect outside stage prompt.")
        # The arguments come before the data and the model, as they start the process group.
        self.args = _build(getattr(self._library, stock.arguments), _for_this_machine(recipe.training), "training")
        options.attn_implementation = _attention_at_hand(options.attn_implementation, self.args)
        refuse_unsupported(self.pipeline, self.args)
        refuse_unknown_metric(self.args, stock, self.pipeline.evaluation_names, may_have_others=False)
        transformers.set_seed(self.args.seed)
        self.source = models.ModelSource(recipe, config, stock, options, self.args, self.pipeline.tokenizer)

    def trainer(self, **arguments: Any) -> Any:
        return getattr(self._library, self.stock.name)(**arguments, **self._rewards)


@contextmanager
def refusals_of(who: str) -> Iterator[None]:
    """The libraries check their arguments, and their messages name the remedy."""
    try:
        yield
    except TuningDataError:
        raise
    except (ValueError, TypeError, ImportError) as error:
        raise ConfigError(f"{who}: {error}") from error


def checked(value: Any, kind: Any, key: str) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise ConfigError(f"{key}: {error.errors()[0]['msg']}, got {show(value)}.") from None


def _chosen_trainer(recipe: Recipe, task: Task) -> StockTrainer:
    name = (recipe.trainer or task.trainers[0]).lower()
    if name not in task.trainers:
        raise ConfigError(
            f"trainer: {show(recipe.trainer)} does not fit this stage and model. "
            f"Choose from: {', '.join(task.trainers)}."
        )
    return TRAINERS[name]


def _for_this_machine(training: dict[str, Any]) -> dict[str, Any]:
    """Without `use_cpu`, processes on a CPU would each train alone; and TRL's default of bf16 is slow there."""
    on_cpu = training.get("use_cpu", not torch.accelerator.is_available())
    keys = {"output_dir": DEFAULT_OUTPUT_DIR} | (
        {"use_cpu": True, "bf16": False, "dataloader_pin_memory": False} if on_cpu else {}
    )
    keys |= training
    lacking = {"tf32": on_cpu or not is_torch_tf32_available(), "activation_offloading": on_cpu}
    for key in [key for key, lacks in lacking.items() if lacks and keys.get(key)]:
        del keys[key]
        if is_main_process():
            logger.warning("`%s` has no effect, as this run has no GPU that supports it.", key)
    return keys


def _attention_at_hand(name: str | None, args: Any) -> str | None:
    """Flash and flex attention only change the speed, so a config that names one also runs where it cannot."""
    is_flash, is_installed = (
        "flash" in str(name),
        any(map(find_spec, ("flash_attn", "flash_attn_interface", "kernels"))),
    )
    if not ((is_flash or "flex" in str(name)) if args.use_cpu else (is_flash and not is_installed)):
        return name
    if is_main_process():
        needs = "a GPU" if args.use_cpu else "the package flash-attn or kernels"
        logger.warning("`attn_implementation: %s` needs %s, so the model's default is used.", name, needs)
    return None


def _build(kind: Any, keys: dict[str, Any], section: str) -> Any:
    types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(kind) if field.init}
    values = {}
    for key, value in keys.items():
        if key not in types:
            raise ConfigError(f"{section}: {kind.__name__} has no key {show(key)}. {suggest(key, types)}")
        is_scalar = types[key] in (bool, int) or (types[key] is float and not isinstance(value, int))
        values[key] = checked(value, types[key], f"{section}.{key}") if is_scalar else value
    with refusals_of(section):
        return kind(**values)


def _reward_functions(recipe: Recipe, modules: list[ModuleType]) -> list[Any]:
    """A recipe only names them. Their code comes from TRL, or from what the command line imports."""
    import trl.rewards

    known = {name: trl.rewards for name in dir(trl.rewards) if name.endswith("_reward") and not name.startswith("get_")}
    for module in modules:
        known |= {name: module for name, value in vars(module).items() if callable(value) and not name.startswith("_")}
    for name in recipe.reward_functions or [""]:
        if name not in known:
            problem = f"there is none named {show(name)}" if name else "stage prompt needs at least one reward function"
            raise ConfigError(f"reward_functions: {problem}. {suggest(name, known)} Load your own with --import FILE.")
    return [getattr(known[name], name) for name in recipe.reward_functions]
