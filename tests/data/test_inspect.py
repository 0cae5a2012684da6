import json

import pytest
from PIL import Image

from capc.cli.inspect import inspect


@pytest.fixture
def ward(tmp_path):
    path = tmp_path / "ward.csv"
    path.write_text("who,[/bold] :smile:,town,dx_a\n1,30,Bath,yes\n1,,York,no\n2,41,York,yes\n")
    return path


def test_json(ward, capsys):
    inspect(ward, labels="dx_*", person="who", json=True)
    shown = json.loads(capsys.readouterr().out)
    assert (shown["rows"], shown["people"], shown["labels"]) == (3, 2, {"dx_a": 2})
    assert shown["features"] == {"[/bold] :smile:": "numeric", "town": "category"}
    assert shown["empty"] == {"[/bold] :smile:": 1, "town": 0}


def test_names_are_not_markup_and_no_cell_is_shown(ward, capsys):
    inspect(ward, labels="dx_*", person="who")
    shown = capsys.readouterr().out
    assert "[/bold] :smile:" in shown and "66.7%" in shown
    assert "york" not in shown.lower()


@pytest.mark.parametrize("folders", [("JPEGImages", "JPEGImages"), ("cat", "dog")])
def test_images_of_mixed_sizes(tmp_path, capsys, folders):
    for at, (folder, name) in enumerate(zip(folders, ("cat", "dog"), strict=True)):
        (tmp_path / folder).mkdir(exist_ok=True)
        Image.new("L", (8 + at, 5), 90 * at).save(tmp_path / folder / f"{at}.jpg")
        if folder == "JPEGImages":
            (tmp_path / "Annotations").mkdir(exist_ok=True)
            xml = f"<annotation><object><name>{name}</name></object></annotation>"
            (tmp_path / f"Annotations/{at}.xml").write_text(xml)
    inspect(tmp_path, json=True)
    shown = json.loads(capsys.readouterr().out)
    assert (shown["rows"], shown["labels"]["cat"], shown["labels"]["dog"]) == (2, 1, 1)
    assert any("`image_size`" in note for note in shown["notes"])
