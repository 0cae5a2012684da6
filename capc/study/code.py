"""A user's Python files: their digest, and an import that runs what the digest describes."""

import ast
import hashlib
import importlib
import importlib.util
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType

from capc.errors import InputError
from capc.user_code import run_file

_IMPORTED: dict[str, tuple[Path, bytes]] = {}
"""By module name, the source that it had when a plug-in last needed it."""


def digest_of(path: Path) -> str:
    """Of a file, and of the files that it imports from its folder or its package."""
    sources = _sources(path)
    return hashlib.sha256(b"\0".join(sources[file] for file in sorted(sources))).hexdigest()


@cache
def imported(where: str, digest: str) -> ModuleType:
    """`where` is a file, or a module's name. Built-in modules have no digest."""
    if not where.endswith(".py"):
        if digest and (found := importlib.util.find_spec(where)) and found.origin:
            _forget_edited(Path(found.origin))
        return importlib.import_module(where)
    path = Path(where)
    if digest_of(path) != digest:
        raise InputError(f"{path} is not what the study started with; keep it the same, on every host")
    _forget_edited(path)
    # First, as for a script: another study's folder may have files of the same names.
    sys.path[:] = [str(path.parent), *(each for each in sys.path if each != str(path.parent))]
    return run_file(path, f"capc_plugin_{path.stem}_{digest[:12]}")


def _forget_edited(path: Path) -> None:
    """A notebook or a Dask worker outlives an edit, and would store old code's results as the new one's."""
    now = {}
    for file, source in _sources(path).items():
        parts = file.relative_to(_root(path)).with_suffix("").parts
        now[".".join(parts).removesuffix(".__init__")] = file, source
    if any(_IMPORTED.get(name, own) != own for name, own in now.items()):
        for name, (file, _) in now.items():
            sys.modules.pop(name, None)
            with suppress(OSError):
                Path(importlib.util.cache_from_source(str(file))).unlink()
    importlib.invalidate_caches()
    _IMPORTED.update(now)


def _root(path: Path) -> Path:
    """Where its absolute imports start: above its package, if it has one."""
    return next(folder for folder in path.parents if not (folder / "__init__.py").is_file())


def _sources(path: Path) -> dict[Path, bytes]:
    waiting, sources = [path], {}
    own = next((folder for folder in path.parents if folder.parent == _root(path)), path.parent)
    while waiting:
        if (file := waiting.pop()) in sources:
            continue
        try:
            sources[file] = file.read_bytes()
            imports = _imports(sources[file])
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}; paths start at the study file") from None
        except (SyntaxError, ValueError) as error:
            raise InputError(f"{file} is not valid Python: {error}") from None
        for level, parts in imports:
            starts = (
                [file.parents[min(level, len(file.parents)) - 1]] if level else [path.parent, _root(path)]
            )
            for named in (start.joinpath(*parts) for start in starts):
                for each in (named.with_suffix(".py"), named / "__init__.py"):
                    if each.is_relative_to(own) and each.is_file():
                        waiting.append(each)
    return sources


@cache
def _imports(source: bytes) -> set[tuple[int, tuple[str, ...]]]:
    """Each name that may be a module, after the number of its leading dots. capc counts by its version."""
    found: set[tuple[int, tuple[str, ...]]] = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = tuple(f"{getattr(node, 'module', None) or ''}.{alias.name}".lstrip(".").split("."))
                if parts[0] != "capc":
                    found |= {(getattr(node, "level", 0), parts[: at + 1]) for at in range(len(parts))}
    return found
