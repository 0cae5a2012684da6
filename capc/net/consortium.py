"""What the members have agreed: who they are, what a query looks like, and the privacy policy."""

import hashlib
from functools import cached_property
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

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
    input_bound: float = Field(ge=1e-9, le=1e9)
    labels: tuple[str, ...] = Field(min_length=1)


class Policy(_Agreed):
    epsilon: float
    delta: float
    sites_per_person: PositiveInt = 1
    scores: bool = False
    """Whether the noisy counts may be released."""
    public_queries: bool = False
    """Whether a querier may show its queries to the answerers."""
    trusting: tuple[str, ...] = ()
    """The mechanisms that are allowed even where their price rests on an honest querier."""

    @property
    def budget(self) -> Budget:
        return Budget(self.epsilon, self.delta)


class Consortium(_Agreed):
    version: Literal[1] = 1
    members: tuple[Member, ...]
    task: Task
    policy: Policy

    @model_validator(mode="after")
    def _members_are_distinct(self) -> Self:
        if [member.roles for member in self.having("guardian")] != [("guardian",)]:
            raise ValueError("a consortium needs exactly one guardian, with no other role")
        if len(self.members) > min(
            len({getattr(m, key) for m in self.members}) for key in ("name", "certificate")
        ):
            raise ValueError("two members share a name or a certificate")
        return self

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
