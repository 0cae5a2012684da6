"""A party's public card: all that the consortium file needs to know of it."""

import hashlib
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ValidationError

from capc.documents import check_version, parse, read_text
from capc.errors import InputError
from capc.net.consortium import Member, problems_of
from capc.net.identity import validity


class Card(Member):
    format: Literal["capc-card"] = "capc-card"
    version: Literal[1] = 1
    allowance: None = None
    """The consortium grants this. A party cannot claim it."""

    @classmethod
    def load(cls, path: Path) -> Self:
        text = read_text(path, "ask its owner for the card")
        content = parse(text, "JSON", path) if "capc-card" in text else {}
        if content.get("format") != "capc-card":
            raise InputError(f"{path} is not a card; give the NAME.card.json that `capc init` wrote")
        check_version(content, 1, path)
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise InputError(f"{path} cannot be used:{problems_of(error)}") from None

    def to_json(self) -> str:
        return self.model_dump_json(indent=2, exclude={"allowance"}) + "\n"

    def member(self, allowance: float | None) -> dict[str, Any]:
        return self.model_dump(exclude={"format", "version"}) | {"allowance": allowance}


def describe(member: Member) -> dict[str, Any]:
    return {
        "name": member.name,
        "roles": list(member.roles),
        "address": member.address,
        "allowance": member.allowance,
        "key": hashlib.sha256(member.certificate.encode()).digest()[:16].hex("-", 2),
        "expires": f"{validity(member.certificate)[1]:%Y-%m-%d}",
    }
