"""Give a consortium a schema that has grown, or another one altogether."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from capc.data.text import fold, fold_code
from capc.errors import InputError
from capc.growth import Growth, NoGrowth
from capc.net.consortium import Consortium, Task
from capc.party.setup.membership import changed
from capc.schema import CategoryFeature, Schema

_NUMBER = ("centre", "scale", "unit", "bounds")


def agreed(consortium: Consortium) -> Schema:
    if consortium.agreed_schema is None:
        raise InputError("this consortium has no schema; give it one by `capc consortium schema FILE`")
    return consortium.agreed_schema


def new_feature(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """From those of a feature's settings that were `given`."""
    if categories := given.get("categories"):
        if given.keys() & set(_NUMBER):
            raise InputError("a feature with `categories` has no `centre`, `scale`, `unit` or `bounds`")
        shares = [round(1 / max(2, len(categories)), 4)] * len(categories)
        return {"kind": "category", "name": name, "shares": shares} | given
    if "shares" in given or not {"centre", "scale"} <= given.keys():
        raise InputError(
            f"say what {name} is. A number needs `centre` and `scale`: roughly its mean and standard "
            "deviation, from public data or the literature. A category needs `categories=a,b`"
        )
    return {"kind": "numeric", "name": name} | given


def extended(
    schema: Schema,
    features: Sequence[dict[str, Any]] = (),
    categories: Sequence[str] = (),
    labels: Sequence[str] = (),
    chain: dict[str, Any] | None = None,
) -> Schema:
    """`categories` are FEATURE=a,b. A `chain` that is there already gains the horizons."""
    content = schema.model_dump(mode="json")
    own = {each["name"]: each for each in content["features"] if each["kind"] == "category"}
    for item in categories:
        if not (name := max((name for name in own if item.startswith(f"{name}=")), key=len, default="")):
            raise InputError(
                f"`category` takes FEATURE=VALUE, and got {item}. "
                f"The features with categories are: {', '.join(list(own)[:20]) or 'none'}"
            )
        for value in map(str.strip, item[len(name) + 1 :].split(",")):
            if value in own[name]["categories"]:
                raise InputError(f"{name} has the category {value} already")
            own[name]["categories"].append(value)
            own[name]["shares"].append(0)
    taken = {*schema.labels, *(each.name for each in schema.features)}
    if name := next((n for n in (*(each["name"] for each in features), *labels) if n in taken), ""):
        fix = f"`category={name}=VALUE` gives it one more" if name in own else "choose another name"
        raise InputError(f"the schema has {name} already; {fix}")
    content["features"] += features
    content["labels"] += labels
    if chain:
        chains = {each["name"]: each for each in content.get("chains", [])}
        if old := chains.get(chain["name"]):
            later = [each for each in chain["horizons"] if each not in old["horizons"]]
            chain = {"unit": old["unit"]} | chain | {"horizons": old["horizons"] + later}
            if chain["unit"] != old["unit"] or min(later, default=0) < old["horizons"][-1]:
                last = f"{old['horizons'][-1]:g} {old['unit']}"
                raise InputError(f"{old['name']} can only gain horizons after {last}, in that unit")
        elif "unit" not in chain:
            raise InputError(f"the event {chain['name']} is new, so give its horizons' unit: `unit=years`")
        content["chains"] = list((chains | {chain["name"]: chain}).values())
    return Schema.from_json(json.dumps(content))


def grow(consortium: Consortium, schema: Schema) -> Consortium:
    """It raises `NoGrowth` unless all that was made under the consortium's schema can be carried forward."""
    growth = Growth.between(agreed(consortium), schema)
    if growth.adds_nothing:
        raise InputError("the consortium has this schema already")
    names = [each.name for each in schema.features] + list(schema.label_columns)
    _refuse_twins(names, [*growth.new_features, *growth.new_labels], "name")
    for feature in schema.features:
        if isinstance(feature, CategoryFeature):
            wholly_new = feature.categories if feature.name in growth.new_features else ()
            added = growth.new_categories.get(feature.name, wholly_new)
            _refuse_twins(feature.categories, added, f"category of {feature.name!r}")
    return _under(consortium, schema, remember=True)


def adopt(consortium: Consortium, schema: Schema, *, replace: bool) -> Consortium:
    """The schema grows if it can. One that looks meant to, and cannot, needs `replace`."""
    if old := consortium.agreed_schema:
        try:
            return grow(consortium, schema)
        except NoGrowth as error:
            if not replace and _names(old) < _names(schema):
                raise InputError(
                    f"{error}\nMend that, or add `replace`, which strands every teacher and paid label"
                ) from None
    # Release 0.1 can read the file for as long as it remembers no schema.
    return _under(consortium, schema, remember=bool(consortium.earlier_schemas))


def _under(consortium: Consortium, schema: Schema, *, remember: bool) -> Consortium:
    """The id stays, and with it every ledger."""
    try:
        task = Task.of(schema)
    except ValueError:
        raise InputError("the schema's input_bound must lie between 1e-9 and 1e9") from None
    known = [*consortium.earlier_schemas, consortium.agreed_schema] if remember else []
    earlier = [each for each in known if each not in (None, schema)]
    return changed(consortium, agreed_schema=schema, task=task, earlier_schemas=earlier)


def _names(schema: Schema) -> set[tuple[str, ...]]:
    categories = {(f.name, each) for f in schema.features for each in getattr(f, "categories", ())}
    return categories | {(name,) for name in (*(f.name for f in schema.features), *schema.labels)}


def _refuse_twins(names: Sequence[str], added: Iterable[str], what: str) -> None:
    """A cell or a heading that was read as one of the old could be read as the new."""
    for name in added:
        others = list(names)
        others.remove(name)
        if twin := next((other for other in others if _loosely(other) == _loosely(name)), None):
            raise NoGrowth([f"the new {what} {name!r} cannot be told from {twin!r}"])


def _loosely(name: str) -> str:
    text = fold_code(name) or fold(name) or name
    try:
        return repr(float(text.replace(",", ".")))
    except ValueError:
        return text
