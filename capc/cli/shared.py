"""Options and output that several commands share."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import progress as bars
from rich.console import Console

from capc.errors import with_flags
from capc.progress import Progress
from capc.wording import printable

console = Console(highlight=False)
errors = Console(stderr=True, highlight=False)
flags: dict[str, str] = {}
"""The running command's options, by the names that the library's messages give them."""

_MESSAGES = ("error", "notes", "warnings", "caveats", "message", "fix")

MECHANISMS = "binary, clipped, powerset, gnmax, lnmax, confident-binary or confident-gnmax"

SOURCES = "A table (CSV, xlsx, Parquet, JSON lines, ARFF, LIBSVM), a set of images, a folder"

Data = Annotated[
    list[Path] | None,
    typer.Argument(help=f"{SOURCES}, or several files to join. Default: the RAND health table."),
]
Person = Annotated[str | None, typer.Option(help="The column that says whose record a row is.")]
Delta = Annotated[float, typer.Option(help="The δ of (ε, δ)-differential privacy.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the --out file if it exists.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]


def say(line: str, to: Console = console) -> None:
    """Print a line, with the settings that it names spelled as the running command's flags.

    It may hold the user's text, which must act neither as markup nor as control codes.
    """
    to.print(printable(with_flags(line, flags)), markup=False, emoji=False, soft_wrap=True)


def report(json: bool, content: dict[str, Any], *lines: str) -> None:
    if json:
        print_json(content)
        return
    for line in lines:
        say(line)


def columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def warning_lines(warnings: Iterable[str]) -> list[str]:
    return [f"warning: {warning}" for warning in warnings]


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(_for_json(content), allow_nan=False))


def _for_json(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _for_json(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_json(item, key) for item in value]
    if isinstance(value, str) and key in _MESSAGES:
        return with_flags(value, flags)
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """One bar for each phase on a terminal; in a log, one line as each phase starts."""
    columns = (bars.TextColumn("{task.description}"), bars.BarColumn(), bars.TimeElapsedColumn())
    display = bars.Progress(*columns, console=errors, transient=True, redirect_stdout=False)
    tasks: dict[str, bars.TaskID] = {}

    def report(phase: str, done: int, total: int) -> None:
        if phase not in tasks:
            tasks[phase] = display.add_task(phase)
            if not errors.is_terminal:
                errors.print(f"{phase} ...", markup=False)
        display.update(tasks[phase], completed=done, total=total)

    # Stopping a disabled display would print an empty line.
    with display if errors.is_terminal else nullcontext():
        yield report
