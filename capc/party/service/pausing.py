"""Pause an answerer, or refuse one querier, by editing its config and keeping the comments."""

from pathlib import Path

import tomlkit

from capc.documents import read_text
from capc.errors import InputError, Refused
from capc.files import write_whole
from capc.party.config import Config, locate


def admit(config: Config, querier: str) -> None:
    if config.paused:
        raise Refused(f"{config.name} is paused; its operator can run `capc resume`")
    if querier in config.refuse:
        raise Refused(f"{config.name} refuses {querier}; its operator can run `capc resume {querier}`")


def switch(path: Path, querier: str | None, *, paused: bool) -> Config:
    path = locate(path)
    config = Config.load(path)
    if "answerer" not in config.roles:
        raise InputError(f"only an answerer can pause, and {config.name} is not one")
    document = tomlkit.parse(read_text(path))
    if querier is None:
        document["paused"] = paused
    else:
        # A misspelt name would refuse nobody.
        if querier not in config.refuse:
            known = [member.name for member in config.load_consortium().having("querier")]
            if querier not in known:
                raise InputError(f"no querier is named {querier}; the queriers are: {', '.join(known)}")
        document["refuse"] = [name for name in config.refuse if name != querier] + [querier] * paused
    write_whole(path, tomlkit.dumps(document).encode())
    return Config.load(path)
