"""`capc init` and `capc renew`: a party's key and its card."""

from pathlib import Path
from typing import Annotated

import typer

from capc.cli.party.options import CONFIG, ConfigFile
from capc.cli.shared import Json, report

Days = Annotated[float, typer.Option(help="For how many days the certificate is valid.")]


def init(
    name: Annotated[str, typer.Argument(help="This party's name, for good: letters, digits and hyphens.")],
    role: Annotated[
        list[str], typer.Option(help="guardian, answerer or querier. Repeat it to answer and ask.")
    ],
    address: Annotated[
        str | None, typer.Option(help="HOST:PORT where the others dial it. Only the guardian needs one.")
    ] = None,
    folder: Annotated[Path | None, typer.Option("--dir", help="Where to put it. Default: here.")] = None,
    days: Days = 365,
    config: ConfigFile = CONFIG,
    json: Json = False,
) -> None:
    """Make a party's key, config, ledgers and public card, on its own host."""
    from capc.party.config import locate
    from capc.party.setup.card import describe
    from capc.party.setup.folder import create

    path = locate(folder / CONFIG if folder else config)
    about = describe(create(path, name, role, address, days))
    card = path.parent / f"{name}.card.json"
    report(
        json,
        about | {"config": str(path), "card": str(card)},
        f"Wrote {path}, and a key that is valid until {about['expires']}: {about['key']}",
        f"Send {card}, and nothing else, to whoever assembles the consortium.",
        f"Put the consortium.json that comes back beside {path.name}, then run: capc doctor",
    )


def renew(days: Days = 365, config: ConfigFile = CONFIG, json: Json = False) -> None:
    """Make a new key and card, also after a lost key. What was spent stays spent."""
    from capc.party.config import Config
    from capc.party.setup import folder as party_folder
    from capc.party.setup.card import describe

    party = Config.load(config)
    card, old = party_folder.renew(party, days)
    about, path = describe(card), party_folder.card_path(party)
    report(
        json,
        about | {"card": str(path), "old_key": old and str(old)},
        f"Made a key that is valid until {about['expires']}: {about['key']}",
        f"Send {path} to whoever assembles the consortium, for: capc consortium add {path.name} --replace",
        "A running service changes key by itself when the new consortium file arrives.",
        *([f"Until then the old key serves. Delete {old} afterwards."] if old else []),
    )
