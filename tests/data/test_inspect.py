import json

import pytest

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
