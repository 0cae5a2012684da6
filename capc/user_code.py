"""Run a Python file that the user named: a model, a mechanism or a study's plug-in."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType

from capc.errors import CapcError, InputError


def run_file(path: Path, name: str) -> ModuleType:
    """As the module `name`. Not through the bytecode cache, which misses an edit within the same second."""
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    # What the file prints must not land in the JSON on standard output.
    with redirect_stdout(sys.stderr):
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except CapcError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{name} failed with {type(error).__name__}: {error}") from None
