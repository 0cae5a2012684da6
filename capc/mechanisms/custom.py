"""Mechanisms that users define in a file of their own, which every party must load."""

import hashlib
import inspect
from functools import cache, partial
from pathlib import Path

import numpy as np

from capc.errors import InputError
from capc.mechanisms.base import KNOWN, Mechanism
from capc.mpc import tally
from capc.mpc.clear import ClearOperations, run_now
from capc.mpc.shared import Shared
from capc.user_code import blaming, run_file


def file_of(kind: type[Mechanism]) -> Path:
    if not (isinstance(kind, type) and issubclass(kind, Mechanism) and "name" in vars(kind)):
        raise InputError("mechanisms must list subclasses of capc.Mechanism, each with a name of its own")
    if kind.__module__ == "__main__":
        raise InputError(
            f"move {kind.__name__} to a file of its own and import it; each party loads that file"
        )
    return Path(inspect.getfile(kind)).resolve()


@cache
def digest(kind: type[Mechanism]) -> bytes:
    """Of a user's file, so that parties with different copies refuse the round. Empty for capc's own."""
    return b"" if kind.__module__.startswith("capc.") else hashlib.sha256(file_of(kind).read_bytes()).digest()


def check(mechanism: Mechanism, labels: int) -> None:
    """Try a user's mechanism on made-up logits, before anything is paid for it."""
    kind = type(mechanism)
    if KNOWN.get(kind.name) is not kind:
        raise InputError(f"another class has taken the name {kind.name!r}; give each mechanism its own")
    words = np.random.default_rng(0).integers(-(1 << 20), 1 << 20, (labels, 2, 8))
    try:
        ballots = run_now(mechanism.ballot(ClearOperations(), Shared(words, leads=True))).words
        tally.rehearse(
            mechanism.cells(labels), mechanism.count_bits(2), partial(mechanism.outputs, teachers=2)
        )
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise InputError(f"{kind.__name__} cannot run under secret sharing: {error}") from None
    if (
        ballots.shape != (mechanism.cells(labels), 2, 8)
        or ballots.min() < 0
        or ballots.max() > mechanism.vote_size
    ):
        raise InputError(
            f"{kind.__name__}'s ballot must be (counts, teachers, queries), from 0 to its vote_size"
        )


def load_mechanisms(path: Path) -> None:
    """Its mechanisms register themselves by name. It cannot import its neighbours, which no digest covers."""
    if path.suffix != ".py" or not path.is_file():
        raise InputError(f"{path} is not a Python file")
    with blaming(path.name):
        run_file(path, f"capc_mechanisms_{path.stem}")
