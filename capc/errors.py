"""Every error that capc raises on purpose. Messages name the cause and the fix, never a secret.

The library does not know whether a command, a study file or a program called it. So its errors and notes
name a setting as Python does, in backticks: `querier_records`, or with a value, `mechanism=gnmax`. A
command prints these as --querier-records and --mechanism gnmax if it has such options, and otherwise
leaves them as they are. A flag is written out only inside a whole command, as in `capc ask --publish`.
"""

import re
from collections.abc import Mapping

_SETTING = re.compile(r"`(\w+)(?:=([^`]+))?`")


def with_flags(message: str, flags: Mapping[str, str]) -> str:
    """Return `message` with each setting that `flags` names replaced by its flag."""

    def spelled(setting: re.Match[str]) -> str:
        name, value = setting.groups()
        if name not in flags:
            return setting[0]
        return flags[name] if value is None else f"{flags[name]} {value}"

    return _SETTING.sub(spelled, message)


class CapcError(Exception):
    """The base of all of capc's errors."""

    exit_status = 2


class InputError(CapcError, ValueError):
    """A file, an argument or a configuration that cannot be used."""


class Refused(CapcError):
    """The consortium's policy does not allow this."""

    exit_status = 3


class BudgetExceeded(Refused):
    """The request would take an answerer past the consortium's ε."""


class PeerFailed(CapcError):
    """Another party died, could not be reached, or broke the protocol."""

    exit_status = 4
    status = ""
    """gRPC's name for how the call ended, where the peer gave no reason of its own."""


class ProtocolError(PeerFailed):
    """A message that the protocol does not allow at this point."""
