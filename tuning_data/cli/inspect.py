"""`tuning-data inspect`: an inspection in the terminal, as JSON, or as a page."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tuning_data.build.inspection import Inspection, Run, Sample, inspect_data
from tuning_data.cli.loading import print_report, setup_for
from tuning_data.compat.registry import with_registry_names
from tuning_data.compat.saved_folders import with_foreign_folder
from tuning_data.config import DataConfig
from tuning_data.config.recipe import Recipe
from tuning_data.errors import printable
from tuning_data.store.files import write_whole, writing
from tuning_data.store.saved import read_manifest

_STREAM_SAMPLE = 10_000
_RUN_CHARS = 600
_STYLES = {"trained": "bold green", "context": "dim", "cut": "red strike"}
_WITHOUT_COLOUR = {"trained": "«{}»", "context": "{}", "cut": "[cut: {}]"}


def show_inspection(recipe: Recipe, *, rows: int, sample: int | None, as_json: bool, html: Path | None) -> Inspection:
    config = _sampled(recipe.data, sample or (_STREAM_SAMPLE if recipe.data.streaming else None))
    inspection = inspect_data(setup_for(recipe, config), rows)
    if as_json:
        print(json.dumps(asdict(inspection), indent=2))
    else:
        _print(inspection)
    if html:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("tuning_data.cli", ""), autoescape=True, trim_blocks=True
        )
        environment.filters["printable"] = printable
        page = environment.get_template("inspect.html.jinja").render(vars(inspection))
        with writing(html, "--html"):
            write_whole(html, page.encode())
    return inspection


def _sampled(config: DataConfig, sample: int | None) -> DataConfig:
    config = with_foreign_folder(with_registry_names(config))
    if not config.datasets:  # all that is left of the data is its tokens
        config = _reading_saved_rows(config)
    limited = {
        key: [
            entry.model_copy(update={"max_samples": min(sample, entry.max_samples or sample)})
            for entry in getattr(config, key)
        ]
        for key in ("datasets", "eval_datasets")
        if sample
    }
    return config.model_copy(update=limited)


def _reading_saved_rows(config: DataConfig) -> DataConfig:
    """The splits of the `tokenized_path` as datasets, with the options under which their rows stay as they are."""
    folder = Path(str(config.tokenized_path)).expanduser()
    if not (manifest := read_manifest(folder)):
        return config.with_keys(datasets=[config.tokenized_path])
    provenance = manifest.provenance
    origins = provenance.datasets + provenance.eval_datasets

    def entry(name: str, split: str) -> dict[str, Any]:
        return {"name": name, "path": str(folder / split), "columns": {"images": None}}

    return config.with_keys(
        **{key: provenance.options.get(key) for key in ("stage", "encoder_decoder", "packing")},
        max_length=max(origin.options["max_length"] for origin in origins),
        chat_template=manifest.chat_template,
        control_tokens="keep",  # any that are left were let through when the folder was made
        datasets=[entry("train", "train")],
        eval_datasets=[entry(name, split) for name, split in manifest.splits.items()],
    )


def _print(inspection: Inspection) -> None:
    console = Console(highlight=False, soft_wrap=True)
    in_colour = console.color_system is not None and not console.no_color
    for sample in inspection.samples:
        console.print(Text(_title(sample), "bold cyan"))
        console.print(Text.assemble(*(_run(run, in_colour) for run in sample.runs)), end="\n\n")
    print_report(inspection.report)
    console.print()

    most = max(each.rows for each in inspection.lengths)
    histogram = _table("tokens", "rows", "")
    for each in inspection.lengths:
        histogram.add_row(
            f"{each.shortest:,}-{each.longest:,}",
            f"{each.rows:,}",
            Text("█" * round(30 * each.rows / most), "cyan", justify="left"),
        )
    losses = _table("max_length", "rows too long", "trained tokens lost")
    for loss in inspection.losses:
        losses.add_row(f"{loss.max_length:,}", f"{loss.rows_too_long:.1%}", f"{loss.trained_tokens_lost:.1%}")
    console.print(histogram, "", losses, "")
    for finding in inspection.findings:
        console.print(Text(printable(f"Finding in {finding.dataset}: {finding.message}"), "yellow"))
    if not inspection.findings:
        console.print("No findings.")


def _title(sample: Sample) -> str:
    return (
        printable(f"{sample.place} {sample.side}".strip())
        + f" ({sample.tokens:,} tokens, {sample.trained_tokens:,} trained)"
    )


def _run(run: Run, in_colour: bool) -> tuple[str, str]:
    text = run.text
    if len(text) > _RUN_CHARS:
        text = f"{text[: _RUN_CHARS // 2]} … {text[-_RUN_CHARS // 2 :]}"
    text = printable(text)
    return text if in_colour else _WITHOUT_COLOUR[run.state].format(text), _STYLES[run.state]


def _table(*titles: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in titles:
        table.add_column(title, justify="right")
    return table
