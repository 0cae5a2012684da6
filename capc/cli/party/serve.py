"""`capc serve` and `capc guard`: the long-lived services."""

from typing import TYPE_CHECKING

from capc.cli.party.options import CONFIG, ConfigFile
from capc.cli.shared import Json, print_json

if TYPE_CHECKING:
    from capc.mechanisms.tokens import TokenTeachers
    from capc.party.config import Config


def serve(config: ConfigFile = CONFIG, json: Json = False) -> None:
    """Answer the consortium's rounds with this site's teachers, until stopped."""
    from capc.party.service.run import run

    run(config, "answerer", print_json if json else None, _text_teachers)


def _text_teachers(config: "Config") -> list["TokenTeachers"]:
    if config.text is None:
        return []
    from capc.hot_pate.site import teachers_of

    return [teachers_of(config.text, config.folder)]


def guard(config: ConfigFile = CONFIG, json: Json = False) -> None:
    """Keep the budget, deal the masks and relay for the others, until stopped."""
    from capc.party.service.run import run

    run(config, "guardian", print_json if json else None)
