"""The protocols that run a vote on secret queries. The ticket names one."""

from capc.errors import Refused
from capc.roles.protocols.base import AnswererSide, GuardianSide, QuerierSide, VoteProtocol
from capc.roles.protocols.dealer import DealerProtocol

__all__ = ["AnswererSide", "GuardianSide", "QuerierSide", "VoteProtocol", "protocol_named"]

PROTOCOLS: dict[str, VoteProtocol] = {each.name: each for each in (DealerProtocol(),)}


def protocol_named(name: str) -> VoteProtocol:
    """A ticket of release 0.1 names none, and means the dealer."""
    if (found := PROTOCOLS.get(name or DealerProtocol.name)) is None:
        raise Refused(f"this release of capc has no protocol {name[:40]!r}; upgrade it")
    return found
