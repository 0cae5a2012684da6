"""The flags that say how a source is read, for every command that reads records."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from capc.cli.shared import Person

Reading = dict[str, Any]  # keywords of `capc.load`, and of `Options`

FLAGS = {
    "sheet": "The sheet of a workbook that has several.",
    "columns": "The names of the columns, a,b,c, for a file with no header.",
    "label_names": "The labels in a column of lists or numbers: a,b,c, a file of names, or Mulan's XML.",
    "images": "The folder of the images that the table names.",
    "uncertain": "What CheXpert's -1 and VOC's difficult count as: yes, no or unknown.",
    "unmentioned": "What an empty label counts as: no or unknown. Default: unknown, but no in CheXpert.",
    "encoding": "The encoding of a text file that is not Unicode, such as cp1251 or shift_jis.",
    "decimal": "The decimal mark, . or , where 1,234 could be a fraction or thousands.",
    "lists": "The marks between the labels in a cell, such as ;| or: indicators.",
    "multiline": "Whether a quoted cell may span lines: yes or no.",
}
_EMBEDDING = "Text and images"
Components = Annotated[
    int | None,
    Option(help="Inputs that an embedding is reduced to. Default: 128.", rich_help_panel=_EMBEDDING),
]


def _flag(text: str, panel: str | None = None, kind: Any = str) -> Any:
    return Annotated[kind | None, Option(help=text, rich_help_panel=panel)]


_GROUPS = {
    "loading": {
        "labels": _flag("The label columns ('dx_*', or a,b,c), or one column of classes or lists."),
        "person": Person,
        "ignore": _flag("Columns to leave out: a pattern, or a,b."),
        "backbone": _flag("A public model that embeds them: a huggingface.co name, or a folder.", _EMBEDDING),
        "embed": _flag("The column of texts or of images' paths, if unclear.", _EMBEDDING),
        "image_size": _flag("The side of the images. Default: the backbone's, or theirs.", _EMBEDDING, int),
    },
    "reading": {name: _flag(text, "Reading the records") for name, text in FLAGS.items()},
}


def reads_records(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's keywords `loading` and `reading` by their flags. It gets those that were given."""
    signature = inspect.signature(command)
    groups = {name: group for name, group in _GROUPS.items() if name in signature.parameters}

    @functools.wraps(command)
    def run(*arguments: Any, **given: Any) -> None:
        for keyword, group in groups.items():
            given[keyword] = {name: value for name in group if (value := given.pop(name, None)) is not None}
        command(*arguments, **given)

    parameters = [each for each in signature.parameters.values() if each.name not in groups] + [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag)
        for group in groups.values()
        for name, flag in group.items()
    ]
    # typer reads both of these.
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
