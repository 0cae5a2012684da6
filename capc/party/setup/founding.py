"""Make a party's folder, and renew its key."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from capc.errors import InputError
from capc.files import write_whole, writing
from capc.net.consortium import problems_of
from capc.net.identity import Identity
from capc.party.config import Config
from capc.party.ledgers import KINDS
from capc.party.setup import keys, template
from capc.party.setup.card import Card


def found(path: Path, name: str, roles: Sequence[str], address: str | None, days: float) -> Card:
    """`path` is that of the new config file."""
    settings = {"folder": path.parent, "name": name, "roles": list(dict.fromkeys(roles)), "address": address}
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        raise InputError(f"this party cannot be made:{problems_of(error)}") from None
    if "guardian" in config.roles and len(config.roles) > 1:
        raise InputError("the guardian can have no other role; make it a party of its own, on another host")
    if "guardian" in config.roles and not address:
        raise InputError("everyone dials the guardian, so it needs an address; add `address=HOST:PORT`")
    if address and not int(address.rpartition(":")[2]):
        raise InputError("nobody can dial port 0; choose a port, such as 7443")
    key = config.path(config.identity)
    with writing(config.folder):
        for file in (path, key, card_path(config), *map(config.ledger, config.roles)):
            if file.exists() or file.is_symlink():
                raise InputError(f"{file} is there already; choose another `dir`, or run `capc renew`")
        identity, text = _identity(days), template.render(config)
        config.folder.mkdir(parents=True, exist_ok=True)
        config.path(config.state).mkdir(mode=0o700, exist_ok=True)
        if "answerer" in config.roles:
            config.path(config.teachers).mkdir(mode=0o700, exist_ok=True)
        identity.save(key)
    for role in config.roles:
        KINDS[role](config.ledger(role), create=True).close()
    write_whole(path, text.encode())
    return _write_card(config, identity)


def renew(config: Config, days: float) -> tuple[Card, Path | None]:
    """Gives the new card, and where the old key now lies."""
    identity = _identity(days)
    old = keys.replace(config.path(config.identity), identity)
    return _write_card(config, identity), old


def card_path(config: Config) -> Path:
    return config.folder / f"{config.name}.card.json"


def _identity(days: float) -> Identity:
    if not 0 < days <= 36500:
        raise InputError("`days` must be above 0 and at most 36500, such as 365")
    return Identity.create(days)


def _write_card(config: Config, identity: Identity) -> Card:
    card = Card(
        name=config.name, roles=config.roles, certificate=identity.certificate, address=config.address
    )
    write_whole(card_path(config), card.to_json().encode())
    return card
