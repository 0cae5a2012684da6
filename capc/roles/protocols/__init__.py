"""The protocols that run a vote on secret queries. The ticket names one."""

from capc.roles.protocols.base import AnswererSide, GuardianSide, QuerierSide, VoteProtocol
from capc.roles.protocols.dealer import DealerProtocol
from capc.roles.protocols.pairwise import PairwiseProtocol

__all__ = ["PROTOCOLS", "AnswererSide", "GuardianSide", "QuerierSide", "VoteProtocol"]

PROTOCOLS: dict[str, VoteProtocol] = {each.name: each for each in (PairwiseProtocol(), DealerProtocol())}
