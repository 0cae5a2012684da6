"""The flags that say how a source is read, for every command that reads records."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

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


def reads_records(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command these flags. It gets their values in its keyword `reading`."""

    @functools.wraps(command)
    def run(*arguments: Any, **given: Any) -> None:
        reading = {name: given.pop(name, None) for name in FLAGS}
        command(*arguments, **given, reading=reading)

    signature = inspect.signature(command)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "reading"]
    for name, text in FLAGS.items():
        flag = Annotated[str | None, Option(help=text, rich_help_panel="Reading the records")]
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag)
        )
    # typer reads both of these.
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
