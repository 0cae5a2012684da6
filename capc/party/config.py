"""A party's `party.toml`. Paths in it are relative to the file."""

import tomllib
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from capc.errors import InputError
from capc.net.consortium import Address, Consortium, Name, Role, problems_of

FILE = "party.toml"


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    folder: Path
    """Where the file lies. It is not a setting."""
    version: Literal[1] = 1
    name: Name
    roles: tuple[Role, ...] = Field(min_length=1)
    address: Address | None = None
    """Where the others dial this party. With none, it only dials out."""
    listen: Address | None = None
    identity: Path = Path("identity.pem")
    consortium: Path = Path("consortium.json")
    state: Path = Path("state")
    teachers: Path = Path("teachers")
    """A folder of model files."""
    mechanisms: tuple[Path, ...] = ()
    paused: bool = False
    refuse: tuple[str, ...] = ()
    deadline: float = Field(default=60, gt=0, le=3600)
    """How many seconds a silent peer is waited for."""
    health: Address | None = None
    metrics: Address | None = None
    data: dict[str, Any] = {}
    """How this site's exports map onto the schema. Its `lacks` lists the labels that the site has not."""

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        path = Path(path).expanduser()
        path = path / FILE if path.is_dir() else path
        try:
            raw = path.read_bytes()
            text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
            return cls.model_validate(tomllib.loads(text) | {"folder": path.absolute().parent})
        except OSError as error:
            raise InputError(
                f"cannot read {path}: {error.strerror}; run `capc init`, or give --config"
            ) from None
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{path} is not valid TOML: {error}") from None
        except ValidationError as error:
            raise InputError(f"{path} cannot be used:{problems_of(error)}") from None

    def path(self, setting: Path) -> Path:
        return self.folder / setting.expanduser()

    def ledger(self, role: Role) -> Path:
        return self.path(self.state) / f"{role}.sqlite"

    def load_consortium(self) -> Consortium:
        return Consortium.load(self.path(self.consortium))
