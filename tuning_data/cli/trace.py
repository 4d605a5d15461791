"""`tuning-data trace`: the rows that one step of a tracked run held."""

import logging
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np

from tuning_data.errors import DataError, printable
from tuning_data.read.files import File
from tuning_data.read.shards import reading
from tuning_data.store.origin_column import Origin
from tuning_data.store.origins import place
from tuning_data.store.track_folder import RecordedStep, Start, unmarked

logger = logging.getLogger(__name__)


def print_trace(output_dir: Path, step: int, *, with_text: bool) -> None:
    recorded = RecordedStep(output_dir, step)
    origins = [origin for held in recorded.held for origin in held.origins]
    if not all(origin.path for origin in origins):
        problem = (
            f"Step {step} held rows whose file and line are unknown: a `tokenized_path` of version 1 does not store "
            "them, and nor does a dataset that is not from `trainer_kwargs`."
        )
        if not (with_text or any(origin.path for origin in origins)):
            raise DataError(f"{problem} Add --text to see the rows. For later runs, set `rebuild: true`.")
        logger.warning("%s", problem)
    if not recorded.is_exact:
        logger.warning(
            "The trainer changed the prompts, so they cannot be matched to steps. These are all the prompts whose "
            "replies were generated together. If those replies were used for several steps, this step held only some "
            "of them."
        )
    places = _places(origins, recorded.start)
    if with_text:
        _print_text(recorded, places)
    else:
        print(*(printable(places[origin]) for origin in origins), sep="\n")


def _print_text(recorded: RecordedStep, places: dict[Origin, str]) -> None:
    from tokenizers import Tokenizer

    from tuning_data.cli.marked_text import print_marked, text_console
    from tuning_data.indexed.inspection import segments_of

    recorded.add_text()
    decode, console = (
        partial(Tokenizer.from_str(recorded.tokenizer()).decode, skip_special_tokens=False),
        text_console(),
    )
    for held in recorded.held:
        title = "\n".join(places[origin] for origin in held.origins)
        if not held.sides:
            print_marked(console, f"{title} (its text was not recorded)", ())
        for side, tokens in held.sides.items():
            ids, is_trained = unmarked(tokens)
            runs = segments_of(decode, ids, np.where(is_trained, "trained", "context"))
            print_marked(
                console, f"{title} {side}".rstrip() + f" ({len(ids):,} tokens, {is_trained.sum():,} trained)", runs
            )


def _places(origins: list[Origin], start: Start) -> dict[Origin, str]:
    offsets: dict[str, set[int]] = {}
    for origin in origins:
        offsets.setdefault(origin.path, set()).add(origin.offset)
    lines_before = {path: _count_lines(path, sorted(own - {0}), start) for path, own in offsets.items() if path}
    return {origin: _place(origin, lines_before.get(origin.path, {}), start) for origin in origins}


def _place(origin: Origin, lines_before: dict[int, int], start: Start) -> str:
    if not origin.path:
        return "(unknown file and line)"
    path = _as_in_the_recipe(origin.path, start.spellings)
    if origin.offset not in lines_before:
        return place(path, origin.line, origin.row, origin.offset)
    if not origin.line:
        return f"{path}:{origin.row}"
    return place(path, lines_before[origin.offset] + origin.line, origin.row)


def _as_in_the_recipe(path: str, spellings: dict[str, str]) -> str:
    for outer in () if "://" in path else (Path(path), *Path(path).parents):
        if spelt := spellings.get(str(outer)):
            return spelt if outer == Path(path) else f"{spelt}/{Path(path).relative_to(outer)}"
    return path


def _count_lines(path: str, offsets: Iterable[int], start: Start) -> dict[int, int]:
    """A stream starts anywhere in a file without reading what precedes, so those lines are counted only now."""
    counts = {0: 0}
    try:
        with reading(path):
            file = _file_at(path, start)
            for offset in offsets:
                with file.open(range(offset - 1, offset)) as stream:
                    if stream.read(1) != b"\n":
                        raise DataError(f"{path} is not the file that was trained on.")
                counts[offset] = file.lines_before(offset)
    except DataError as error:
        logger.warning("%s Its lines are counted from the byte at which the stream started to read.", error)
        return {0: 0}
    return counts


def _file_at(path: str, start: Start) -> File:
    """Where the run found it or else, as after a move, from here."""
    if "://" in path:
        return File(path)
    here = Path(path).expanduser()
    found = there if (there := start.directory / here).exists() else here
    if found.is_file() and found.stat().st_mtime > start.read_at:
        logger.warning("%s was written after its rows were read, so its lines may have moved.", path)
    return File(str(found))
