"""The consortium as a party knows it now. Members join and leave when its file changes."""

import logging
import threading
from pathlib import Path

from capc.errors import InputError, Refused
from capc.net.consortium import Consortium, Member
from capc.net.identity import out_of_date

log = logging.getLogger("capc")


class Roster:
    def __init__(self, source: Path | Consortium) -> None:
        self._path = source if isinstance(source, Path) else None
        self._stamp, self._reading = self._stamped(), threading.Lock()
        self._current = Consortium.load(source) if isinstance(source, Path) else source

    @property
    def current(self) -> Consortium:
        # gRPC asks from a thread of its own at a handshake. No call may get the old file meanwhile.
        with self._reading:
            return self._read()

    def _read(self) -> Consortium:
        if self._path and (stamp := self._stamped()) != self._stamp:
            self._stamp = stamp
            try:
                self._current = Consortium.load(self._path)
            except InputError as error:
                log.error("the earlier consortium file stays in force: %s", error)
            else:
                log.info(
                    "consortium changed", extra={"fields": {"fingerprint": self._current.short_fingerprint}}
                )
        return self._current

    def admit(self, certificate: str) -> Member:
        """TLS checks a certificate once for a connection. This is for every call and every frame."""
        member = self.current.holder_of(certificate)
        if member is None:
            raise Refused(
                "this certificate is not in the consortium file; add its card, and hand the file out"
            )
        if fault := out_of_date(certificate):
            raise Refused(f"{member.name}'s certificate {fault}")
        return member

    def _stamped(self) -> tuple[int, ...] | None:
        try:
            found = self._path.stat() if self._path else None
        except OSError:
            return None
        return (found.st_ino, found.st_size, found.st_ctime_ns) if found else None
