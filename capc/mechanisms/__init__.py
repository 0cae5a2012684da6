"""Voting mechanisms, one file each: the ballot, its sensitivity, the noise and the decision."""

import json

from capc.errors import InputError
from capc.mechanisms.answer import Answer, Cost
from capc.mechanisms.base import Mechanism
from capc.mechanisms.binary import Binary

__all__ = ["Answer", "Binary", "Cost", "Mechanism", "named", "parse"]

_KNOWN: dict[str, type[Mechanism]] = {mechanism.name: mechanism for mechanism in (Binary,)}


def named(name: str) -> type[Mechanism]:
    if name not in _KNOWN:
        raise InputError(f"there is no mechanism {name[:40]!r}; choose from {', '.join(_KNOWN)}")
    return _KNOWN[name]


def parse(name: str, parameters: str) -> Mechanism:
    """The inverse of `name` and `parameters()`, for what another party sent."""
    kind = named(name)
    try:
        return kind(**json.loads(parameters))
    except InputError:
        raise
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise InputError(f"these are not the parameters of the {name} mechanism") from None
