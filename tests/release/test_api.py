"""The public API is what docs/api.md lists. To pin a new name: python tests/release/test_api.py"""

import inspect
import re
from importlib import import_module
from pathlib import Path

import typer

import capc
from capc import cli

PINNED, DOCS = Path(__file__).with_name("api.txt"), Path(__file__).parents[2] / "docs"
IN_THE_MANUAL = {word for page in DOCS.glob("*.md") for word in re.findall(r"[.`](\w+)", page.read_text())}
MADE = ("LocalConsortium", "Backbone", "PublicModel")


def public():
    for module in (capc, capc.label_dp, capc.hot_pate):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def imported_by_the_manual():
    for page in DOCS.glob("*.md"):
        for module, names in re.findall(r"^from (capc\.[\w.]+) import (.*)", page.read_text(), re.M):
            for name in names.split(", "):
                yield f"{module}.{name}", getattr(import_module(module), name)


def arguments(name, function):
    yield name
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(parameters):
        default = each.default if isinstance(each.default, int | float | str | tuple | None) else "..."
        where = "" if each.kind == each.KEYWORD_ONLY else f"{place}: "
        yield f"{name}({where}{each.name}{'' if each.default is each.empty else f'={default!r}'})"


def python_api():
    for name, thing in (*public(), *imported_by_the_manual()):
        if inspect.isclass(thing) and issubclass(thing, Exception):
            yield f"{name} exits with {thing.exit_status}"
        elif callable(thing):
            # The others are returned, and not made by users.
            made = (
                not inspect.isclass(thing)
                or name.rpartition(".")[2] in MADE
                or issubclass(thing, capc.Mechanism)
            )
            yield from arguments(name, thing) if made else [name]
        else:
            yield from (f"{name} has {each}" for each in thing)
        if inspect.isclass(thing):
            yield from members(name, thing)


def members(name, kind):
    """A class's fields, and those of its methods and properties that the manual names."""
    fields = vars(kind).get("__annotations__", ())
    for member in {*fields, *(each for each in vars(kind) if each in IN_THE_MANUAL)}:
        if member.startswith(("_", "model_")):
            continue
        found = getattr(kind, member, None)
        yield from arguments(f"{name}.{member}", found) if callable(found) else [f"{name}.{member}"]


def commands(name, command):
    yield name
    for each in command.params:
        yield from (f"{name} {flag}" for flag in each.opts)
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", inner)


def surface():
    return {*python_api(), *commands("capc", typer.main.get_command(cli.app))}


def test_nothing_pinned_is_gone_and_nothing_new_is_unpinned():
    pinned, now = set(PINNED.read_text().splitlines()), surface()
    assert sorted(pinned - now) == [], "programs written against a release would break"
    assert sorted(now - pinned) == [], f"if these are meant to last, run python {Path(__file__).name}"


def test_the_manual_lists_every_name():
    page = (DOCS / "api.md").read_text()
    assert set(re.findall(r"`(capc\.[\w.]*\w)`", page)) == {name for name, _ in public()}


def test_type_checkers_see_every_name():
    stub = Path(capc.__file__).with_suffix(".pyi").read_text()
    assert set(re.findall(r"(\w+) as \1\b", stub)) == {*capc.__all__, "label_dp", "hot_pate"}


if __name__ == "__main__":
    earlier = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*earlier, *surface()})))
