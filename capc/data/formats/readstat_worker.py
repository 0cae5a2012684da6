"""A script that has ReadStat parse its standard input, and prints the columns as JSON.

ReadStat is written in C, and some damaged files crash it, so it gets a process of its own. This file imports
nothing of capc's, which keeps that process quick to start.
"""

import io
import json
import resource
import sys
from contextlib import suppress
from datetime import datetime, time
from typing import Any


def _limit(size: int) -> None:
    """A damaged header may promise any size, and a core dump would hold the records."""
    for kind, most in [
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, 20 + size // 100_000),
        (resource.RLIMIT_AS, 2**30 + 1000 * size),
    ]:
        with suppress(ValueError, OSError):  # the limit is lower already, or the system has none
            resource.setrlimit(kind, (most, most))


def _date(value: Any) -> str:
    return str(value.date() if isinstance(value, datetime) and value.time() == time() else value)


def _columns(content: bytes, reader: str, encoding: str | None) -> list[dict[str, Any]]:
    import pyreadstat

    read = getattr(pyreadstat, reader)
    cells, header = read(io.BytesIO(content), output_format="dict", encoding=encoding)
    columns = []
    for name, values in cells.items():
        seen: dict[Any, int] = {}
        codes = [seen.setdefault(value, len(seen)) for value in values]
        columns.append(
            {
                "name": name or "",
                "type": header.readstat_variable_types[name],
                "measure": header.variable_measure.get(name),
                "labels": list(header.variable_value_labels.get(name, {}).items()),
                "values": list(seen),
                "codes": codes,
            }
        )
    return columns


def main(reader: str, encoding: str) -> None:
    content = sys.stdin.buffer.read()
    _limit(len(content))
    try:
        found: dict[str, Any] = {"columns": _columns(content, reader, encoding or None)}
    except Exception as error:  # its text may quote a cell, so only the kind is passed on
        found = {"encoding": isinstance(error, UnicodeError) or "encoding" in str(error).lower()}
    sys.stdout.write(json.dumps(found, default=_date))


if __name__ == "__main__":
    main(*sys.argv[1:])
