"""Text in the terminal with its trained tokens marked, as `inspect` and `trace` show it."""

from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from tuning_data.errors import printable
from tuning_data.indexed.inspection import Segment

_STYLES = {"trained": "bold green", "context": "dim", "cut": "red strike"}
_WITHOUT_COLOUR = {"trained": "«{}»", "context": "{}", "cut": "[cut: {}]"}
_IN_ASCII = str.maketrans({"«": "[trained: ", "»": "]", "…": "...", "█": "#"})


def text_console() -> Console:
    return Console(highlight=False, soft_wrap=True)


def drawable(console: Console, marks: str) -> str:
    return marks.translate(_IN_ASCII) if console.options.ascii_only else marks  # as it is for any encoding but UTF-8


def print_marked(console: Console, title: str, runs: Iterable[Segment], most_chars: int | None = None) -> None:
    """A run of over `most_chars` loses its middle."""
    in_colour, marked = console.color_system is not None and not console.no_color, Text()
    for run in runs:
        text = run.text
        if most_chars and len(text) > most_chars:
            text = text[: most_chars // 2] + drawable(console, " … ") + text[-most_chars // 2 :]
        form = "{}" if in_colour else drawable(console, _WITHOUT_COLOUR[run.state])
        marked.append(form.format(printable(text)), _STYLES[run.state])
    console.print(Text(printable(title), "bold cyan"))
    console.print(marked, end="\n\n")
