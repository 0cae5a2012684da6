"""The `capc` command. Each subcommand imports what it needs when it runs, so help is instant."""

import sys
from typing import NoReturn

import typer

from capc.cli.inspect import inspect
from capc.cli.shared import errors, print_json
from capc.errors import CapcError

INTERRUPTED = 130

app = typer.Typer(
    help="Confidential and private collaborative learning.",
    no_args_is_help=True,
    add_completion=False,
    # A pretty traceback would print local variables, and those hold secrets.
    pretty_exceptions_enable=False,
)
for command in (inspect,):
    app.command()(command)


@app.callback()
def _options() -> None:
    pass


def main() -> None:
    try:
        status = app(standalone_mode=False)
    except CapcError as error:
        _fail(str(error), error.exit_status)
    except Exception as error:
        # typer does not export the class of its usage errors.
        if not hasattr(error, "format_message"):
            raise
        if not error.format_message():
            sys.exit(2)
        _fail(f"{error.format_message()} See capc --help.", 2)
    sys.exit(status or 0)


def _fail(message: str, status: int) -> NoReturn:
    if "--json" in sys.argv[1:]:
        print_json({"error": message})
    errors.print(f"error: {message}", markup=False, emoji=False, soft_wrap=True)
    sys.exit(status)
