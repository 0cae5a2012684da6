"""What `capc ask`, `retrain`, `evaluate` and `predict` share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from capc.learn.registry import MODELS
from capc.wording import either

OwnRecords = Annotated[Path, Argument(metavar="RECORDS", help="This site's labelled records.")]
LABELS_FILE = Option("--labels-file", help="A file from `capc ask`. More may follow.")
MoreLabelsFiles = Annotated[list[Path] | None, Argument(metavar="[MORE]...", help="More labels files.")]
StudentModel = Annotated[str, Option(help=f"This site's own kind of model: {either(MODELS)}.")]
TeacherModel = Annotated[str, Option(help=f"The teachers' kind: {either([*MODELS, 'trees', 'mixed'])}.")]
ShardSize = Annotated[
    float | None, Option(help="About how many rows each teacher has. Default: as `capc train` makes them.")
]
Seed = Annotated[int, Option(min=0, help="Fixes the folds, and a network's first weights.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the --out file if it exists.")]


def warning_lines(warnings: Iterable[str]) -> list[str]:
    return [f"warning: {warning}" for warning in warnings]
