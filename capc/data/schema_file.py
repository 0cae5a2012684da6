"""Write a schema as JSON, or as TOML with comments for whoever edits it."""

from pathlib import Path

import tomlkit

from capc.files import write_whole
from capc.schema import Schema

_HEADER = """\
What a record is, for every member of the consortium. All of them see this file, and ε does not cover it:
take its numbers from public data or from the literature, never from a member's patients.

Edit it freely before `capc consortium create`. The order of labels and of features counts.
  unit           a site that measures in another unit says so in its config, and capc converts
  bounds         [lowest, highest]; a value beyond them is clipped, and reported to its own site
  centre, scale  a model's input is (value - centre) / scale, clipped to ± input_bound
  categories     compared without regard to case; any other is read as empty
  shares         roughly how common each category is, in the same order"""
_FIELDS = (
    "name",
    "kind",
    "unit",
    "bounds",
    "centre",
    "scale",
    "categories",
    "shares",
    "backbone",
    "axes",
    "shape",
)


def to_toml(schema: Schema) -> str:
    document = tomlkit.document()
    for line in _HEADER.split("\n"):
        document.add(tomlkit.comment(line))
    document.add(tomlkit.nl())
    document["version"] = schema.version
    document["input_bound"] = schema.input_bound
    if schema.single_label:
        document["single_label"] = True
        document["class_column"] = schema.class_column
    labels = tomlkit.array()
    labels.extend(schema.labels)
    document["labels"] = labels.multiline(True)
    features = tomlkit.aot()
    for feature in schema.features:
        content, table = feature.model_dump(mode="json"), tomlkit.table()
        for key in filter(content.__contains__, _FIELDS):
            if key == "backbone":
                # TOML has no null.
                table[key] = {name: value for name, value in content[key].items() if value is not None}
            elif content[key] is None:
                table.add(tomlkit.comment(f'{key} = ""' if key == "unit" else f"{key} = [0, 100]"))
            else:
                table[key] = content[key]
        features.append(table)
    document["features"] = features
    return tomlkit.dumps(document).replace("# \n", "#\n")


def write_schema(schema: Schema, path: Path) -> None:
    text = schema.to_json() + "\n" if path.suffix.lower() == ".json" else to_toml(schema)
    write_whole(path, text.encode())
