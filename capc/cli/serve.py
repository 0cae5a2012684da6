"""`capc serve` and `capc guard`: the long-lived services."""

from capc.cli.party_options import CONFIG, ConfigFile
from capc.cli.shared import Json, print_json


def serve(config: ConfigFile = CONFIG, json: Json = False) -> None:
    """Answer the consortium's rounds with this site's teachers, until stopped."""
    from capc.party.service import run

    run(config, "answerer", print_json if json else None)


def guard(config: ConfigFile = CONFIG, json: Json = False) -> None:
    """Keep the budget, deal the masks and relay for the others, until stopped."""
    from capc.party.service import run

    run(config, "guardian", print_json if json else None)
