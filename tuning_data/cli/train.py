"""`tuning-data train`: a recipe, run by the stock trainer of its stage."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import transformers
import trl
from pydantic import TypeAdapter, ValidationError

from tuning_data.adapters.distributed import end_process_group
from tuning_data.adapters.stock_trainers import TRAINERS, StockTrainer, refuse_other_model, refuse_unsupported
from tuning_data.cli import models
from tuning_data.cli.checkpoints import checkpoint_to_resume, has_finished, load_without_training
from tuning_data.cli.loading import ADAPTER, data_module, print_report
from tuning_data.config.recipe import Recipe
from tuning_data.errors import ConfigError, TuningDataError, show, suggest
from tuning_data.module import DataModule
from tuning_data.ranks import is_main_process
from tuning_data.tasks.task import Task

logger = logging.getLogger(__name__)


def run_training(recipe: Recipe, modules: list[ModuleType]) -> None:
    _train(recipe, modules)
    end_process_group()


def _train(recipe: Recipe, modules: list[ModuleType]) -> None:
    config = models.trainable_config(recipe)
    data, pipeline = data_module(recipe)
    refuse_other_model(pipeline, config)
    stock = _chosen_trainer(recipe, pipeline.task)
    library = import_module(stock.module)
    model_keys = {name: value for name, value in recipe.model.items() if name not in ("trust_remote_code", ADAPTER)}
    options = _build(trl.ModelConfig, {"lora_task_type": stock.peft_task} | model_keys, "model")
    rewards = {"reward_funcs": _reward_functions(recipe, modules)} if stock.generates else {}
    if recipe.reward_functions and not rewards and is_main_process():
        logger.warning("`reward_functions` has no effect outside stage prompt.")
    # The arguments come before the data and the model, as they start the process group.
    args = _build(getattr(library, stock.arguments), _defaults(recipe.training) | recipe.training, "training")
    refuse_unsupported(pipeline, args)
    checkpoint = checkpoint_to_resume(args)
    transformers.set_seed(args.seed)

    source = models.ModelSource(recipe, config, stock, options, args, pipeline.tokenizer)
    data.prepare()
    with _refusals(stock.name):
        model, extras = source.load()
        trainer = getattr(library, stock.name)(**data.trainer_kwargs(model, args), **extras, **rewards)
    _do_what_is_left(trainer, data, checkpoint)


def _do_what_is_left(trainer: Any, data: DataModule, checkpoint: Path | None) -> None:
    args, say, output = trainer.args, trainer.accelerator.print, Path(trainer.args.output_dir)
    is_saved = args.resume_from_checkpoint is True and has_finished(trainer, output)
    is_evaluated = data.eval_dataset is None or (output / "eval_results.json").exists()
    # Nothing records that a push ended, and a second one uploads only what is missing.
    is_complete = is_saved and is_evaluated and not args.push_to_hub
    if checkpoint and has_finished(trainer, checkpoint) and not is_complete:
        say(f"The run has finished already at {checkpoint}, so no step is trained.")
        load_without_training(trainer, checkpoint)
    elif is_saved:
        further = "raise its steps or epochs" if checkpoint else "name that folder as the model of a new run"
        say(f"The run in {output} has finished already. To train it further, {further}.")
        if not is_complete:
            say("It has no last checkpoint, so its model is neither evaluated nor pushed now.")
        return
    else:
        if args.resume_from_checkpoint and is_main_process():
            logger.warning(
                f"Resuming from {checkpoint}."
                if checkpoint
                else f"{output} has no whole checkpoint, so training starts at step 0."
            )
        if not data.config.streaming:
            print_report(data.report)
        trainer.save_metrics("train", trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint)).metrics)
    _save_and_evaluate(trainer, data)


def _save_and_evaluate(trainer: Any, data: DataModule) -> None:
    trainer.save_model()
    trainer.save_state()
    if data.eval_dataset is not None:
        trainer.save_metrics("eval", trainer.evaluate())
    if data.config.streaming:
        print_report(data.report)
    if trainer.args.push_to_hub:
        trainer.push_to_hub()
    trainer.accelerator.print(f"Saved the model to {trainer.args.output_dir}.")


def _chosen_trainer(recipe: Recipe, task: Task) -> StockTrainer:
    name = (recipe.trainer or task.trainers[0]).lower()
    if name not in task.trainers:
        raise ConfigError(
            f"trainer: {show(recipe.trainer)} does not fit this stage and model. "
            f"Choose from: {', '.join(task.trainers)}."
        )
    return TRAINERS[name]


def _defaults(training: dict[str, Any]) -> dict[str, Any]:
    """Without `use_cpu`, processes on a CPU would each train alone; and TRL's default of bf16 is slow there."""
    on_cpu = training.get("use_cpu", not torch.accelerator.is_available())
    return {"output_dir": "out"} | ({"use_cpu": True, "bf16": False, "dataloader_pin_memory": False} if on_cpu else {})


def _build(kind: Any, keys: dict[str, Any], section: str) -> Any:
    types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(kind) if field.init}
    values = {}
    for key, value in keys.items():
        if key not in types:
            raise ConfigError(f"{section}: {kind.__name__} has no key {show(key)}. {suggest(key, types)}")
        try:
            is_scalar = types[key] in (bool, int) or (types[key] is float and not isinstance(value, int))
            values[key] = TypeAdapter(types[key]).validate_python(value) if is_scalar else value
        except ValidationError as error:
            raise ConfigError(f"{section}.{key}: {error.errors()[0]['msg']}, got {show(value)}.") from None
    with _refusals(section):
        return kind(**values)


@contextmanager
def _refusals(who: str) -> Iterator[None]:
    """The libraries check their arguments, and their messages name the remedy."""
    try:
        yield
    except TuningDataError:
        raise
    except (ValueError, TypeError, ImportError) as error:
        raise ConfigError(f"{who}: {error}") from error


def _reward_functions(recipe: Recipe, modules: list[ModuleType]) -> list[Any]:
    """A recipe only names them. Their code comes from TRL, or from what the command line imports."""
    import trl.rewards

    known = {name: trl.rewards for name in dir(trl.rewards) if name.endswith("_reward") and not name.startswith("get_")}
    for module in modules:
        known |= {name: module for name, value in vars(module).items() if callable(value) and not name.startswith("_")}
    for name in recipe.reward_functions or [""]:
        if name not in known:
            problem = f"there is none named {show(name)}" if name else "stage prompt needs at least one"
            raise ConfigError(f"reward_functions: {problem}. {suggest(name, known)} Load your own with --import FILE.")
    return [getattr(known[name], name) for name in recipe.reward_functions]
