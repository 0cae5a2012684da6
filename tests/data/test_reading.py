"""A file as people really save it reads like the clean one, or fails with its cause."""

import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest

from capc import InputError, load

HEADER = ["id", "age", "town", "dose", "dx_a", "dx_b"]
ROWS = [
    ["101", "34", "Zürich", "0.25", "1", "0"],
    ["102", "51", "Bath, Avon", "", "0", "1"],
    ["102", "52", "", "-1.125", "1", "1"],
    ["103", "29", "Zürich", "1200.5", "0", "0"],
]


def written(rows=(HEADER, *ROWS), **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return out.getvalue()


def respelled(change):
    return [HEADER, *([change(cell) for cell in row] for row in ROWS)]


CLEAN = written()
SAVED = {
    "clean": CLEAN,
    "gzip under a plain name": gzip.compress(CLEAN.encode()),
    "tabs": written(delimiter="\t"),
    "bars": written(delimiter="|"),
    "decimal commas": written(respelled(lambda cell: cell.replace(".", ",")), delimiter=";"),
    "sep line": "sep=;\n" + written(delimiter=";"),
    "all quoted": written(quoting=csv.QUOTE_ALL),
    "spaces outside quotes": written(quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "crlf": written(lineterminator="\r\n"),
    "cr": written(lineterminator="\r"),
    "trailing separators": written(lineterminator=",\n"),
    "trailing separators below the header": written([HEADER]) + written(ROWS, lineterminator=",\n"),
    **{code: CLEAN.encode(code) for code in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")},
    "title": "Ward 7, spring\n\n" + CLEAN,
    "padded title": "Ward 7,,,,,\nExported,2024,,,,\n,,,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,,,,\n\n"),
    "repeated header": written([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "saved index": written([["", *HEADER], *([index, *row] for index, row in enumerate(ROWS))]),
    "stray spaces": written([f" {cell}\xa0" for cell in row] for row in [HEADER, *ROWS]),
    "capitals": written(respelled(str.upper)),
    "decomposed accent": CLEAN.replace("ü", "u\u0308", 1),
    "full stop": CLEAN.replace("Zürich", "Zürich.", 1),
    "full width": CLEAN.replace("34", "３４"),
    "unicode minus": CLEAN.replace("-", "−"),
    "thousands": CLEAN.replace("1200.5", '"1,200.50"'),
    "units": written([HEADER, *([*row[:3], row[3] and f"{row[3]} mg", *row[4:]] for row in ROWS)]),
    "id spellings": CLEAN.replace("102", "00102", 1).replace("101", "101.0"),
    **{f"empty as {na}": written(respelled(lambda cell, na=na: cell or na)) for na in ("NA", "#N/A", "?")},
    **{
        f"labels as {yes}": written(respelled(lambda cell, to={"1": yes, "0": no}: to.get(cell, cell)))
        for yes, no in [("Yes", "NO"), ("TRUE", "false"), ("1.0", "0.0")]
    },
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "ward.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path, **{"labels": "dx_*", "person": "id", **options})

    return read


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_values(read, way):
    data = read(SAVED[way])
    assert data.kinds == {"age": "numeric", "town": "category", "dose": "numeric"}
    assert data.features["age"].tolist() == [34, 51, 52, 29]
    np.testing.assert_array_equal(data.features["dose"], [0.25, np.nan, -1.125, 1200.5])
    assert data.features["town"].astype(object).fillna("").tolist() == ["zürich", "bath, avon", "", "zürich"]
    assert data.label_names == ("dx_a", "dx_b")
    assert data.y.tolist() == [[True, False], [False, True], [True, True], [False, False]]
    assert data.person.tolist() == read(CLEAN).person.tolist()
    assert pd.factorize(data.person)[0].tolist() == [0, 1, 1, 2]


BROKEN = {
    "is empty": "\n \n",
    "no rows": written([HEADER]),
    "single column": "id\n1\n2\n",
    "line 1: this looks like a record": written(ROWS),
    "more than one column is named 'age'": CLEAN.replace("dose", "age "),
    "line 3: .* 6 columns, but this row has 7": CLEAN.replace('"', ""),
    "line 6: .* 6 columns, but this row has 1": CLEAN + "Source: SECRET\n",
    "line 5: a quoted cell": CLEAN.replace("29", '"SECRET'),
    "damaged or incomplete gzip": gzip.compress(CLEAN.encode())[:-9],
    "Excel workbook": b"PK\x03\x04" + bytes(40),
    "not a text file": bytes(range(256)),
    "column 'age', line 4: not a number": CLEAN.replace("52", "SECRET"),
    "column 'age', line 5: not a number": CLEAN.replace("29", "inf"),
    "column 'age', line 2: not a number": CLEAN.replace("34", "10²"),
    "column 'age', line 3: the number is too large": CLEAN.replace("51", "1e999"),
    "column 'dose', line 2: the column mixes decimal": CLEAN.replace("0.25", '"0,25"'),
    "column 'dose', line 2: the number's unit differs": CLEAN.replace("0.25", "25%"),
    "column 'dx_a', line 2: the label is not binary": CLEAN.replace("0.25,1", "0.25,SECRET"),
    "column 'dx_b', line 2: the label is not binary": CLEAN.replace("0.25,1,0", "0.25,1,-1"),
    r"column 'id', line 3 \(and 1 more\): the person's id is empty": CLEAN.replace("102", "NA"),
    "column 'id', line 2: the id has been rounded": CLEAN.replace("101", "1.01E+15"),
    # A title, an empty line and a cell of two lines all count.
    "column 'age', line 8": "Title\n\n" + CLEAN.replace("Bath, ", "Bath\n").replace("29", "<30"),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_file_is_refused_with_its_cause_and_no_cell(read, message):
    with pytest.raises(InputError, match=message) as refusal:
        read(BROKEN[message])
    assert "secret" not in str(refusal.value).lower()


@pytest.mark.parametrize(
    ("separator", "doubtful", "other", "expected"),
    [
        (",", "1.234", "7", 1.234),
        (",", "1,234", "7.5", 1234),
        (";", "1,234", "7,5", 1.234),
        (";", "1.234", "7,5", 1234),
        (";", "1.234", "7.5", 1.234),
        (";", "1.234", "7", None),
        (",", "1,234", "7", None),
    ],
)
def test_three_digits_after_a_mark_follow_the_other_columns(read, separator, doubtful, other, expected):
    text = written([["id", "a", "b", "dx_a"], [1, doubtful, other, 1], [2, 5, 6, 0]], delimiter=separator)
    if expected is None:
        with pytest.raises(InputError, match=r"column 'a', line 2: .* fraction or thousands"):
            read(text)
    else:
        assert read(text).features["a"].tolist() == [expected, 5]


def test_a_rarely_measured_number_does_not_become_a_category(read):
    cells = [*range(12), *["not measured"] * 30]
    with pytest.raises(InputError, match="column 'crp', line 14"):
        read(written([["id", "crp", "dx_a"], *([row, cell, row % 2] for row, cell in enumerate(cells))]))


def test_none_is_an_answer_among_words_and_a_noted_gap_among_numbers(read):
    data = read("id,allergy,packs,dx_a\n1,None,None,1\n2,nuts,3,0\n")
    assert data.features["allergy"].tolist() == ["none", "nuts"]
    assert data.features["packs"].isna().tolist() == [True, False]
    assert any("'packs'" in note for note in data.notes)


def test_a_wide_title_over_a_narrow_table(read):
    assert list(read("Ward 7,spring,\nid,age,dx_a\n1,30,1\n2,40,0\n").kinds) == ["age"]


def test_numbers_survive_exactly_across_batches(read, monkeypatch):
    monkeypatch.setattr("capc.data.formats.header._CELLS_PER_BATCH", 100)
    rng = np.random.default_rng(0)
    values = rng.normal(size=300) * 10.0 ** rng.integers(-30, 30, 300)
    frame = pd.DataFrame({"id": range(300), "wild": values, "tame": rng.random(300), "dx_a": values > 0})
    pd.testing.assert_frame_equal(read(frame.to_csv()).features, frame[["wild", "tame"]], check_exact=True)


def test_paths_that_are_not_files(tmp_path):
    with pytest.raises(InputError, match=r"not found: .*absent\.csv"):
        load(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="is a folder"):
        load(tmp_path)
