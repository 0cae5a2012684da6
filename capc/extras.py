"""Packages that only some jobs need."""

from importlib import import_module
from types import ModuleType

from capc.errors import InputError


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import a module, or say which command installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs the package {error.name}. In capc's folder, run: pip install '.[{extra}]'"
        ) from None
