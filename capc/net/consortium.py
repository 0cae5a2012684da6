"""What the members have agreed: who they are, what a query looks like, and the privacy policy."""

import hashlib
from functools import cached_property
from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

from capc.privacy.accounting import Budget

Role = Literal["querier", "answerer", "guardian"]


class _Agreed(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")


class Member(_Agreed):
    name: str
    roles: tuple[Role, ...]
    certificate: str
    address: str | None = None


class Task(_Agreed):
    """The part of the schema that the protocol needs."""

    input_shape: tuple[PositiveInt, ...]
    input_bound: float
    labels: tuple[str, ...]


class Policy(_Agreed):
    epsilon: float
    delta: float
    sites_per_person: PositiveInt = 1

    @property
    def budget(self) -> Budget:
        return Budget(self.epsilon, self.delta)


class Consortium(_Agreed):
    version: Literal[1] = 1
    members: tuple[Member, ...]
    task: Task
    policy: Policy

    @cached_property
    def fingerprint(self) -> bytes:
        """Of everything but the addresses, which may change without anyone's consent."""
        agreed = self.model_dump_json(exclude={"members": {"__all__": {"address"}}})
        return hashlib.sha256(agreed.encode()).digest()

    def having(self, role: Role) -> list[Member]:
        return [member for member in self.members if role in member.roles]

    @property
    def guardian(self) -> Member:
        return self.having("guardian")[0]

    def holder_of(self, certificate: str) -> Member | None:
        return next((member for member in self.members if member.certificate == certificate), None)

    def at(self, addresses: dict[str, str]) -> "Consortium":
        members = tuple(
            m.model_copy(update={"address": addresses.get(m.name, m.address)}) for m in self.members
        )
        return self.model_copy(update={"members": members})
