"""`tuning-data inspect`: an inspection in the terminal, as JSON, or as a page."""

import json
import logging
import re
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
from rich.table import Table
from rich.text import Text

from tuning_data.cli.loading import model_config, print_report, tokenizer_and_processor
from tuning_data.cli.marked_text import drawable, print_marked, text_console
from tuning_data.cli.media_previews import previews_of
from tuning_data.config.recipe import Recipe
from tuning_data.errors import printable
from tuning_data.indexed.inspection import Collator, Inspection, Sample, inspect_data
from tuning_data.pipeline import Pipeline
from tuning_data.settle import for_inspection, for_model, settle, warnings_of
from tuning_data.store.disk import write_whole, writing

logger = logging.getLogger(__name__)

_STREAM_SAMPLE = 10_000
_RUN_CHARS = 600
_REPEATED_TOKEN = re.compile(r"([<\[][\w|]{1,32}[>\]])\1{3,}")


def show_inspection(recipe: Recipe, *, rows: int, sample: int | None, as_json: bool, html: Path | None) -> Inspection:
    pipeline = for_model(settle(recipe.data, *tokenizer_and_processor(recipe)), model_config(recipe))
    for warning in warnings_of(pipeline):
        logger.warning("%s", warning)
    pipeline, saved, manifest = for_inspection(pipeline, sample or (_STREAM_SAMPLE if recipe.data.streaming else None))
    inspection = inspect_data(pipeline, rows, saved, _noise_of(pipeline))
    if manifest:
        inspection.report = manifest.report
        if recipe.data.datasets:
            logger.warning("Some raw files are gone, so these are the rows of %s.", recipe.data.tokenized_path)
    if as_json:
        print(json.dumps(asdict(inspection, dict_factory=_without_references), indent=2))
    inspection = replace(inspection, samples=list(map(_shortened, inspection.samples)))
    if not as_json:
        _print(inspection)
    if html:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("tuning_data.cli", ""), autoescape=True, trim_blocks=True
        )
        environment.filters["printable"] = printable
        environment.filters["previews"] = partial(
            previews_of, processor=pipeline.processor, media_dir=recipe.data.media_dir
        )
        page = environment.get_template("inspect.html.jinja").render(vars(inspection))
        with writing(html, "--html"):
            write_whole(html, page.encode())
    return inspection


def _without_references(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if name != "reference"}


def _shortened(sample: Sample) -> Sample:
    """The many tokens of one image, sound or video stand as one, with their number."""

    def counted(run: re.Match[str]) -> str:
        return f"{run[1]}×{len(run[0]) // len(run[1])} "

    runs = [replace(run, text=_REPEATED_TOKEN.sub(counted, run.text)) for run in sample.runs]
    return replace(sample, runs=runs) if sample.media else sample


def _noise_of(pipeline: Pipeline) -> Collator | None:
    if not (task := pipeline.task).has_noise:
        return None
    from tuning_data import collators  # other tasks are inspected without torch

    return getattr(collators, str(task.collator))(**task.collator_options(pad_token_id=0))


def _print(inspection: Inspection) -> None:
    console = text_console()
    for sample in inspection.samples:
        print_marked(console, _title(sample), sample.runs, _RUN_CHARS)
    print_report(inspection.report)
    console.print()

    most = max(each.rows for each in inspection.lengths)
    histogram = _table("tokens", "rows", "")
    for each in inspection.lengths:
        histogram.add_row(
            f"{each.shortest:,}-{each.longest:,}",
            f"{each.rows:,}",
            Text(drawable(console, "█") * round(30 * each.rows / most), "cyan", justify="left"),
        )
    losses = _table("max_length", "rows too long", "trained tokens lost")
    for loss in inspection.losses:
        losses.add_row(f"{loss.max_length:,}", f"{loss.rows_too_long:.1%}", f"{loss.trained_tokens_lost:.1%}")
    console.print(histogram, "", losses, "")
    for finding in inspection.findings:
        console.print(Text(printable(f"Finding in {finding.dataset}: {finding.message}"), "yellow"))
    if not inspection.findings:
        reports = inspection.report.datasets | inspection.report.eval_datasets
        has_notes = any(own.notes for own in reports.values())
        console.print("No findings." + " Do read the notes under the table." * has_notes)


def _title(sample: Sample) -> str:
    counts = f"({sample.tokens:,} tokens, {sample.trained_tokens:,} trained)"
    title = " ".join(filter(None, (sample.place, sample.side, counts)))
    return title + "".join(f", {file.kind} {file.name}" for file in sample.media)


def _table(*titles: str) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in titles:
        table.add_column(title, justify="right")
    return table
