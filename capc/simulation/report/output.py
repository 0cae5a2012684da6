"""A simulation's folder: checked before the run, and filled only once every file is ready."""

import json
import os
import tempfile
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from safetensors import SafetensorError

from capc.errors import InputError
from capc.files import put_in_place, user_path
from capc.learn.learner import use_of
from capc.learn.saved import save_student
from capc.simulation.report.tables import write_tables
from capc.simulation.result import Result

FILES = (
    "result.json",
    "report.html",
    "labels.csv",
    "queries.csv",
    "schema.json",
    "before.safetensors",
    "after.safetensors",
)
SHARED_MODEL = "shared.safetensors"
_PRIVATE = 0o600  # the files hold the querier's records, and what it learned of others'


def file_names(queriers: int, release: str, learn: str = "votes") -> list[str]:
    models = [name for querier in range(1, queriers) for name in _model_names(querier)]
    if learn == "gradients":
        return [*(name for name in FILES if not name.endswith(".csv")), *models, SHARED_MODEL]
    return [*FILES, *models, *(["scores.csv"] if release == "scores" else [])]


def _model_names(querier: int) -> tuple[str, str]:
    suffix = f"-{querier + 1}" if querier else ""
    return f"before{suffix}.safetensors", f"after{suffix}.safetensors"


def _earlier_files(folder: Path) -> list[str]:
    """The files that the folder's result.json says an earlier run wrote."""
    if not (folder / "result.json").is_file():
        return []
    try:
        earlier = json.loads((folder / "result.json").read_bytes())
        queriers, release = len(earlier["per_querier"]), earlier["settings"]["release"]
        return file_names(queriers, release, earlier.get("learn", "votes"))
    except (ValueError, KeyError, TypeError):
        return list(FILES)


def check_folder(out: str | PathLike[str], names: Sequence[str] = FILES, *, overwrite: bool) -> Path:
    """Refuse a folder that `save` could not, or must not, write to. This leaves nothing behind."""
    if not isinstance(out, str | PathLike) or not os.fspath(out):
        raise InputError(f"`out` must be a folder's path; got {out!r}")
    try:
        folder = user_path(out)
        nearest = next(path for path in (folder, *folder.parents) if path.exists() or path.is_symlink())
        if not nearest.is_dir():
            raise InputError(f"`out`: {nearest} is not a folder; choose another path")
        if nearest == folder:
            _check_contents(folder, names, overwrite)
        with tempfile.TemporaryDirectory(prefix=".capc-", dir=nearest) as trial:
            # The file system may also refuse a name.
            for name in folder.relative_to(nearest).parts:
                if name != "..":
                    Path(trial, name).mkdir(exist_ok=True)
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise _unwritable(out, error) from None
    return folder


def _check_contents(folder: Path, names: Sequence[str], overwrite: bool) -> None:
    present = {path.name for path in folder.iterdir()}
    if present and not overwrite:
        raise InputError(f"`out`: {folder} is not empty; choose another folder, or add `overwrite`")
    earlier = _earlier_files(folder)
    for name in names:
        if name in present and ((folder / name).is_dir() or name not in earlier):
            raise InputError(
                f"`out`: {folder / name} is not from an earlier run, so it will not be replaced; "
                "move it, or choose another folder"
            )


def save(result: Result, out: str | PathLike[str], *, overwrite: bool = False) -> None:
    """With `overwrite` the files replace an earlier run's, and nothing else is touched."""
    names = file_names(len(result.outcomes), result.settings.release, result.learn)
    folder = check_folder(out, names, overwrite=overwrite)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stale = set(_earlier_files(folder)) - set(names)
        with tempfile.TemporaryDirectory(prefix=".capc-", dir=folder) as draft:
            _write(result, Path(draft))
            for name in names:
                Path(draft, name).chmod(_PRIVATE)
                put_in_place(Path(draft, name), folder / name)
        for name in stale:
            (folder / name).unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise _unwritable(out, error) from None


def _write(result: Result, folder: Path) -> None:
    # matplotlib is slow to load, and only the report needs it.
    from capc.simulation.report.page import render

    texts = {
        "result.json": json.dumps(result.as_dict(), indent=2, allow_nan=False),
        "schema.json": result.split.schema.to_json(),
        "report.html": render(result),
    }
    for name, text in texts.items():
        (folder / name).write_text(text + "\n", encoding="utf-8", errors="replace")
    if result.job:
        (folder / SHARED_MODEL).write_bytes(result.job.shared.to_bytes(result.split.schema))
    else:
        write_tables(result, folder)
    for querier, outcome in enumerate(result.outcomes):
        for name, student in zip(_model_names(querier), (outcome.alone, outcome.student), strict=True):
            use = use_of(student, result.split.schema)
            save_student(folder / name, student.model, result.split.schema, student.untaught, use)


def _unwritable(out: str | PathLike[str], error: Exception) -> InputError:
    return InputError(f"`out`: cannot write to {out}: {getattr(error, 'strerror', None) or error}")
