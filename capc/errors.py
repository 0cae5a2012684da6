"""Every error that capc raises on purpose. Messages name the cause and the fix, never a secret."""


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
