"""A party's key files. After a renewal, the old key serves until the consortium file names the new one."""

import datetime
import os
from contextlib import suppress
from pathlib import Path

from capc.errors import InputError
from capc.files import own_like, write_whole, writing
from capc.net.consortium import Member
from capc.net.identity import Identity


def pinned(path: Path, member: Member | None) -> Path:
    """The file whose key the consortium knows this member by. Failing that, the newest."""
    for candidate in [path, *sorted(path.parent.glob(f"{path.name}.*.old"), reverse=True)]:
        with suppress(InputError):
            if member and Identity.load(candidate).certificate == member.certificate:
                return candidate
    return path


def check_private(path: Path) -> None:
    status = path.stat()
    # Kubernetes mounts a secret as root's, readable by the pod's own group.
    mounted = status.st_uid == 0 and os.geteuid() != 0
    if status.st_mode & (0o027 if mounted else 0o077):
        raise InputError(
            f"others can read the key {path}; run `chmod 600 {path}`, and `capc renew` if anyone may have"
        )


def replace(path: Path, identity: Identity) -> Path | None:
    """Gives where the old key now lies, if there was one."""
    old = None
    with writing(path):
        if path.exists():
            old = path.with_name(f"{path.name}.{datetime.datetime.now(datetime.UTC):%Y%m%dT%H%M%S%f}.old")
            path.rename(old)
        write_whole(path, identity.key_pem + identity.certificate.encode(), 0o600)
        own_like(path, old or path.parent)
    return old
