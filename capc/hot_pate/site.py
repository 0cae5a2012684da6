"""A deployed answerer's teachers, from the [text] table of its party.toml."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from capc.data.options import Options
from capc.errors import InputError
from capc.files import user_path
from capc.hot_pate.loading import load_model, prompt_teachers
from capc.hot_pate.prompting import Prompting, read_template
from capc.hot_pate.texts import read_texts
from capc.mechanisms.tokens import TokenTeachers
from capc.net.consortium import problems_of


class _Text(BaseModel):
    model_config = ConfigDict(extra="forbid")

    records: Path
    column: str | None = None
    person: str | None = None
    encoding: str | None = None
    multiline: bool | None = None
    model: str
    teachers: int = Field(ge=1, le=1 << 20)
    template: Path | None = None
    context: int = Prompting.context
    max_tokens: int = Prompting.max_tokens
    temperature: float = Prompting.temperature


def teachers_of(table: dict[str, Any], folder: Path) -> TokenTeachers:
    try:
        text = _Text.model_validate(table)
    except ValidationError as error:
        raise InputError(f"[text] in party.toml cannot be used:{problems_of(error)}") from None
    prompting = Prompting(
        template=read_template(text.template and folder / user_path(text.template)),
        context=text.context,
        max_tokens=text.max_tokens,
        temperature=text.temperature,
    )
    reading = Options(encoding=text.encoding, multiline=text.multiline)
    shards = read_texts(folder / user_path(text.records), text.column, text.person, reading).shards(
        text.teachers
    )
    model = str(folder / text.model) if (folder / text.model).is_dir() else text.model
    return prompt_teachers(load_model(model, prompting), shards)
