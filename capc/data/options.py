"""What a user can tell a reader about a source, beyond which columns are labels."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from os import PathLike

from capc.errors import InputError
from capc.progress import Progress, silent


@dataclass(frozen=True, kw_only=True)
class Options:
    """None stands for "not given". A reader refuses an option that means nothing to it."""

    sheet: str | None = None  # of a workbook
    columns: str | Sequence[str] | None = None  # the names, for a file with no header
    label_names: str | PathLike[str] | Sequence[str] | None = None  # for labels given by number
    images: str | PathLike[str] | None = None  # the folder of the images that a table names
    uncertain: str | None = None  # what CheXpert's -1 and VOC's "difficult" count as: yes, no or unknown
    unmentioned: str | None = None  # what CheXpert's empty cells count as: no or unknown
    encoding: str | None = None  # of a text file, as Python names it
    progress: Progress = silent

    def refuse(self, source: str, *, but: Sequence[str] = ()) -> None:
        """An option that would have no effect is a mistake."""
        for name in (field.name for field in fields(self)):
            if name not in (*but, "encoding", "progress") and getattr(self, name) is not None:
                raise InputError(f"--{name.replace('_', '-')} means nothing for {source}. Leave it out.")
