from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import capc
from capc.data.image_sets.voc import voc_labels

FORMATS = Path(__file__).parents[3] / "shared/data/formats"
FIVE = "Atelectasis,Cardiomegaly,Consolidation,Edema,Pleural_Effusion"
CHEXPERT = f"""Path,Sex,Age,Frontal/Lateral,{FIVE}
CheXpert-v1.0/train/patient00001/study1/view1_frontal.jpg,Female,68,Frontal,1.0,0.0,-1.00E+00,,1.0
CheXpert-v1.0/train/patient00001/study2/view1_frontal.jpg,Female,69,Frontal,,,,,
CheXpert-v1.0/train/patient00002/study1/view1_frontal.jpg,Male,41,Frontal,0,1,1,1,0
"""


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content)
    else:
        Image.new("L", (8, 8), content).save(path)


def shades(data):
    return data.embedding.vectors[data.embedding.places(data.features.iloc[:, -1]), 0, 0, 0].tolist()


def marks(data, row):
    known = np.ones_like(data.y) if data.known is None else data.known
    return "".join(str(int(y)) if own else "?" for y, own in zip(data.y[row], known[row], strict=True))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "0?011"),
        ({"uncertain": "yes"}, "01011"),
        ({"uncertain": "no", "unmentioned": "unknown"}, "00?11"),
    ],
)
def test_chexperts_policies(tmp_path, options, expected):
    write(tmp_path / "train.csv", CHEXPERT)
    names = "Cardiomegaly,Consolidation,Edema,Atelectasis,Pleural Effusion"
    data = capc.load(tmp_path / "train.csv", labels=names, **options)
    assert marks(data, 0) == expected and list(data.kinds) == ["Sex", "Age", "Frontal/Lateral"]
    assert data.person[0] == data.person[1] != data.person[2]


def test_a_chexpert_folder(tmp_path):
    valid = CHEXPERT.replace("/train/patient0", "/valid/patient6")
    write(tmp_path / "train.csv", CHEXPERT)
    write(tmp_path / "valid.csv", valid)
    for shade, line in enumerate([*CHEXPERT.splitlines()[1:], *valid.splitlines()[1:]]):
        write(tmp_path / line.split(",")[0].partition("/")[2], 40 * shade)
    data = capc.load(tmp_path)
    assert data.kinds == {"Path": "image"} and shades(data) == [0, 40, 80, 120, 160, 200]
    assert data.part.tolist() == ["train"] * 3 + ["val"] * 3 and len(set(data.person)) == 4
    assert shades(capc.load(tmp_path / "valid.csv", labels="Edema")) == [120, 160, 200]
    with pytest.raises(capc.InputError, match="`uncertain` must be"):
        capc.load(tmp_path, uncertain="maybe")
    write(tmp_path / "valid.csv", valid.replace("0,1,1,1,0", "0,1,1,2,0"))
    with pytest.raises(capc.InputError, match=r"valid.csv, column 'Edema', line 4"):
        capc.load(tmp_path)


@pytest.mark.parametrize("nested", [False, True])
def test_chexpert_in_stanfords_batches(tmp_path, nested):
    def batch(title):
        return tmp_path.joinpath(*[f"CheXpert-v1.0 batch {title}"] * (1 + nested))

    first, valid = batch("1 (validate & csv)"), CHEXPERT.replace("/train/patient0", "/valid/patient6")
    write(first / "train.csv", CHEXPERT)
    write(first / "valid.csv", valid)
    write(tmp_path / "train_cheXbert.csv", CHEXPERT)
    write(tmp_path / "train_visualCheXbert.csv", CHEXPERT)
    folders = [batch("2 (train 1)")] * 2 + [batch("3 (train 2)")] + [first / "valid"] * 3
    for at, line in enumerate([*CHEXPERT.splitlines()[1:], *valid.splitlines()[1:]]):
        write(folders[at] / line.split(",")[0].split("/", 2)[2], 40 * at)
    for folder in (tmp_path, first):
        data = capc.load(folder)
        assert (
            shades(data) == [0, 40, 80, 120, 160, 200] and data.part.tolist() == ["train"] * 3 + ["val"] * 3
        )
    for table in (first / "train.csv", tmp_path / "train_cheXbert.csv"):
        assert shades(capc.load(table)) == shades(capc.load(table, images=tmp_path)) == [0, 40, 80]
    (folders[2] / "patient00002/study1/view1_frontal.jpg").unlink()
    with pytest.raises(capc.InputError, match="line 4: the image is not found"):
        capc.load(first / "train.csv")


def test_mimic_has_a_row_for_each_image(tmp_path):
    write(
        tmp_path / "mimic-cxr-2.0.0-chexpert.csv",
        f"subject_id,study_id,{FIVE}\n11000002,52,,1.0,,,\n10000001,51,-1.0,,,,\n",
    )
    rows = [("aa-1", 10000001, 51), ("bb-2", 10000001, 51), ("cc-3", 10000001, 59), ("dd-4", 11000002, 52)]
    images = pd.DataFrame(rows, columns=["dicom_id", "subject_id", "study_id"])
    images.assign(ViewPosition="PA").to_csv(tmp_path / "mimic-cxr-2.0.0-metadata.csv.gz", index=False)
    split = images.assign(split=["train", "train", "train", "validate"])[::-1]
    split.to_csv(tmp_path / "mimic-cxr-2.0.0-split.csv.gz", index=False)
    assert list(capc.load(tmp_path).kinds) == ["ViewPosition"]
    for shade, (image, who, study) in enumerate(rows):
        write(tmp_path / f"files/p{str(who)[:2]}/p{who}/s{study}/{image}.jpg", 40 * shade)
    for source in (tmp_path, tmp_path / "mimic-cxr-2.0.0-chexpert.csv"):
        data = capc.load(source, labels="Atelectasis,Cardiomegaly")
        assert [marks(data, row) for row in range(3)] == ["?0", "?0", "01"] and shades(data) == [0, 40, 120]
        assert data.part.tolist() == ["train", "train", "val"] and list(data.kinds) == ["image"]
        assert data.person[0] == data.person[1] != data.person[2]


def test_nih(tmp_path):
    table = tmp_path / "Data_Entry_2017.csv"
    write(
        table,
        "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,\n"
        "1_0.png,Mass|Edema,000,001,058Y\n1_1.png,No Finding,001,001,059Y\n2_0.png,Mass,000,002,006M\n",
    )
    data = capc.load(table)
    assert data.features.to_dict("list") == {"Patient Age": [58, 59, 0.5]}
    assert data.y.tolist() == [[1, 1], [0, 0], [0, 1]] and len(set(data.person)) == 2
    for shade, name in enumerate(["images_001/images/1_0", "images_001/images/1_1", "images_002/images/2_0"]):
        write(tmp_path / f"{name}.png", shade)
    for data in (capc.load(table), capc.load(tmp_path)):
        assert data.kinds == {"Image Index": "image"} and shades(data) == [0, 1, 2]


def test_voc_counts_only_objects(tmp_path):
    def thing(name, difficult):
        return f"<object><part><name>head</name></part><name>{name}</name>{difficult}</object>"

    hard = "<difficult>1</difficult>"
    objects = {"a": thing("person", "") + thing("person", hard), "b": thing("cat", hard), "c": ""}
    for shade, (name, things) in enumerate(objects.items()):
        xml = f"<annotation><owner><name>dog</name></owner>{things}</annotation>"
        write(tmp_path / f"VOC2007/Annotations/{name}.xml", xml)
        write(tmp_path / f"VOC2007/JPEGImages/{name}.jpg", 40 * shade)
        write(tmp_path / f"VOC2007/SegmentationClass/{name}.png", 255)
    write(tmp_path / "VOC2007/ImageSets/Main/trainval.txt", "a\r\n")
    write(tmp_path / "VOC2007/ImageSets/Main/test.txt", "b\r\n")
    data = capc.load(tmp_path, labels="person,cat,dog")
    assert [marks(data, 0), marks(data, 1)] == ["100", "0?0"] and shades(data) == [0, 40]
    assert data.part.tolist() == ["train", "test"]
    assert capc.load(tmp_path, uncertain="yes").y.sum() == voc_labels(tmp_path, difficult=True)[1].sum() == 2
    write(
        tmp_path / "VOC2007/Annotations/a.xml", '<!DOCTYPE a [<!ENTITY e "x">]><annotation>&e;</annotation>'
    )
    with pytest.raises(capc.InputError, match=r"a.xml.*entities"):
        capc.load(tmp_path)


@pytest.mark.skipif(not FORMATS.exists(), reason="needs the samples of formats")
def test_voc2007s_lists_give_its_label_matrix():
    folder = FORMATS / "voc/voc2007-lists"
    names, y = voc_labels(folder)
    lists = [np.loadtxt(folder / f"ImageSets/Main/{name}_trainval.txt")[:, 1] for name in names]
    assert y.shape == (5011, 20) and (np.transpose(lists) == 1).tolist() == y.tolist()
