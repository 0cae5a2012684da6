"""How long work reports its progress, without knowing who is watching."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a phase's name, the steps done and the steps in all. It may be called from any thread."""


def silent(phase: str, done: int, total: int) -> None:
    """Report to nobody."""
