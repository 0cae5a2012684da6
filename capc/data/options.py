"""What a user can tell a reader about a source, beyond which columns are labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike

from capc.errors import InputError
from capc.progress import Progress, silent

INDICATORS = "indicators"
_OF_SOME_SOURCES = ("sheet", "columns", "label_names", "images", "uncertain", "unmentioned")
_SWITCH = {True: True, "yes": True, "true": True, False: False, "no": False, "false": False}


@dataclass(frozen=True, kw_only=True)
class Options:
    """None stands for "not given". A reader refuses an option that means nothing to it."""

    sheet: str | None = None  # of a workbook
    columns: str | Sequence[str] | None = None  # the names, for a file with no header
    label_names: str | PathLike[str] | Sequence[str] | None = None  # for labels given by number
    images: str | PathLike[str] | None = None  # the folder of the images that a table names
    uncertain: str | None = None  # what CheXpert's -1 and VOC's "difficult" count as: yes, no or unknown
    unmentioned: str | None = None  # what an empty label counts as: no or unknown
    # These four may stand in a site's config, for all its files, so no reader refuses them.
    encoding: str | None = None  # of a text file, as Python names it
    decimal: str | None = None  # the decimal mark, which says what 1,234 is
    lists: str | None = None  # the marks between the labels in a cell, or INDICATORS
    multiline: bool | str | None = None  # whether a quoted cell may span lines
    expected: tuple[
        str, ...
    ] = ()  # names that the header is known to hold, so no record need show where it is
    progress: Progress = silent

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f'decimal must be "." or ","; got {self.decimal!r}.')
        if self.lists not in (None, INDICATORS) and not re.fullmatch(r"[^\w.]+", str(self.lists)):
            raise InputError(
                f'lists must be the marks between labels, such as "|" or ";|", or "{INDICATORS}" for a 0 or '
                f"1 for each label; got {self.lists!r}."
            )
        if self.multiline is not None and self.multiline not in _SWITCH:
            raise InputError(f"multiline must be yes or no; got {self.multiline!r}.")

    @property
    def spans_lines(self) -> bool | None:
        return None if self.multiline is None else _SWITCH[self.multiline]

    def refuse(self, source: str, *, but: Sequence[str] = ()) -> None:
        """An option that would have no effect is a mistake."""
        for name in _OF_SOME_SOURCES:
            if name not in but and getattr(self, name) is not None:
                raise InputError(f"`{name}` means nothing for {source}. Leave it out.")
