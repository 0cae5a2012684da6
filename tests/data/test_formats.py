"""Each format gives the values that were written into it, or names what is wrong."""

import io
import json
import zipfile
from datetime import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from release.parsers import stats_file
from scipy.io import arff
from sklearn.datasets import dump_svmlight_file
from typer.testing import CliRunner

from capc import InputError, load
from capc.cli import app
from capc.data.options import Options
from capc.data.site import SiteMap, read_site
from capc.data.sources import read_table
from capc.schema import CategoryFeature, NumericFeature, Schema

SHARED = Path(__file__).resolve().parents[3] / "shared/data"
FRAME = pd.DataFrame(
    {"id": [7, 8, 8], "dose": [1.234, None, 3.0], "town": ["Bern", "Bath", None], "dx": [True, False, True]}
)
HEADER = """% a comment
@RELATION 'trial: -C -2'
@attribute 'body mass' REAL
@attribute town{'Bath, Avon', Bern}
@attribute note string
@attribute seen date "yyyy-MM-dd"
@attribute gout {1,0}
@attribute flu {0,1}
@data
"""
DENSE = "1.234, 'Bath, Avon', 'it\\'s 5%', ?, 1, 0 % why\n0,Bern,?,\"2020-01-02\",0,1\n?,Bern,?,?,1,1\n"
SPARSE = "{0 1.234, 2 'it\\'s 5%'}\n{1 Bern,3 \"2020-01-02\",4 0,5 1}\n?,Bern,?,?,1,1\n"


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def cells(series):
    return series.astype(object).where(series.notna(), None).tolist()


def workbook(**sheets):
    book, out = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(out)
    return out.getvalue()


ROWS = [list(FRAME), *zip(*(cells(series) for _, series in FRAME.items()), strict=True)]
WRITTEN = {
    "xlsx": lambda: workbook(ward=[["Ward 7"], [], *ROWS]),
    "parquet": lambda: FRAME.set_index("id").to_parquet(),
    "parquet with an unnamed index": lambda: FRAME.set_axis([5, 1, 9]).to_parquet(),
    "json lines": lambda: FRAME.to_json(orient="records", lines=True),
    "json array": lambda: FRAME.to_json(orient="records", indent=1),
}


@pytest.mark.parametrize("form", WRITTEN)
def test_a_format_is_known_by_its_content(save, form):
    data = load(save("records.csv", WRITTEN[form]()), labels="dx", person="id")
    assert {name: cells(series) for name, series in data.features.items()} == {
        "dose": [1.234, None, 3],
        "town": ["bern", "bath", None],
    }
    assert data.y[:, 0].tolist() == [True, False, True]
    assert data.person.tolist() == load(FRAME, labels="dx", person="id").person.tolist()


def test_sheets_dates_and_stored_numbers(save):
    rows = [["day", "a", "b", "dx"], [datetime(2020, 1, 2), 1.234, "1,5", 1], [None, 2, "2,5", 0]]
    path = save("book.xlsx", workbook(notes=[["Read me"]], about=[["by", "us"]], Ward=rows))
    with pytest.raises(InputError, match="`sheet`: 'about', 'Ward'"):
        load(path)
    shown = CliRunner().invoke(app, ["inspect", str(path), "--sheet", "ward", "--labels", "dx", "--json"])
    assert json.loads(shown.stdout)["labels"] == {"dx": 1}
    features = load(path, sheet="Ward", labels="dx").features
    assert [cells(features[name])[0] for name in ("day", "a", "b")] == ["2020-01-02", 1.234, 1.5]


def test_a_formula_gives_its_saved_value_or_is_refused(save):
    content, out = workbook(ward=[["a", "b", "dx"], [1, "=A2*2", 1], [2, 5, 0]]), io.BytesIO()
    with pytest.raises(InputError, match="column B, row 2: the formula has never been computed"):
        load(save("book.xlsx", content), labels="dx")
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(out, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"<v />", b"<v>2</v>").replace(b"<v></v>", b"<v>2</v>"))
    assert load(save("book.xlsx", out.getvalue()), labels="dx").features["b"].tolist() == [2, 5]


@pytest.mark.parametrize("body", [DENSE, SPARSE])
def test_arff_dense_and_sparse(save, body):
    data = load(save("trial.txt", HEADER + body))
    assert {name: cells(series) for name, series in data.features.items()} == {
        "body mass": [1.234, 0, None],
        "town": ["bath, avon", "bern", "bern"],
        "note": ["it's 5%", None, None],
        "seen": [None, "2020-01-02", None],
    }
    assert data.label_names == ("gout", "flu")
    assert data.y.tolist() == [[True, False], [False, True], [True, True]]


def test_mulans_xml_wins_and_labels_left_out_are_no_features(save):
    save("trial-train.arff", HEADER.replace("-C -2", "-C 2") + DENSE)
    save("trial-test.arff", HEADER.replace("-C -2", "-C 2") + SPARSE)
    xml = save("trial.xml", '<labels xmlns="urn:x"><label name="flu"><label name="gout"/></label></labels>')
    data = load(xml.parent, labels="flu")
    assert list(data.kinds) == ["body mass", "town", "note", "seen"]
    assert data.y[:, 0].tolist() == [False, True, True] * 2
    assert data.part.tolist() == ["train"] * 3 + ["test"] * 3
    save("trial.xml", '<!DOCTYPE a [<!ENTITY b "flu">]><labels><label name="&b;"/></labels>')
    with pytest.raises(InputError, match="declares entities"):
        load(xml.parent)


@pytest.mark.parametrize("sizes", ["", "4 3 3\n"])
def test_libsvm_parts_may_lack_features_and_labels(save, sizes):
    x = np.array([[0.5, 0, 0], [1, 2, 0], [0, 0, 1e-7], [3, 0, 0]])
    y = np.array([[0, 0, 0], [1, 0, 1], [0, 1, 0], [1, 0, 0]])
    parts = {"train": x, "test": x * [1, 1, 0] + [0, 1, 0]}
    paths = []
    for part, values in parts.items():
        dump_svmlight_file(values, y, out := io.BytesIO(), multilabel=True)
        paths.append(save(f"{part}.svm", sizes.encode() + out.getvalue()))
    data = load(paths)
    np.testing.assert_array_equal(data.features, np.vstack([*parts.values()]))
    np.testing.assert_array_equal(data.y, np.vstack([y, y]))


def test_goemotions_layout_has_no_quoting(save):
    save("labels.txt", "Anger\nJoy\nneutral")
    save("dev.tsv", 'the end"\t2\teezlygj\n')
    data = load(save("train.tsv", '"it opens\t0,1\teebbqej\nand, goes on\t1\ted00q6i\n').parent)
    assert {name: cells(series) for name, series in data.features.items()} == {
        "text": ['"it opens', "and, goes on", 'the end"']
    }
    assert data.label_names == ("Anger", "Joy", "neutral")
    assert data.y.astype(int).tolist() == [[1, 1, 0], [0, 1, 0], [0, 0, 1]]
    assert data.part.tolist() == ["train", "train", "val"]


def test_a_stray_quote_in_a_tsv_swallows_no_row(save):
    data = load(save("notes.tsv", 'note\tdx\n"one\t1\ntwo\t0\nthree"\t1\n'), labels="dx")
    assert data.y[:, 0].tolist() == [True, False, True]


def test_columns_name_a_headerless_file(save):
    path = save("records.csv", "30,f,1\n40,m,0\n")
    assert load(path, columns="age,sex,dx", labels="dx").features["age"].tolist() == [30, 40]
    with pytest.raises(InputError, match="line 1: `columns` has 2 columns, but this row has 3"):
        load(path, columns="age,sex")
    with pytest.raises(InputError, match="`sheet` means nothing"):
        load(path, sheet="a")


def test_an_error_in_joined_files_names_the_file_and_its_own_line(save):
    save("train.csv", "age,dx\n1,1\n2,0\n")
    folder = save("test.csv", "dx,age\n1,3\nperhaps,4\n").parent
    with pytest.raises(InputError, match=r"test\.csv, column 'dx', line 3: the label is not binary"):
        load(folder, labels="dx")
    save("val.csv", "age,other\n1,1\n")
    with pytest.raises(InputError, match=r"train\.csv has no column 'other'"):
        load(folder, labels="dx")
    save("train.tsv", "")
    with pytest.raises(InputError, match="more than one data set"):
        load(folder)


SURVEY = pd.DataFrame(
    {
        "weight": [70.3, 0, 999, 8888],
        "age": [34.0, 80, 51, 777],
        "pain": [0.0, 4, 10, 7],
        "sex": [1.0, 2, 2, 3],
        "town": ["Köln", "", "Bern", "Bern"],
        "seen": [datetime(2020, 1, 2), None, datetime(1950, 3, 4, 5, 6), None],
        "gout": [1.0, 2, 2, 1],
        "flu": [0.0, 1, 1, 0],
    }
)
VALUE_LABELS = {
    "weight": {999: "Refused", 8888: "Waage defekt"},
    "age": {80: "80 or older", 777: "Don't know"},
    "pain": {0: "none", 10: "worst"},
    "sex": {1: "Male", 2: "Female", 9: "Refused"},
    "gout": {1: "Yes", 2: "No", 7: "Refused"},
    "flu": {0: "absent", 1: "present"},
}


@pytest.mark.parametrize("suffix", ["dta", "sav"])
def test_value_labels_make_categories_and_leave_measurements(save, suffix):
    content = stats_file(SURVEY, suffix, variable_value_labels=VALUE_LABELS)
    save(f"train.{suffix}", content)
    data = load(save(f"test.{suffix}", content).parent, labels="gout,flu")
    assert {name: cells(series)[4:] for name, series in data.features.items()} == {
        "weight": [70.3, 0, None, None],
        "age": [34, 80, 51, None],
        "pain": [0, 4, 10, 7],
        "sex": ["male", "female", "female", "3"],
        "town": ["köln", None, "bern", "bern"],
        "seen": ["2020-01-02", None, "1950-03-04 05:06:00", None],
    }
    assert data.y.astype(int).tolist() == [[1, 0], [0, 1], [0, 1], [1, 0]] * 2


def test_a_schema_and_a_config_may_name_the_code_or_its_label(save):
    content = stats_file(SURVEY, "sav", variable_value_labels=VALUE_LABELS, missing_ranges={"pain": [7]})
    table = read_table(save("survey.sav", content))

    def read(feature, **own):
        schema = Schema(features=[feature], labels=["gout"], input_bound=1000)
        records = read_site(table, schema, SiteMap(columns={feature.name: own}), labels=True).records
        assert records.y[:, 0].tolist() == [True, False, False, True]
        return records.x[:, 0].tolist()

    for categories, codes in [
        (("male", "female"), {}),
        (("1", "2"), {}),
        (("m", "f"), {"1": "m", "2": "f"}),
        (("m", "f"), {"male": "m", "Female": "f"}),
        (("2", "1"), {"Male": "2", "Female": "1"}),
    ]:
        sex = CategoryFeature(name="sex", categories=categories, shares=(0.5, 0.5))
        assert np.sign(read(sex, codes=codes)).tolist() == [1, -1, -1, 0]
    assert read(NumericFeature(name="sex", centre=0, scale=1)) == [1, 2, 2, 3]
    assert read(NumericFeature(name="pain", centre=0, scale=1)) == [0, 4, 10, 0]
    assert read(NumericFeature(name="age", centre=0, scale=1), codes={"777": "5"}) == [34, 80, 51, 5]


def test_stata_as_pandas_writes_it(save):
    frame = pd.DataFrame({"weight": np.float32([70.3, np.nan]), "dx": pd.Categorical(["yes", "no"])})
    frame.to_stata(out := io.BytesIO(), write_index=False, version=114)
    data = load(save("old", out.getvalue()), labels="dx")
    assert cells(data.features["weight"]) == [70.3, None] and data.y[:, 0].tolist() == [True, False]


def test_xpt_has_exact_zeros_and_no_encoding_of_its_own(save):
    frame = pd.DataFrame({"dose": [0, 1.125], "town": ["XXXX", "Bern"], "dx": [0.0, 1.0]})
    content = stats_file(frame, "xpt", file_format_version=5).replace(b"XXXX", "Омск".encode("cp1251"))
    with pytest.raises(InputError, match="`encoding`"):
        load(path := save("DEMO_J.XPT", content))
    table = read_table(path, Options(encoding="cp1251"))
    assert [column.texts for column in table.columns] == [["0", "1.125"], ["Омск", "Bern"], ["0", "1"]]
    with pytest.raises(InputError, match="several data sets"):
        load(save("two.xpt", content + content[240:]))


@pytest.mark.parametrize("suffix", ["xpt", "dta", "sav"])
def test_a_statistics_file_that_is_cut_short_is_refused(save, suffix):
    with pytest.raises(InputError, match="damaged or incomplete"):
        load(save("records", stats_file(SURVEY, suffix)[:-50]))


@pytest.mark.parametrize("plus", ["+1", "1", "1.0"])
def test_libsvms_signs_are_one_label(save, plus):
    save("test.svm", f"{plus} 1:4\n")
    path = save("train.svm", f"{plus} 1:1\n-1 1:2\n-1 1:3\n")
    data = load(path.parent)
    assert data.label_names == ("labels",) and data.y[:, 0].tolist() == [True, False, False, True]
    # Release 0.1 drafted a schema of two classes from such a file.
    features = [NumericFeature(name="feature_1", centre=0, scale=1)]
    for names, single, expected in [(["labels"], False, [1, 0, 0]), (["-1", "1"], True, [0, 1, 1])]:
        schema = Schema(features=features, labels=names, single_label=single)
        site_map = SiteMap(columns={schema.label_columns[0]: "labels"})
        assert read_site(path, schema, site_map, labels=True).records.y[:, 0].tolist() == expected
    save("test.svm", "2 1:4\n2 1:5\n1 1:6\n")
    assert set(load(path.parent).label_names) == {"-1", "1", "2"}


def test_what_an_arff_file_declares_is_a_value(save):
    header = "@relation r\n@attribute a {+,-,NA,none,null,'?'}\n@attribute dx {0,1}\n@data\n"
    path = save("t.arff", header + "+,1\n-,0\nNA,1\nnone,0\nnull,1\n'?',0\n?,1\n")
    values = load(path, labels="dx").features["a"]
    assert values.nunique() == 6 and values.isna().tolist() == [False] * 6 + [True]


def test_parquets_integer_categories_stay_categories(save):
    frame = pd.DataFrame({"ward": pd.Categorical([3, 7, None]), "age": [3, 7, 9], "dx": [0, 1, 0]})
    data = load(save("t.parquet", frame.to_parquet()), labels="dx")
    assert data.kinds == {"ward": "category", "age": "numeric"}
    assert cells(data.features["ward"]) == ["3", "7", None]


BROKEN = {
    "line 4: this looks like a row of totals": "id,age,dx\n1,30,a|b\n2,40,a\nTotal,70,\n",
    "line 1: this looks like a record": "30,secret,1\n40,m,0\n50,secret,0\n",
    r"old Excel workbook \(.xls\)": b"\xd0\xcf\x11\xe0" + bytes(40),
    "damaged Excel workbook": b"PK\x03\x04xl/workbook.xml",
    "damaged or incomplete Parquet": b"PAR1SECRET",
    "line 3: this is not valid JSON": '{"a": 1}\n\n{"a": SECRET}\n',
    "line 2: a record must be an object": '{"a": 1}\n"SECRET"\n',
    "column 'town', line 11: the value is not one": HEADER + DENSE.replace("Bern", "SECRET", 1),
    "line 12: there are 6 attributes, but this row has 5": HEADER + DENSE[:-3],
    "line 10: a quoted value": HEADER + "1,Bern,'SECRET,?,1,1\n",
    "line 11: a sparse row": HEADER + "{0 1}\n{6 SECRET}\n",
    "line 10: a sparse row": HEADER + "{0 1, 0 2}\n",
    "line 10: the row's brace": HEADER + "{0 1, 1 SECRET",
    "-C 9 in @relation": HEADER.replace("-C -2", "-C 9") + DENSE,
    "Relational attributes": HEADER.replace("string", "relational") + DENSE,
    "has no rows": HEADER,
    "line 3: a row must be its labels": "1 1:2\n\n2,3 1:SECRET\n1 2:3\n",
    "promises 3 rows, and 1 follow": "3 2 2\n1 1:2\n",
    "capc holds every cell": "1 2 999999999999\n1 1:2\n",
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_file_is_refused_with_its_cause_and_no_cell(save, message):
    with pytest.raises(InputError, match=message) as refusal:
        load(save("records", BROKEN[message]))
    assert "secret" not in str(refusal.value).lower()


@pytest.mark.skipif(not SHARED.exists(), reason="the samples are absent")
def test_published_files_match_scipy_and_their_makers_counts():
    path = SHARED / "formats/mulan/emotions-test.arff"
    data, expected = load(path), pd.DataFrame(arff.loadarff(path)[0])
    np.testing.assert_array_equal(data.features, expected.iloc[:, :72])
    np.testing.assert_array_equal(data.y, expected.iloc[:, 72:] == b"1")
    medical = load(SHARED / "formats/mulan/medical.arff")
    assert medical.y.shape == (978, 45) and all(name.startswith("Class-") for name in medical.label_names)
    assert load(SHARED / "goemotions/dev.tsv").y.shape == (5426, 28)
