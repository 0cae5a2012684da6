"""Mechanisms that users define in a file of their own, which every party must load."""

import inspect
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from capc.errors import InputError
from capc.mechanisms.base import Mechanism


def file_of(kind: type[Mechanism]) -> Path:
    if not (isinstance(kind, type) and issubclass(kind, Mechanism) and "name" in vars(kind)):
        raise InputError("mechanisms must list subclasses of capc.Mechanism, each with a name of its own")
    if kind.__module__ == "__main__":
        raise InputError(
            f"move {kind.__name__} to a file of its own and import it; each party loads that file"
        )
    return Path(inspect.getfile(kind)).resolve()


def load_mechanisms(path: Path) -> None:
    """Run the file. Its mechanisms register themselves by name."""
    spec = spec_from_file_location(f"capc_mechanisms_{path.stem}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise InputError(f"{path} is not a Python file")
    sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
