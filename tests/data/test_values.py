"""A cell is read as what it means in its column, or it is refused."""

import numpy as np
import pandas as pd
import pytest

import capc
from capc.data.drafting import draft
from capc.data.encode import encode
from capc.data.site import SiteMap, read_site
from capc.hot_pate.texts import read_texts
from capc.schema import CategoryFeature, NumericFeature, Schema


def load(cells, **options):
    return capc.load(pd.DataFrame({"id": range(len(cells)), "v": cells}), person="id", **options)


def values(cells):
    return load(cells).features["v"].astype(object).fillna("").tolist()


def categories(cells, declared, **column):
    """The category that a site reads each cell as."""
    feature = CategoryFeature(name="v", categories=declared, shares=[0] * len(declared))
    site_map = SiteMap(columns={"v": column})
    frame = pd.DataFrame({"id": range(len(cells)), "v": cells})
    x = read_site(frame, Schema(features=[feature], labels=["dx"]), site_map, labels=False).records.x
    return [declared[row.argmax()] if row.any() else "" for row in x]


@pytest.mark.parametrize(
    "codes",
    [
        ["0042", "042", "4019"],
        ["250", "250.0", "250.00", "V70.0"],
        ["137L.", "137l.", "H33.."],
        ["XaIQi", "XaIQI", "Ub0oo"],
        ["E....", "e....", "Eu..."],
        ["AA", "Aa", "aa"],
        ["+", "-", "++"],
        ["-", "1+", "2+", "trace"],
        ["01.2020", "02.2020", "11.2020"],
    ],
)
def test_distinct_codes_stay_distinct_from_a_file_to_a_model(codes):
    frame = pd.DataFrame({"id": range(30 * len(codes)), "v": codes * 30, "dx": [0, 1] * 15 * len(codes)})
    data = capc.load(frame, person="id", labels="dx")
    assert data.features["v"].tolist() == codes * 30
    schema, _ = draft(frame, labels="dx", person="id")
    x = encode(schema, data.features)
    assert (x > 0).sum(axis=0).tolist() == [30] * len(codes)
    assert np.array_equal(read_site(frame, schema, labels=True).records.x, x)
    assert set(capc.load(frame, labels="v", person="id").label_names if "." not in codes[0] else codes) == {
        *codes
    }


@pytest.mark.parametrize("names", [None, "0042,042,4019"])
def test_codes_in_lists(names):
    frame = pd.DataFrame({"age": range(40), "icd": ["0042|4019", "042", "4019", "042"] * 10})
    data = capc.load(frame, labels="icd", label_names=names)
    assert dict(zip(data.label_names, data.y.sum(axis=0), strict=True)) == {"0042": 10, "042": 20, "4019": 20}


def test_a_site_tells_its_codes_from_the_schemas():
    assert categories(["042", "0042", "42"], ["042", "x"]) == ["042", "", "042"]
    assert categories(["137L.", "137l.", "e11"], ["137L.", "E11"]) == ["137L.", "", "E11"]
    assert categories(["NA", "K", "n/a"], ["NA", "K"]) == ["NA", "K", ""]
    assert categories(["042", "0042"], ["hiv", "other"], codes={"042": "hiv", "0042": "other"}) == [
        "hiv",
        "other",
    ]
    assert categories(["-", "+"], ["-", "+"], missing=["-"]) == ["", "+"]
    # Release 0.1 drafted these names.
    assert categories(["007", "7.0", "H33..", "Male."], ["7", "h33", "male"]) == ["7", "7", "h33", "male"]
    for cells, declared in [
        (["42"], ["042", "0042"]),
        (["042", "0042"], ["42", "x"]),
        (["137L.", "137l."], ["137l", "x"]),
    ]:
        with pytest.raises(capc.InputError, match="cannot tell which is meant"):
            categories(cells, declared)


def test_a_sites_list_does_not_take_another_code_for_a_label():
    schema = Schema(features=[NumericFeature(name="age", centre=0, scale=1)], labels=["042", "137L."])
    frame = pd.DataFrame({"age": [0, 1], "dx": ["0042|137l.", "042|137L."]})
    assert read_site(frame, schema, SiteMap(labels="dx"), labels=True).records.y.tolist() == [[0, 0], [1, 1]]


def test_words_are_one_in_any_case():
    assert values(["Never", "NEVER", "never.", "Type 2", "TYPE 2", "-"]) == ["never"] * 3 + ["type 2"] * 2 + [
        ""
    ]


@pytest.mark.parametrize("mark", ["#NULL!", "#DIV/0!", "#VALUE!", ".a", "-"])
def test_marks_for_empty_among_numbers(mark):
    assert values(["120", mark, mark, mark]) == [120, "", "", ""]


@pytest.mark.parametrize("limit", [">60", "< 0.5", "≥90"])
def test_a_laboratorys_limits_never_make_categories_of_numbers(limit):
    with pytest.raises(capc.InputError, match="a limit such as >60"):
        load([limit, limit, "45", limit, "58"])
    assert values(["0", ">2", ">2"]) == ["0", ">2", ">2"]
    assert values(["<30", "30-60", ">60"]) == ["<30", "30-60", ">60"]


def test_a_month_is_not_a_number_at_a_site():
    schema = Schema(features=[NumericFeature(name="v", centre=0, scale=1)], labels=["dx"])
    with pytest.raises(capc.InputError, match="not a number"):
        read_site(pd.DataFrame({"v": ["01.2020"]}), schema, labels=False)


@pytest.mark.parametrize("saved", [False, True])
def test_what_pandas_reads_from_sas(tmp_path, saved):
    frame = pd.DataFrame({"id": range(3), "sex": [b"M", b"F", b""], "dx": [1.0, 5.397605346934028e-79, 1.0]})
    frame.to_csv(path := tmp_path / "t.csv", index=False)
    data = capc.load(path if saved else frame, labels="dx", person="id")
    assert data.features["sex"].astype(object).fillna("").tolist() == ["m", "f", ""]
    assert data.y.ravel().tolist() == [True, False, True]


GLUCOSE = Schema(features=[NumericFeature(name="glucose", centre=100, scale=50, unit="mg/dL")], labels=["dx"])


def glucose(cells, heading="glucose", **column):
    site_map = SiteMap(columns={"glucose": column})
    return (
        read_site(pd.DataFrame({heading: cells}), GLUCOSE, site_map, labels=False).records.x[:, 0] * 50 + 100
    )


def test_a_cells_own_unit_is_converted():
    assert glucose(["11.1 mmol/L", "90 mg/dl", "1.2 g/L"]) == pytest.approx([200, 90, 120], abs=0.1)
    assert glucose(["11.1", "90 mg/dL"], unit="mmol/L") == pytest.approx([200, 90], abs=0.1)
    assert glucose(["11.1"], "GLU (mmol/L)", column="GLU (mmol/L)") == pytest.approx([200], abs=0.1)
    assert glucose(["2 mEq/L"], factor=50) == pytest.approx([100])


@pytest.mark.parametrize(
    ("cells", "message"),
    [(["5 kg"], "cannot convert.*`factor"), (["11.1 mmol/L", "6"], "has no unit.*`unit")],
)
def test_a_unit_in_doubt_is_refused(cells, message):
    with pytest.raises(capc.InputError, match=message):
        glucose(cells)


def test_redcaps_ticks_and_repeating_rows(tmp_path):
    rows = "".join(
        f"{i},,{30 + i},{'Checked' if i % 2 else 'Unchecked'},\n{i},vitals,,,{110 + i}\n" for i in range(10)
    )
    (path := tmp_path / "r.csv").write_text("record_id,redcap_repeat_instrument,age,hx___1,sbp\n" + rows)
    for unmentioned, known in [(None, 10), ("unknown", 10), ("no", 20)]:
        data = capc.load(path, labels="hx___*", person="record_id", unmentioned=unmentioned)
        assert (len(set(data.person)), data.y.sum()) == (10, 5)
        assert (len(data) if data.known is None else data.known.sum()) == known


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", ["возраст", "мужской"]),
        ("koi8-r", ["пол", "жен"]),
        ("shift_jis", ["患者年齢", "男性"]),
    ],
)
def test_legacy_encodings(tmp_path, encoding, words):
    (path := tmp_path / "t.csv").write_bytes(f"id,{words[0]}\n1,{words[1]}\n2,x\n".encode(encoding))
    with pytest.raises(capc.InputError, match="`encoding`"):
        capc.load(path)
    assert capc.load(path, encoding=encoding).features[words[0]].tolist() == [words[1], "x"]
    schema = Schema(
        features=[CategoryFeature(name=words[0], categories=[words[1]], shares=[0])], labels=["dx"]
    )
    assert read_site(path, schema, SiteMap(encoding=encoding), labels=False).records.x.tolist() == [[2], [0]]
    assert read_texts(path, words[0], None, SiteMap(encoding=encoding).reading(None)).texts[0] == words[1]


@pytest.mark.parametrize(
    ("encoding", "message"), [("klingon", "no encoding"), ("hex", "no encoding"), ("utf-8", "line 3")]
)
def test_a_wrong_encoding(tmp_path, encoding, message):
    (path := tmp_path / "t.csv").write_bytes(b"id,town\n1,Bern\n2,Z\xfcrich\n")
    with pytest.raises(capc.InputError, match=message):
        capc.load(path, encoding=encoding)


@pytest.mark.parametrize("word", ["Total knee replacement", "Total hysterectomy", "below average"])
def test_a_word_in_an_unused_column_does_not_make_a_record_a_summary(word):
    frame = pd.DataFrame({"history": ["none", word, "bypass"], "glucose": [90, 130, 100]})
    assert not read_site(frame, GLUCOSE, labels=False).is_summary.any()


@pytest.mark.parametrize("site_map", [None, SiteMap(id="case")])
@pytest.mark.parametrize(
    "word",
    ["Average", "Average of all patients", "Total/Average", "Group mean", "(Average)", "Итого", "合計"],
)
def test_each_group_may_end_in_a_summary(word, site_map):
    frame = pd.DataFrame({"case": ["7", word, "8", word], "glucose": [90, 90, 100, 100]})
    assert read_site(frame, GLUCOSE, site_map, labels=False).is_summary.tolist() == [0, 1, 0, 1]


def test_summary_rows_are_told_from_records():
    frame = pd.DataFrame({"case": ["7", "Max", "Average", "Ward A total"], "glucose": [90, 130, 100, 300]})
    assert read_site(frame, GLUCOSE, SiteMap(id="case"), labels=False).is_summary.tolist() == [0, 1, 1, 1]
    names = frame.assign(case=["Ann", "Max", "Wai Sum", "Bob"])
    assert not read_site(names, GLUCOSE, SiteMap(id="case"), labels=False).is_summary.any()
    more = frame.assign(case=["7", "8", "9", "Count"])
    assert read_site(more, GLUCOSE, SiteMap(id="case"), labels=False).is_summary.tolist() == [0, 0, 0, 1]
    unnamed = frame.assign(case=["7", "8", "Total (n=2)", "Average age"]).iloc[:, ::-1]
    assert read_site(unnamed, GLUCOSE, labels=False).is_summary.tolist() == [0, 0, 1, 1]
    with pytest.raises(capc.InputError, match="averages or totals"):
        read_site(frame.assign(dx=1), GLUCOSE, SiteMap(id="case"), labels=True)


def test_a_sparse_feature_that_no_row_mentions_is_zero(tmp_path):
    (path := tmp_path / "a.txt").write_text("0 1:2\n1 1:3\n")
    features = [NumericFeature(name=f"feature_{at}", centre=1, scale=1) for at in (1, 2)]
    table = read_site(path, Schema(features=features, labels=["dx"]), labels=False)
    assert table.records.x.tolist() == [[1, -1], [2, -1]]
