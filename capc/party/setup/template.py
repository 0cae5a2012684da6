"""The commented `party.toml` that `capc init` writes."""

import json

from capc.party.config import Config

_DIALLED = """
# Where the others dial this party. It goes on the card.
address = "{address}"
# Where to bind. The default is every interface, at the address's port.
# listen = "0.0.0.0:{port}"
"""
_RELAYED = """
# With no address, this party only dials out, and the guardian relays for it.
# address = "capc.example.org:7443"
"""
_FILES = """
# identity = "identity.pem"        # The private key. It never leaves this host.
# consortium = "consortium.json"   # Read again whenever it changes.
# state = "state"                  # The ledgers. Keep them on a local disk, and back them up.
# mechanisms = []                  # Python files that define the consortium's own mechanisms.
# deadline = 60                    # How many seconds a silent peer is waited for.
"""
_SERVICE = """
# Both are plaintext and need no certificate: keep them inside your own network.
# health = "127.0.0.1:7444"        # gRPC health checks
# metrics = "127.0.0.1:9464"       # Prometheus, at /metrics
"""
_ANSWERER = """
# teachers = "teachers"            # A folder of model files, read again whenever it changes.

# `capc pause` and `capc resume` set these two. They need no restart.
paused = false
refuse = []
"""
_TEXT = """
# To vote in `capc generate` too, or only. `capc serve` reads this when it starts. See docs/generate.md.
# [text]
# records = "notes.jsonl"          # JSON lines, a table, or one text on each line
# column = "text"
# person = "patient_id"            # Without it, ε covers each text, and not each person.
# model = "HuggingFaceTB/SmolLM2-135M-Instruct"   # Or a folder. All parties need one tokenizer.
# teachers = 256
# template = "prompt.txt"
# context = 128                    # The tokens of each teacher's prompt.
# max_tokens = 48                  # The longest record that a querier may ask for.
# temperature = 1.0
"""


def render(config: Config) -> str:
    text = (
        "# This party's settings. Paths are relative to this file. See docs/operating.md.\n"
        f'version = 1\nname = "{config.name}"\nroles = {json.dumps(config.roles)}\n'
    )
    if config.address:
        text += _DIALLED.format(address=config.address, port=config.address.rpartition(":")[2])
    elif "answerer" in config.roles:
        text += _RELAYED
    text += _FILES
    if config.roles != ("querier",):
        text += _SERVICE
    if "answerer" in config.roles:
        text += _ANSWERER
    if "guardian" not in config.roles:
        from capc.data.site.mapping import SiteMap

        text += f"\n{SiteMap.EXAMPLE.strip()}\n"
    if "answerer" in config.roles:
        text += _TEXT
    return text
