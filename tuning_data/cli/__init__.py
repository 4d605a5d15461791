"""The `tuning-data` command. Each command imports what it needs when it runs, so that `--help` is instant."""

import io
import logging
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tuning_data.cli.cache import cache_app
from tuning_data.cli.megatron import megatron
from tuning_data.cli.startup import importing
from tuning_data.errors import TuningDataError, printable

app = typer.Typer(
    help="Turn the data that you have into the batches that a stock trainer needs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

SourceArgument = Annotated[str, typer.Argument(help="A recipe, another tool's config, or (with --model) a data file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(help="Recipe keys to override, such as data.max_length=4096.", show_default=False)
]
Model = Annotated[str | None, typer.Option(help="The model's name or folder, in place of the recipe's.")]
Imports = Annotated[
    list[str] | None, typer.Option("--import", help="A Python file or module with handlers or reward functions.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def prepare(
    source: SourceArgument,
    overrides: Overrides = None,
    model: Model = None,
    imports: Imports = None,
    as_json: AsJson = False,
) -> None:
    """Tokenize, split, mix and pack the data, save `tokenized_path` if it is set, and print the report."""
    with importing():
        from tuning_data.cli.loading import model_config, print_report, recipe_for, tokenizer_and_processor

        recipe = recipe_for(source, overrides, model, imports)
        from tuning_data.preparation import Preparation

    preparation = Preparation(recipe.data, *tokenizer_and_processor(recipe))
    preparation.pipeline(model_config(recipe))  # so that no `tokenized_path` is saved on a guess
    print_report(preparation.run().report, as_json=as_json)


@app.command()
def inspect(
    source: SourceArgument,
    overrides: Overrides = None,
    model: Model = None,
    imports: Imports = None,
    rows: Annotated[int, typer.Option(min=0, help="How many rows of each dataset to show.")] = 3,
    sample: Annotated[int | None, typer.Option(min=1, help="Read only this many rows of each dataset.")] = None,
    as_json: AsJson = False,
    html: Annotated[Path | None, typer.Option(help="Also write one self-contained page.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with status 1 if there is any finding.")] = False,
) -> None:
    """Show what the model will learn: trained tokens, lengths and findings. Needs no weights."""
    from tuning_data.cli.loading import recipe_for

    recipe = recipe_for(source, overrides, model, imports)
    with importing():
        from tuning_data.cli.inspect import show_inspection

    if show_inspection(recipe, rows=rows, sample=sample, as_json=as_json, html=html).findings and strict:
        raise typer.Exit(1)


@app.command()
def train(source: SourceArgument, overrides: Overrides = None, model: Model = None, imports: Imports = None) -> None:
    """Train with the stage's stock trainer. Start it with `accelerate launch -m tuning_data train` for many devices."""
    from tuning_data.cli.loading import import_modules, recipe_for

    recipe = recipe_for(source, overrides, model, imports, trains=True)
    with importing():
        from tuning_data.cli.train import run_training

    run_training(recipe, import_modules(imports))


@app.command()
def evaluate(
    source: SourceArgument,
    overrides: Overrides = None,
    model: Model = None,
    imports: Imports = None,
    reference: Annotated[str | None, typer.Option(help="For DPO: the model that the training started from.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print the exact loss and other metrics of each evaluation set. Name a trained model or adapter with --model."""
    from tuning_data.cli.loading import import_modules, recipe_for

    recipe = recipe_for(source, overrides, model, imports, data_key="eval_datasets")
    with importing():
        from tuning_data.cli.evaluate import run_evaluation

    run_evaluation(recipe, import_modules(imports), reference, as_json=as_json)


@app.command(context_settings={"ignore_unknown_options": True})  # so that -1 is told that it is no step
def trace(
    output_dir: Annotated[Path, typer.Argument(help="The folder of a run that had `track: true`.")],
    step: Annotated[int, typer.Argument(help="An optimizer step, as the trainer's log counts them.")],
    text: Annotated[bool, typer.Option("--text", help="Show each row's text, with the trained tokens marked.")] = False,
) -> None:
    """Print file:line for each row that a step held, on all ranks."""
    from tuning_data.cli.trace import print_trace

    print_trace(output_dir, step, with_text=text)


@app.command()
def merge(
    adapter: Annotated[str, typer.Argument(help="A LoRA adapter's folder or name.")],
    folder: Annotated[Path, typer.Argument(help="A new folder for the whole model.")],
    model: Annotated[str | None, typer.Option(help="The adapter's base model, if it has moved.")] = None,
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        typer.Option(help="The dtype of the saved weights; auto keeps the model's own."),
    ] = "auto",
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
) -> None:
    """Merge an adapter into its model, and save that with its tokenizer and stop tokens."""
    from tuning_data.cli.loading import ADAPTER
    from tuning_data.cli.models import merge_adapter

    names = {"model_name_or_path": model, ADAPTER: adapter} if model else {"model_name_or_path": adapter}
    merge_adapter(names | {"dtype": dtype, "trust_remote_code": trust_remote_code}, folder)
    print(f"Saved the model to {printable(str(folder))}.")


@app.command()
def convert(
    source: Annotated[
        str, typer.Argument(help="A config of LLaMA-Factory, LLamaTuner, fms-hf-tuning, axolotl or qlora-pipe.")
    ],
    overrides: Overrides = None,
) -> None:
    """Print another tool's config as a recipe."""
    from tuning_data.compat import recipe_text

    _set_up_output(encoding="utf-8")  # as recipes are read
    sys.stdout.write(recipe_text(source, overrides or ()))


app.command()(megatron)
app.add_typer(cache_app, name="cache")


def main() -> None:
    logger = logging.getLogger("tuning_data")
    logger.addHandler(_Messages())
    logger.propagate = False
    _set_up_output(errors="backslashreplace")  # data may hold any character, and a pipe may take few
    try:
        app(prog_name="tuning-data")
    except TuningDataError as error:
        sys.exit(f"Error: {printable(str(error))}")


def _set_up_output(**options: Any) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(**options)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(record.getMessage()), file=sys.stderr)
