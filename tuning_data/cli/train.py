"""`tuning-data train`: a recipe, run by the stock trainer of its stage."""

import logging
from pathlib import Path
from types import ModuleType
from typing import Any

from tuning_data.adapters.checkpoints import checkpoint_to_resume, has_finished, load_without_training
from tuning_data.adapters.distributed import end_process_group
from tuning_data.cli.evaluate import (
    check_rows_kept,
    evaluate_in_place_of_training,
    figures_of,
    print_figures,
    save_figures,
)
from tuning_data.cli.loading import ADAPTER, print_report
from tuning_data.cli.reference_models import record_reference
from tuning_data.cli.runs import Run, checked, refusals_of
from tuning_data.config.recipe import Recipe
from tuning_data.module import check_media
from tuning_data.preparation import refuse_without_training_data
from tuning_data.ranks import is_main_process

logger = logging.getLogger(__name__)


def run_training(recipe: Recipe, modules: list[ModuleType]) -> None:
    if checked(recipe.training.get("do_train", True), bool, "training.do_train"):
        _train(Run(recipe, modules))
    else:
        if is_main_process():
            logger.warning("`do_train` is false, so the model is only evaluated.")
        evaluate_in_place_of_training(recipe, modules)
    end_process_group()


def _train(run: Run) -> None:
    refuse_without_training_data(run.pipeline)
    checkpoint = checkpoint_to_resume(run.args)
    if (adapter := run.recipe.model.get(ADAPTER)) and is_main_process():
        logger.warning("Continuing to train the adapter %s, with its own LoRA settings and not the recipe's.", adapter)
    may_pack_media = run.pipeline.task.taken_media and run.pipeline.task.packing
    check_media(run.data, run.source.without_weights() if may_pack_media else None, run.args)
    run.data.prepare()
    with refusals_of(run.stock.name):
        model, extras = run.source.load()
        trainer = run.trainer(**run.data.trainer_kwargs(model, run.args), **extras)
    check_rows_kept(trainer, run)
    _do_what_is_left(trainer, run, checkpoint)


def _do_what_is_left(trainer: Any, run: Run, checkpoint: Path | None) -> None:
    data, args, say, output = run.data, trainer.args, trainer.accelerator.print, Path(trainer.args.output_dir)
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
        record_reference(run)
        trainer.save_metrics("train", trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint)).metrics)
    _save_and_evaluate(trainer, run)


def _save_and_evaluate(trainer: Any, run: Run) -> None:
    trainer.save_model()
    trainer.save_state()
    figures = {}
    if run.data.eval_dataset is not None:
        metrics = trainer.evaluate()  # for its loggers, and for what else it measures
        figures = figures_of(trainer, run)
        save_figures(trainer, run, figures, metrics)
    if run.data.config.streaming:
        print_report(run.data.report)
    if trainer.args.push_to_hub:
        trainer.push_to_hub()
    if trainer.args.should_save:
        print(f"Saved the model to {trainer.args.output_dir}.")
    if figures:
        print_figures(figures)
