"""One JSON object for each line of a service's log, on standard error."""

import datetime
import io
import json
import logging
import sys
from typing import Any

log = logging.getLogger("capc")


class _Json(logging.Formatter):
    def __init__(self, party: str) -> None:
        super().__init__()
        self._party = party

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        line = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "party": self._party,
            # A library's message, like any exception's text, might quote a secret.
            "event": record.getMessage() if record.name == log.name else f"a message from {record.name}",
        }
        if record.name != log.name:
            line["place"] = f"{record.module}:{record.lineno}"
        if record.exc_info and record.exc_info[0]:
            line["exception"] = record.exc_info[0].__name__
        fields = {key: value for key, value in getattr(record, "fields", {}).items() if key not in line}
        return json.dumps(line | fields, default=str)


class Stray(io.TextIOBase):
    """In place of standard error, where a library may print a traceback, and in it a secret."""

    def write(self, text: str) -> int:
        # One event for each message, and not for each of its indented lines.
        if text[:1].strip():
            logging.getLogger("a library").warning("", exc_info=sys.exc_info(), stacklevel=2)
        return len(text)


def start(party: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(party))
    logging.basicConfig(handlers=[handler], force=True)
    log.setLevel(logging.INFO)


def event(what: str, level: int = logging.INFO, /, **fields: Any) -> None:
    log.log(level, what, extra={"fields": fields})
