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
from tuning_data.errors import ConfigError, printable
from tuning_data.module import serving_of
from tuning_data.ranks import is_main_process
from tuning_data.report import table_of

logger = logging.getLogger(__name__)

# The trainer is built only to run the model. These would have it write, upload, or check what only training needs.
_WITHOUT_TRAINING = {
    "report_to": "none",
    "push_to_hub": False,
    "eval_strategy": "no",
    "load_best_model_at_end": False,
    "max_steps": 1,
}


def run_evaluation(recipe: Recipe, modules: list[ModuleType], reference: str | None, *, as_json: bool) -> None:
    _mention_trained_model(recipe)
    with TemporaryDirectory() as folder:
        figures = evaluate_alone(recipe, modules, reference, scratch=folder)
    print_figures(figures, as_json=as_json)
    end_process_group()


def evaluate_alone(
    recipe: Recipe, modules: list[ModuleType], reference: str | None = None, *, scratch: str | None = None
) -> dict[str, Figures]:
    """Of the recipe's model as it is. The figures are saved too, unless `scratch` takes the place of `output_dir`."""
    training = recipe.training | _WITHOUT_TRAINING | ({"output_dir": scratch} if scratch else {})
    run = Run(recipe.model_copy(update={"training": training}), modules)
    if not run.pipeline.evaluation_names:
        raise ConfigError("There is nothing to evaluate on. Give `eval_datasets`, or an `eval_size`.")
    reference_keys = reference_for(run, reference)
    serving_of(run.data, to_train=False)
    with redirect_stdout(sys.stderr):  # trainers print, and only the figures belong in the output
        trainer = _trainer_to_evaluate(run, reference_keys)
        metrics = trainer.evaluate() if run.stock.generates else {}
        without_reference = run.stock.has_reference_model and reference_keys is None
        figures = figures_of(trainer, run, metrics, without_reference=without_reference)
    if not scratch:
        save_figures(trainer, run, figures, metrics)
    return figures


def _trainer_to_evaluate(run: Run, reference: dict[str, Any] | None) -> Any:
    with refusals_of(run.stock.name):
        model, extras = run.source.load_to_evaluate(reference)
        kwargs = run.data.trainer_kwargs(model, run.args)
        sets = kwargs["eval_dataset"]
        stand_in = (next(iter(sets.values())) if isinstance(sets, dict) else sets).select([0])  # TRL insists on one
        trainer = run.trainer(**kwargs | {"train_dataset": stand_in}, **extras)
        if "ref" in getattr(model, "peft_config", ()):  # TRL's copy of the adapter, which would be the reference
            model.delete_adapter("ref")
    return trainer


def _mention_trained_model(recipe: Recipe) -> None:
    name, output = recipe.model.get(ADAPTER) or recipe.model["model_name_or_path"], recipe.training.get("output_dir")
    folder = Path(str(output or DEFAULT_OUTPUT_DIR))
    is_another = not Path(str(name)).resolve().is_relative_to(folder.resolve())
    if is_another and any(folder.glob("*.safetensors")) and is_main_process():
        logger.warning("Evaluating %s. For the model that this recipe trained, add --model %s.", name, folder)


def figures_of(trainer: Any, run: Run, metrics: Figures, *, without_reference: bool = False) -> dict[str, Figures]:
    """By the set's name. `metrics` are the trainer's own, which are all that there is for sampled replies."""
    serving = serving_of(run.data)
    names = list(serving.evaluation)
    if run.stock.generates:
        return {
            name: {"reward": metrics[prefix + "reward"], "prompts": len(serving.evaluation[name].lengths)}
            for name, prefix in _prefixes(names).items()
        }
    if run.pipeline.task.joins_documents and not serving.unjoined and is_main_process():
        logger.warning("The tokenized_path holds its evaluation documents joined, so the figures depend on packing.")
    sets = dict(trainer.eval_dataset) if len(names) > 1 else {names[0]: trainer.eval_dataset}
    sets |= {name: serving.for_evaluation(rows) for name, rows in serving.unjoined.items()}
    return {name: exact_figures(trainer, run.stock, sets[name], without_reference=without_reference) for name in names}


def save_figures(trainer: Any, run: Run, figures: dict[str, Figures], metrics: Figures) -> None:
    """Into `eval_results.json`, under the trainer's names, and in place of its own metrics of the same meaning."""
    prefixes = _prefixes(list(figures))
    of_sets = tuple(prefixes.values())
    results = {key: value for key, value in metrics.items() if key.startswith(of_sets) or not key.startswith("eval_")}
    for name, own in figures.items():
        results |= {prefixes[name] + run.stock.metric_for(figure): value for figure, value in own.items()}
    trainer.save_metrics("eval", results)


def _prefixes(names: list[str]) -> dict[str, str]:
    return {name: f"eval_{name}_" if len(names) > 1 else "eval_" for name in names}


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
