"""Which attributes of an ARFF file are labels: by Mulan's XML, or else by MEKA's -C."""

import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from defusedxml import DefusedXmlException, ElementTree

from capc.data.formats.files import read_bytes
from capc.data.formats.joining import without_part
from capc.data.parsing.label_lists import read_names
from capc.data.parsing.text import tidy
from capc.errors import InputError
from capc.files import user_path

_MEKA = re.compile(r"(?:^|[\s:])-[Cc]\s+(-?\d{1,9})\b")


def find_labels(
    path: Path, relation: str, names: list[str], given: str | PathLike[str] | Sequence[str] | None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The labels in the attributes' order, and a note on who said so."""
    if given is None:
        stem = re.sub(r"(?i)(\.arff)?(\.gz)?$", "", path.name)
        beside = (path.with_name(f"{name}.xml") for name in (stem, without_part(stem)))
        given = next((file for file in beside if file.is_file()), None)
    if given is None:
        return _by_count(path, relation, names)
    if isinstance(given, str | PathLike) and Path(given).suffix.lower() == ".xml":
        origin, wanted = Path(given).name, _read_xml(user_path(given))
    else:
        origin, wanted = "`label_names`", set(read_names(given))
    if absent := sorted(wanted - set(names)):
        raise InputError(
            f"{origin} names the label {absent[0]!r}, and {path.name} has no such attribute. "
            "Give the file's own XML with `label_names`."
        )
    return tuple(name for name in names if name in wanted), (f"The labels are those of {origin}.",)


def _by_count(path: Path, relation: str, names: list[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if not (found := _MEKA.search(relation)):
        return (), ()
    count = int(found[1])
    if not 0 < abs(count) < len(names):
        raise InputError(
            f"{path.name}: -C {count} in @relation does not fit {len(names):,} attributes. "
            "Correct it, or give `label_names`."
        )
    end, labels = ("first", names[:count]) if count > 0 else ("last", names[count:])
    note = f"The {end} {abs(count):,} attributes are labels, by -C in @relation. No XML was found."
    return tuple(labels), (note,)


def _read_xml(path: Path) -> set[str]:
    try:
        root = ElementTree.fromstring(read_bytes(path))
    except (ElementTree.ParseError, DefusedXmlException, ValueError, LookupError):
        raise InputError(f"{path.name} is damaged XML, or declares entities. Copy it again.") from None
    # Labels nest where they form a hierarchy, and every level is an attribute.
    labels = {tidy(node.get("name", "")) for node in root.iter() if node.tag.rpartition("}")[2] == "label"}
    if not labels:
        raise InputError(f'{path.name} has no <label name="...">. Give Mulan\'s XML with `label_names`.')
    return labels
