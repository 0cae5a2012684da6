"""Notice that files have changed."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path


class Watch:
    def __init__(self, files: Callable[[], Iterable[Path]]) -> None:
        self._files = files
        self._taken = self._last = self.look()

    def look(self) -> list[object]:
        """A stamp for each file, which differs once it has been written or replaced."""
        seen: list[object] = []
        with suppress(OSError):
            for file in self._files():
                status = file.stat()
                seen.append((file, status.st_ino, status.st_size, status.st_ctime_ns))
        return seen

    def take(self) -> list[object]:
        """Look, and count what is there now as no change."""
        self._taken = self._last = self.look()
        return self._taken

    def changed(self, *, settled: bool = False) -> bool:
        """True once for each change. With `settled`, not until two looks agree: a copy may be under way."""
        before, self._last = self._last, self.look()
        if self._last == self._taken or (settled and self._last != before):
            return False
        self._taken = self._last
        return True
