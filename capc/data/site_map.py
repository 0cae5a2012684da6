"""The `[data]` table of a party's config: how this site's exports map onto the schema."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from capc.data.options import Options
from capc.errors import InputError
from capc.schema import Name, Schema


def _as_text(value: object) -> object:
    """TOML lets a code be written as a number or a boolean, and a cell is always text."""
    return (
        str(int(value))
        if isinstance(value, bool)
        else str(value)
        if isinstance(value, int | float)
        else value
    )


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str | int | float) else value


Code = Annotated[str, BeforeValidator(_as_text)]
Codes = Annotated[tuple[Code, ...], BeforeValidator(_as_list)]


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ColumnMap(_Settings):
    """How the site writes one feature or label."""

    column: Name | None = None
    unit: Name | None = None
    factor: float | None = None
    """The schema's value is the site's value × factor + offset."""
    offset: float | None = None
    codes: dict[str, Code] = {}
    missing: Codes = ()
    absent: bool = False
    """The site does not record this feature, so it is empty in every row."""
    accept: bool = False
    """The values are right, however much they look like another unit."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"column": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.unit and (self.factor, self.offset) != (None, None):
            raise ValueError("give unit, or factor and offset, but not both")
        if self.factor == 0:
            raise ValueError("factor cannot be 0")
        if self.absent and self.column:
            raise ValueError("give column or absent = true, but not both")
        return self


class SiteMap(_Settings):
    EXAMPLE: ClassVar[str] = """\
# How this site's exports map onto the schema. Check it with: capc inspect FILE --config party.toml
[data]
# Training needs one of these two, since ε covers a person only if all their rows reach one teacher.
# person = "patient_id"
# one_row_per_person = true

# id = "case_id"          # kept in labels and predictions; with no person, it picks a row's teacher
# labels = "findings"     # one column that lists each row's labels, as in gout|asthma
# lacks = ["dx_stroke"]   # labels that this site does not record
# missing = [-999]        # codes for "unknown", in every feature and label

# Only where capc asks for them. How a file is read never depends on what one person's row holds.
# encoding = "cp1251"     # of text files that are not Unicode
# decimal = ","           # says whether 1,234 is a fraction
# lists = ";|"            # the marks between the labels in one cell
# multiline = false       # every line is a record, whatever quotes it has

# One table for each feature or label that this site writes differently, under the schema's name.
# [data.columns.glucose]
# column = "GLU"
# unit = "mmol/L"         # or factor and offset: the schema's value = yours * factor + offset

# [data.columns.sex]
# codes = { 1 = "male", 2 = "female" }
# missing = [9]

# [data.columns.waist]
# absent = true           # a feature that this site does not record
"""

    person: Name | None = None
    one_row_per_person: bool = False
    id: Name | None = None
    labels: Name | None = None
    """A column of lists of labels, in place of a column for each."""
    lacks: tuple[Name, ...] = ()
    missing: Codes = ()
    backbone: Name | None = None
    """A folder with a copy of the schema's backbone, for a host that cannot download it."""
    encoding: Name | None = None
    decimal: Literal[".", ","] | None = None
    lists: Name | None = None
    multiline: bool | None = None
    columns: dict[str, ColumnMap] = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.person and self.one_row_per_person:
            raise ValueError("give person or one_row_per_person = true, but not both")
        return self

    @classmethod
    def parse(cls, data: Mapping[str, Any] | None) -> Self:
        try:
            return cls.model_validate(data or {})
        except ValidationError as error:
            lines = ["The config's [data] cannot be used:"]
            for problem in error.errors(include_input=False)[:10]:
                message = problem["msg"].removeprefix("Value error, ")
                if problem["type"] == "extra_forbidden":
                    fields = cls.model_fields if len(problem["loc"]) == 1 else ColumnMap.model_fields
                    message = f"no such setting; choose from {', '.join(fields)}"
                lines.append(f"  {'.'.join(['data', *map(str, problem['loc'])])}: {message}")
            raise InputError("\n".join(lines)) from None

    def of(self, name: str) -> ColumnMap:
        return self.columns.get(name) or ColumnMap()

    def reading(self, options: Options | None) -> Options:
        """The config's word on how files are read, where the command line has none."""
        options = options or Options()
        return replace(
            options,
            encoding=options.encoding or self.encoding,
            decimal=options.decimal or self.decimal,
            lists=options.lists or self.lists,
            multiline=self.multiline if options.multiline is None else options.multiline,
        )

    def with_person(self, person: str | None, one_row_per_person: bool) -> Self:
        """The command line's word on who a person is replaces the config's."""
        if person and one_row_per_person:
            raise InputError("give `person` or `one_row_per_person`, but not both")
        if not (person or one_row_per_person):
            return self
        return self.model_copy(update={"person": person or None, "one_row_per_person": one_row_per_person})

    def require_person(self) -> None:
        if not (self.person or self.one_row_per_person):
            raise InputError(
                "ε covers a person only if all their rows reach one teacher, so say whose each row is: "
                'give `person=COLUMN` (person = "COLUMN" under [data]), or, if nobody has two rows, '
                "`one_row_per_person` (one_row_per_person = true)"
            )

    def check(self, schema: Schema) -> None:
        """Refuse a setting that would have no effect, since that is a typo."""
        features = {feature.name: feature.kind for feature in schema.features}
        names = [*features, *schema.label_columns]
        problems = [
            f"data.lacks: the schema has no label {name!r}{_near(name, schema.labels)}"
            + (f"; for a feature, set {setting(name, 'absent = true')}" if name in features else "")
            for name in self.lacks
            if name not in schema.labels
        ]
        for name, own in self.columns.items():
            if name not in names:
                problems.append(
                    f"data.columns: the schema has no feature or label {name!r}{_near(name, names)}"
                )
            elif features.get(name) != "numeric" and (own.unit, own.factor, own.offset) != (None,) * 3:
                problems.append(f"data.columns.{name}: only a number has a unit, factor or offset; use codes")
            elif own.absent and name not in features:
                problems.append(f"data.columns.{name}: list a label that you do not record in data.lacks")
        if problems:
            raise InputError("\n  ".join(["The config's [data] does not fit the schema:", *problems]))


def setting(name: str, line: str) -> str:
    """Where in the config a line goes."""
    key = name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name, ensure_ascii=False)
    return f"`{line}` under [data.columns.{key}]"


def _near(name: str, names: list[str] | tuple[str, ...]) -> str:
    near = get_close_matches(name, names, n=1)
    return f" (did you mean {near[0]!r}?)" if near else ""
