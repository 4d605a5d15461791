"""`tuning-data evaluate`, and the evaluation that `train` ends with: exact figures for each evaluation set."""

import json
import logging
import math
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from rich.text import Text

from tuning_data.adapters.distributed import end_process_group
from tuning_data.adapters.evaluation import Figures, exact_figures
from tuning_data.cli.loading import ADAPTER, print_table
from tuning_data.cli.reference_models import reference_for
from tuning_data.cli.runs import DEFAULT_OUTPUT_DIR, Run, refusals_of
from tuning_data.config.recipe import Recipe
from tuning_data.errors import ConfigError, printable, show
from tuning_data.module import serving_of
from tuning_data.ranks import is_main_process
from tuning_data.report import table_of

logger = logging.getLogger(__name__)

# The trainer is built only to run the model. These would have it write, upload, or check what only training needs.
_WITHOUT_TRAINING = {
    "report_to": "none",
    "push_to_hub": False,
    "eval_strategy": "no",
    "save_strategy": "no",
    "load_best_model_at_end": False,
    "lr_scheduler_type": "constant",
    "optim": "adamw_torch",
    "dataloader_drop_last": False,
    "max_steps": 1,
}


def run_evaluation(recipe: Recipe, modules: list[ModuleType], reference: str | None, *, as_json: bool) -> None:
    if recipe.data.datasets or recipe.data.tokenized_path:
        _is_beside_another_model(recipe)
    with TemporaryDirectory() as folder:
        figures = _evaluated(recipe, modules, reference, {"output_dir": folder})[-1]
    print_figures(figures, as_json=as_json)
    end_process_group()


def evaluate_in_place_of_training(recipe: Recipe, modules: list[ModuleType]) -> None:
    trainer, run, figures = _evaluated(recipe, modules, None, {})
    if not _is_beside_another_model(recipe):  # whose figures would be overwritten
        save_figures(trainer, run, figures, {})
    print_figures(figures)


def _evaluated(
    recipe: Recipe, modules: list[ModuleType], reference: str | None, training: dict[str, Any]
) -> tuple[Any, Run, dict[str, Figures]]:
    """The trainer and the run, and the figures of the recipe's model as it is."""
    model = recipe.model
    if (model.get("load_in_4bit") or model.get("load_in_8bit")) and not model.get("use_peft"):
        model = model | {"use_peft": True, "lora_target_modules": "all-linear"}  # see `load_to_evaluate`
    training = recipe.training | _WITHOUT_TRAINING | training
    run = Run(recipe.model_copy(update={"model": model, "training": training}), modules)
    if not run.pipeline.evaluation_names:
        raise ConfigError("There is nothing to evaluate on. Give `eval_datasets`, or an `eval_size`.")
    reference_keys = reference_for(run, reference)
    serving_of(run.data, to_train=False)
    with redirect_stdout(sys.stderr), refusals_of(run.stock.name):  # only the figures belong in the output
        trainer = _trainer_to_evaluate(run, reference_keys)
        without_reference = run.stock.has_reference_model and reference_keys is None
        return trainer, run, figures_of(trainer, run, without_reference=without_reference)


def _trainer_to_evaluate(run: Run, reference: dict[str, Any] | None) -> Any:
    model, extras = run.source.load_to_evaluate(reference)
    kwargs = run.data.trainer_kwargs(model, run.args)
    sets = kwargs["eval_dataset"]
    stand_in = (next(iter(sets.values())) if isinstance(sets, dict) else sets).select([0])  # TRL insists on one
    trainer = run.trainer(**kwargs | {"train_dataset": stand_in}, **extras)
    if "ref" in getattr(model, "peft_config", ()):  # TRL's copy of the adapter, which would be the reference
        model.delete_adapter("ref")
    if "ref_model" in extras and not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
        # Trainer takes the prepared reference model for its own, which would then run without mixed precision.
        trainer.accelerator.prepare_model(model, evaluation_mode=True)
    return trainer


def _is_beside_another_model(recipe: Recipe) -> bool:
    """Whether `output_dir` holds a trained model that is not the one to evaluate. If so, a warning says it."""
    name, output = recipe.model.get(ADAPTER) or recipe.model["model_name_or_path"], recipe.training.get("output_dir")
    folder = Path(str(output or DEFAULT_OUTPUT_DIR))
    if Path(str(name)).resolve().is_relative_to(folder.resolve()) or not any(folder.glob("*.safetensors")):
        return False
    if is_main_process():
        logger.warning(
            "Evaluating %s. To evaluate the trained model in %s instead, add --model %s.", name, folder, folder
        )
    return True


def evaluation_sets(trainer: Any, run: Run) -> dict[str, Any]:
    """By name, as the trainer holds them."""
    names = run.pipeline.evaluation_names
    return dict(trainer.eval_dataset) if len(names) > 1 else dict.fromkeys(names, trainer.eval_dataset)


def check_rows_kept(trainer: Any, run: Run) -> None:
    """A trainer that tokenizes drops the rows whose prompt fills its one limit, which is that of the training data."""
    for name, dataset in evaluation_sets(trainer, run).items() if run.pipeline.task.serves_text else ():
        if lost := len(serving_of(run.data).evaluation[name].lengths) - len(dataset):
            problem = f"The trainer drops {lost:,} rows of {show(name)}, whose prompts fill its `max_length`."
            if not len(dataset):
                raise ConfigError(f"{problem} None is left. Raise the `max_length` of the training data.")
            if is_main_process():
                logger.warning("%s `tuning-data evaluate` keeps them.", problem)


def figures_of(trainer: Any, run: Run, *, without_reference: bool = False) -> dict[str, Figures]:
    """By the set's name."""
    serving = serving_of(run.data)
    if run.pipeline.task.joins_documents and not serving.unjoined and is_main_process():
        logger.warning(
            "The tokenized_path stores its evaluation documents joined into rows, so the metrics depend on packing. "
            "To score each document by itself, evaluate from the raw data without `tokenized_path`."
        )
    sets, collator = evaluation_sets(trainer, run), serving.unjoined_collator or trainer.data_collator
    sets |= {name: serving.for_evaluation(rows) for name, rows in serving.unjoined.items()}
    return {
        name: exact_figures(trainer, run.stock, dataset, collator, without_reference=without_reference)
        for name, dataset in sets.items()
    }


def save_figures(trainer: Any, run: Run, figures: dict[str, Figures], metrics: Figures) -> None:
    """Into `eval_results.json`, under the trainer's names, and in place of its own metrics of the same meaning."""
    prefixes = {name: f"eval_{name}_" if len(figures) > 1 else "eval_" for name in figures}
    of_sets = tuple(prefixes.values())
    results = {key: value for key, value in metrics.items() if key.startswith(of_sets) or not key.startswith("eval_")}
    for name, own in figures.items():
        results |= {prefixes[name] + run.stock.metric_for(figure): value for figure, value in own.items()}
    trainer.save_metrics("eval", results)


def print_figures(figures: dict[str, Figures], *, as_json: bool = False) -> None:
    if not is_main_process():
        return
    if as_json:
        finite = {
            name: {figure: value if math.isfinite(value) else None for figure, value in own.items()}
            for name, own in figures.items()
        }
        print(json.dumps(finite, indent=2))
        return
    titles = list(dict.fromkeys(figure for own in figures.values() for figure in own))
    table = table_of("evaluation set", *titles)
    for name, own in figures.items():
        table.add_row(Text(printable(name)), *(_written(own.get(title)) for title in titles))
    print_table(table)


def _written(value: float | None) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if value < 1e7 else f"{value:.4e}"
    return "" if value is None else f"{value:,}"
