"""`capc pause` and `capc resume`: an answerer's say in who is answered."""

from pathlib import Path
from typing import Annotated

import typer

from capc.cli.party.options import CONFIG, ConfigFile, report
from capc.cli.shared import Json

Querier = Annotated[str | None, typer.Argument(help="One querier's name. Default: everyone.")]


def pause(querier: Querier = None, config: ConfigFile = CONFIG, json: Json = False) -> None:
    """Stop voting, for everyone or for one querier, also in rounds that are not charged yet."""
    _switch(config, querier, json, paused=True)


def resume(querier: Querier = None, config: ConfigFile = CONFIG, json: Json = False) -> None:
    """Undo `capc pause`."""
    _switch(config, querier, json, paused=False)


def _switch(path: Path, querier: str | None, json: bool, *, paused: bool) -> None:
    from capc.party.service.pausing import switch

    config = switch(path, querier, paused=paused)
    report(
        json,
        {"paused": config.paused, "refuse": config.refuse},
        f"{config.name} is paused." if config.paused else f"{config.name} takes rounds.",
        *([f"It refuses {', '.join(config.refuse)}."] if config.refuse else []),
    )
