"""A simulation's folder: checked before the run, and filled only once every file is ready."""

import csv
import json
import os
import tempfile
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from capc.errors import InputError
from capc.study.result import Result

FILES = (
    "result.json",
    "report.html",
    "labels.csv",
    "queries.csv",
    "schema.json",
    "before.safetensors",
    "after.safetensors",
)
_FORMULA_STARTS = ("=", "+", "-", "@")


def check_folder(out: str | PathLike[str], *, overwrite: bool) -> Path:
    """Refuse a folder that `save` could not, or must not, write to. This leaves nothing behind."""
    if not isinstance(out, str | PathLike) or not os.fspath(out):
        raise InputError(f"--out must be a folder's path; got {out!r}")
    try:
        folder = Path(out).expanduser()
        nearest = next(path for path in (folder, *folder.parents) if path.exists() or path.is_symlink())
        if not nearest.is_dir():
            raise InputError(f"--out: {nearest} is not a folder; choose another path")
        if nearest == folder:
            _check_contents(folder, overwrite)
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


def _check_contents(folder: Path, overwrite: bool) -> None:
    present = {path.name for path in folder.iterdir()}
    if present and not overwrite:
        raise InputError(f"--out: {folder} is not empty; choose another folder, or add --overwrite")
    for name in FILES:
        if name in present and ((folder / name).is_dir() or "result.json" not in present):
            raise InputError(
                f"--out: {folder / name} is not from an earlier run, so it will not be replaced; "
                "move it, or choose another folder"
            )


def save(result: Result, out: str | PathLike[str], *, overwrite: bool = False) -> None:
    """Write FILES. With `overwrite` they replace an earlier run's, and nothing else is touched."""
    folder = check_folder(out, overwrite=overwrite)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".capc-", dir=folder) as draft:
            _write(result, Path(draft))
            for name in FILES:
                Path(draft, name).replace(folder / name)
    except (OSError, SafetensorError) as error:
        raise _unwritable(out, error) from None


def _write(result: Result, folder: Path) -> None:
    # matplotlib is slow to load, and only the report needs it.
    from capc.study.report import render

    schema, answer = result.split.schema, result.answer
    texts = {
        "result.json": json.dumps(result.as_dict(), indent=2, allow_nan=False),
        "schema.json": schema.to_json(),
        "report.html": render(result),
    }
    for name, text in texts.items():
        (folder / name).write_text(text + "\n", encoding="utf-8", errors="replace")
    released = np.where(answer.answered, np.where(answer.labels, "1", "0"), "")
    _write_table(folder / "labels.csv", schema.labels, released)
    _write_table(folder / "queries.csv", schema.columns, result.cases.x)
    result.alone.model.save(folder / "before.safetensors")
    result.student.model.save(folder / "after.safetensors")


def _write_table(path: Path, header: Sequence[str], rows: Iterable[np.ndarray]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        # Quoted, so that a spreadsheet which splits at semicolons finds no new cell inside a name.
        csv.writer(file, quoting=csv.QUOTE_ALL).writerow(map(_as_text, header))
        csv.writer(file).writerows(rows)


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{name}" if name.lstrip().startswith(_FORMULA_STARTS) else name


def _unwritable(out: str | PathLike[str], error: Exception) -> InputError:
    return InputError(f"--out: cannot write to {out}: {getattr(error, 'strerror', None) or error}")
