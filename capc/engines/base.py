"""What a local consortium needs of an engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from capc.mechanisms import Answer, Mechanism
from capc.net.consortium import Policy, Task
from capc.progress import Progress
from capc.roles.kinds import Teachers


@dataclass(frozen=True, repr=False)
class Setup:
    teachers: Sequence[Sequence[Teachers]]
    """For each answerer."""
    task: Task
    policy: Policy
    mechanism_files: Sequence[Path]
    progress: Progress


class Engine(Protocol):
    def ask(self, x: np.ndarray, mechanism: Mechanism) -> Answer:
        """The queries are public if the policy says so."""

    def spent(self) -> float:
        """In ρ."""

    def close(self) -> None: ...
