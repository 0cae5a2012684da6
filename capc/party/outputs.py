"""The files that a querier's commands write: checked before the work, private, and whole or absent."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from capc.errors import InputError
from capc.files import write_whole, writing

_PRIVATE = 0o600


def check_output(path: Path, *, overwrite: bool, inputs: Iterable[Path] = (), room: int = 0) -> None:
    """Refuse a path that could not, or must not, take `room` bytes. This leaves nothing behind."""
    with writing(path):
        if path.exists():
            if not path.is_file():
                raise InputError(f"--out: {path} is a folder or a device; name a file")
            if any(each.exists() and path.samefile(each) for each in inputs):
                raise InputError(f"--out: {path} is one of this command's inputs; choose another name")
            if not overwrite:
                raise InputError(f"--out: {path} exists; choose another name, or add --overwrite")
        target = path.resolve()
        # The draft's name is as long as this one, and a file system may refuse that.
        with tempfile.NamedTemporaryFile(prefix=f".{target.name}.", dir=target.parent) as trial:
            for start in range(0, room, 1 << 20):
                trial.write(bytes(min(1 << 20, room - start)))
            trial.flush()
            os.fsync(trial.fileno())


def write_private(path: Path, content: bytes) -> None:
    with writing(path):
        # The new file takes the mode of the one that it replaces.
        if path.exists():
            path.chmod(_PRIVATE)
    write_whole(path, content, _PRIVATE)


def unused(name: str, taken: Sequence[str]) -> str:
    """A name for a column of ours that no label has."""
    return unused(f"_{name}", taken) if name in taken else name
