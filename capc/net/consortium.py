"""What the members have agreed: who they are, what a query looks like, and the privacy policy."""

import secrets
from contextlib import suppress
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)

from capc.documents import MAX_SCHEMA_BYTES, check_version, parse, read_text
from capc.errors import InputError
from capc.fingerprint import fingerprint_of
from capc.growth import Growth, NoGrowth
from capc.mechanisms import ThreatModel
from capc.net.identity import canonical
from capc.privacy.accounting import Budget
from capc.schema import MAX_INPUTS, Schema

MAX_MEMBERS = 500


def _check_address(address: str) -> str:
    host, _, port = address.rpartition(":")
    bare = host[1:-1].replace(":", "") if host[:1] + host[-1:] == "[]" else host
    if not (bare and all(c.isascii() and (c.isalnum() or c in ".-_") for c in bare) and host != "unix"):
        raise ValueError("an address is a host and a port, as in guardian.example.org:7443")
    if not (port.isascii() and port.isdecimal() and len(port) <= 5 and int(port) < 65536):
        raise ValueError("an address ends in a port, as in guardian.example.org:7443")
    return address


def _check_name(name: str) -> str:
    if not (
        0 < len(name) <= 63 and name.isascii() and name.replace("-", "").isalnum() and name == name.lower()
    ):
        raise ValueError("a name has up to 63 lower-case letters, digits and hyphens, as in st-anne")
    return name


Role = Literal["querier", "answerer", "guardian"]
Name = Annotated[str, AfterValidator(_check_name)]
Address = Annotated[str, AfterValidator(_check_address)]


def problems_of(error: ValidationError) -> str:
    """One indented line for each. The values are left out, since a file may hold anything."""
    found = error.errors(include_input=False)[:10]
    lines = ([".".join(map(str, p["loc"])), p["msg"].removeprefix("Value error, ")] for p in found)
    return "".join("\n  " + ": ".join(filter(None, line)) for line in lines)


class _Agreed(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")


class Member(_Agreed):
    name: Name
    """The ledgers know a member by this alone, so what was spent outlives its key."""
    roles: tuple[Role, ...] = Field(min_length=1)
    certificate: Annotated[str, AfterValidator(canonical)]
    address: Address | None = None
    """With none, the guardian relays for it."""
    allowance: float | None = Field(default=None, ge=1e-6, le=1e15)
    """The most ε that this querier may spend by itself."""


class Task(_Agreed):
    """The part of the schema that the protocol needs."""

    input_shape: tuple[PositiveInt, ...] = Field(min_length=1, max_length=4)
    input_bound: float = Field(ge=1e-9, le=1e9)
    labels: tuple[str, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if prod(self.input_shape) > MAX_INPUTS:
            raise ValueError(f"a record may have at most {MAX_INPUTS:,} inputs")
        return self

    @classmethod
    def of(cls, schema: Schema) -> Self:
        return cls(input_shape=schema.input_shape, input_bound=schema.input_bound, labels=schema.labels)


NO_TASK = Task(input_shape=(1,), input_bound=1.0, labels=("text",))
"""Of a consortium that only generates text."""


class Policy(_Agreed):
    epsilon: float
    delta: float
    sites_per_person: PositiveInt = 1
    mechanisms: tuple[str, ...] | None = None
    """Those that are allowed. None allows all."""
    scores: bool = False
    """Whether the noisy counts may be released."""
    public_queries: bool = False
    """Whether a querier may show its queries to the answerers."""
    trusting: tuple[str, ...] = ()
    """The mechanisms that are allowed even where their price rests on an honest querier."""
    min_voters: PositiveInt | None = None
    """A round goes on with this many answerers. None needs them all."""
    protocol: Literal["pairwise", "dealer"] = "dealer"
    """Of the vote on secret queries."""
    noise: Literal["shared", "guardian"] = "guardian"
    """Who adds it."""
    colluders: NonNegativeInt = 1
    """Under shared noise, how many answerers ε also holds against."""
    sums: bool = False
    """Whether a querier may ask for noisy sums, of the sites that keep their records for them."""

    @model_serializer(mode="wrap")
    def _as_release_one_wrote_it(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Release 0.1 refuses a field that it does not know, and a fingerprint must not change."""
        fields = serialize(self)
        if not self.sums:
            fields.pop("sums", None)
        if self.threat_model == ThreatModel():
            return {
                key: value for key, value in fields.items() if key not in ("protocol", "noise", "colluders")
            }
        return fields

    @property
    def threat_model(self) -> ThreatModel:
        return ThreatModel(self.protocol, self.noise, self.colluders)

    @model_validator(mode="after")
    def _has_a_budget(self) -> Self:
        Budget(self.epsilon, self.delta)
        return self

    @property
    def budget(self) -> Budget:
        return Budget(self.epsilon, self.delta)


class Consortium(_Agreed):
    format: Literal["capc-consortium"] = "capc-consortium"
    version: Literal[1] = 1
    id: str = Field(default_factory=lambda: secrets.token_hex(16), max_length=64)
    """It stays the same while members come and go."""
    policy: Policy
    members: tuple[Member, ...] = Field(max_length=MAX_MEMBERS)
    task: Task
    agreed_schema: Schema | None = None
    earlier_schemas: tuple[Schema, ...] = Field(default=(), repr=False)
    """Oldest first. What was made under one that the agreed schema grew from is carried forward."""

    @model_serializer(mode="wrap")
    def _without_no_history(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Release 0.1 refuses a field that it does not know."""
        return {key: value for key, value in serialize(self).items() if key != "earlier_schemas" or value}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if [member.roles for member in self.having("guardian")] != [("guardian",)]:
            raise ValueError("a consortium needs exactly one guardian, with no other role")
        if len(self.members) > min(
            len({getattr(m, key) for m in self.members}) for key in ("name", "certificate")
        ):
            raise ValueError("two members share a name or a certificate")
        if self.agreed_schema and Task.of(self.agreed_schema) != self.task:
            raise ValueError("the task does not match the schema")
        return self

    @classmethod
    def load(cls, path: Path) -> Self:
        content = parse(read_text(path, "copy the consortium file there", MAX_SCHEMA_BYTES), "JSON", path)
        if content.get("format") != "capc-consortium" or "id" not in content:
            raise InputError(f"{path} is not a consortium file; make one with `capc consortium create`")
        check_version(content, 1, path)
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise InputError(f"{path} cannot be used:{problems_of(error)}") from None

    def to_json(self) -> str:
        return self.model_dump_json(indent=2) + "\n"

    @cached_property
    def fingerprint(self) -> bytes:
        """Of everything but the addresses, which may change without anyone's consent."""
        return fingerprint_of(self, {"members": {"__all__": {"address"}}})

    @cached_property
    def schema_fingerprint(self) -> bytes:
        return fingerprint_of(self.agreed_schema or self.task)

    @cached_property
    def growths(self) -> dict[str, Growth]:
        """To the agreed schema, by the fingerprint of each that it grew from, and last by its own."""
        found = {}
        if agreed := self.agreed_schema:
            for schema in (*(each for each in self.earlier_schemas if each != agreed), agreed):
                with suppress(NoGrowth):
                    found[fingerprint_of(schema).hex()] = Growth.between(schema, agreed)
        return found

    def growth_from(self, fingerprint: str | None, widths: tuple[int, int] | None = None) -> Growth | None:
        """None unless the schema of this `fingerprint` is the agreed one, or one that it grew from.

        What bears no fingerprint goes by its `widths`, its inputs and labels, if just one schema has those.
        """
        if fingerprint is not None:
            return self.growths.get(fingerprint)
        fitting = [g for g in self.growths.values() if (*g.old.input_shape, len(g.old.labels)) == widths]
        return fitting[0] if len(fitting) == 1 else None

    @property
    def added(self) -> tuple[str, ...]:
        """The features and labels that the schema has gained. An export may still lack them."""
        names = (name for each in self.growths.values() for name in (*each.new_features, *each.new_labels))
        return tuple(dict.fromkeys(names))

    @property
    def short_fingerprint(self) -> str:
        """128 bits, for members to read to each other."""
        return self.fingerprint[:16].hex("-", 2)

    def having(self, role: Role) -> list[Member]:
        return [member for member in self.members if role in member.roles]

    @property
    def guardian(self) -> Member:
        return self.having("guardian")[0]

    def named(self, name: str) -> Member | None:
        return next((member for member in self.members if member.name == name), None)

    def holder_of(self, certificate: str) -> Member | None:
        return next((member for member in self.members if member.certificate == certificate), None)

    def answerers_for(self, querier: str) -> list[str]:
        """A hospital's own teachers sit out its rounds."""
        return [member.name for member in self.having("answerer") if member.name != querier]

    def voters_needed(self, querier: str) -> int:
        return self.policy.min_voters or max(1, len(self.answerers_for(querier)))

    def allowance_of(self, querier: str) -> Budget | None:
        member = self.named(querier)
        return Budget(member.allowance, self.policy.delta) if member and member.allowance else None

    def at(self, addresses: dict[str, str]) -> "Consortium":
        members = tuple(
            m.model_copy(update={"address": addresses.get(m.name, m.address)}) for m in self.members
        )
        return self.model_copy(update={"members": members})
