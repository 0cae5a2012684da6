"""Write a file so that a reader sees the old one or the new one, whole."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from capc.errors import InputError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror}; check the folder, its permissions and the free space"
        ) from None


def write_whole(path: Path, content: bytes, mode: int = 0o644) -> None:
    """A file that is there keeps its owner and mode, so that root can edit it for the service's user."""
    with writing(path):
        target = path.resolve()
        draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                take_after(draft, target)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def take_after(path: Path, model: Path) -> None:
    path.chmod(model.stat().st_mode & 0o777)
    own_like(path, model)


def own_like(path: Path, model: Path) -> None:
    # Only root may give a file away, and only root needs to.
    with suppress(PermissionError):
        os.chown(path, model.stat().st_uid, model.stat().st_gid)
