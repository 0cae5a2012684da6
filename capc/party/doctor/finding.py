"""One result of `capc doctor`."""

from dataclasses import dataclass
from typing import Literal

_STATUS = {"no-budget": 3} | dict.fromkeys(
    ["unreachable", "other-key", "rejected", "other-protocol", "other-schema", "other-consortium", "clock"], 4
)


@dataclass(frozen=True)
class Diagnosis:
    subject: str
    cause: str | None
    message: str
    fix: str | None = None
    state: Literal["ok", "warning", "problem"] = "problem"

    @property
    def exit_status(self) -> int:
        return _STATUS.get(self.cause or "", 2) if self.state == "problem" else 0


def fine(subject: str, message: str) -> Diagnosis:
    return Diagnosis(subject, None, message, state="ok")
