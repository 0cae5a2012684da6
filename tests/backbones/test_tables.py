import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import capc
from capc.cli.inspect import inspect
from capc.data.encode import encode
from capc.data.parsing.hashing import rehash


@pytest.fixture
def notes(sentences):
    sick = ["bad" in text for text in sentences]
    return pd.DataFrame({"note": sentences, "age": np.arange(len(sick)) % 60, "sick": sick})


@pytest.fixture
def scans(tmp_path, rng):
    (tmp_path / "scans").mkdir()
    for name in "abc":
        Image.fromarray(rng.integers(256, size=(9, 9), dtype=np.uint8)).save(tmp_path / f"scans/{name}.png")
    (tmp_path / "t.csv").write_text("file,age,sick\nscans/a.png,3,1\nscans\\b.png,4,0\nscans/c.png,5,0\n")
    return tmp_path / "t.csv"


def test_gradients_train_a_head_on_the_backbone(notes, text_model):
    data = capc.load(notes, labels="sick", backbone=text_model, components=8)
    result = capc.simulate(data, learn="gradients", engine="plaintext", epsilon=1e6)
    assert result.shared.auc == pytest.approx(result.pooled.auc, abs=0.05)


def test_the_saved_files_score_new_records(notes, text_model, tmp_path):
    data = capc.load(notes, labels="sick", backbone=text_model, components=8)
    result = capc.simulate(data, engine="plaintext", queries=100, out=tmp_path / "run")
    saved = json.loads((tmp_path / "run/result.json").read_text())["backbone"]
    assert (saved["name"], saved["column"], saved["components"]) == (str(text_model), "note", 8)
    assert str(text_model) in (tmp_path / "run/report.html").read_text()

    schema = capc.Schema.from_json((tmp_path / "run/schema.json").read_text())
    new = capc.load(
        notes.iloc[result.split.test_rows[:5]], ignore="sick", backbone=saved["name"], embed="note"
    )
    assert (encode(schema, new.features, new.embedding) == result.split.test.x[:5]).all()
    with pytest.raises(capc.InputError, match="embedded by"):
        encode(schema, new.features)


def test_an_answerers_text_changes_only_its_own_row(notes, text_model):
    notes["id"] = range(len(notes))
    data = capc.load(notes, labels="sick", person="id", backbone=text_model)
    before = capc.split(data)
    order = np.argsort(rehash(data.person, "seed 0"))
    notes.loc[order[-1], "note"] = "rain " * 30
    after = capc.split(capc.load(notes[::-1], labels="sick", person="id", backbone=text_model))
    assert before.schema == after.schema
    assert sum((a.x != b.x).any(axis=1).sum() for a, b in zip(before.sites, after.sites, strict=True)) == 1


def test_an_empty_text_is_an_empty_cell(notes, text_model):
    notes = notes[:60].copy()
    notes.loc[3, "note"] = "N/A"
    data = capc.load(notes, labels="sick", ignore="age", backbone=text_model)
    x = encode(capc.split(data).schema, data.features, data.embedding)
    assert not x[3].any() and x[4].any()


def test_an_unclear_column_must_be_named(notes, text_model):
    notes = notes[:30].assign(history=notes["note"][:30] + " was cold")
    with pytest.raises(capc.InputError, match="`embed`: 'note' or 'history'"):
        capc.load(notes, labels="sick", backbone=text_model)
    assert capc.load(notes, labels="sick", backbone=text_model, embed="History").kinds["history"] == "text"
    with pytest.raises(capc.InputError, match="`embed` needs `backbone`"):
        capc.load(notes, labels="sick", embed="note")


def test_inspect_finds_images_beside_the_table(scans, image_model, text_model, capsys):
    inspect(data=scans, labels="sick", backbone=str(image_model), json=True)
    summary = json.loads(capsys.readouterr().out)
    assert summary["features"] == {"age": "numeric", "file": "image"} and summary["backbone"]["width"] == 16
    with pytest.raises(capc.InputError, match="holds images"):
        capc.load(scans, labels="sick", backbone=text_model, embed="file")


@pytest.mark.parametrize("problem", ["not found", "damaged", "no image is named"])
def test_a_bad_image_is_named_by_its_line(scans, image_model, problem):
    image = scans.parent / "scans/c.png"
    if problem == "not found":
        image.unlink()
    elif problem == "damaged":
        image.write_bytes(image.read_bytes()[:70])
    else:
        scans.write_text(scans.read_text().replace("scans/c.png", ""))
    with pytest.raises(capc.InputError, match=f"column 'file', line 4: .*{problem}") as error:
        capc.load(scans, labels="sick", backbone=image_model)
    assert "c.png" not in str(error.value)


def test_an_npz_is_read_without_pickle(image_model, tmp_path, rng):
    path, images = tmp_path / "set.npz", rng.integers(256, size=(5, 8, 8), dtype=np.uint8)
    np.savez(
        path, train_images=images[:3], train_labels=[[1], [0], [1]], val_images=images[3:], val_labels=[0, 0]
    )
    data = capc.load(path, backbone=image_model)
    assert data.y[:, 0].tolist() == [True, False, True, False, False] and data.kinds == {"image": "image"}
    assert capc.load(path).embedding.backbone is None and data.part.tolist() == ["train"] * 3 + ["val"] * 2
    for arrays, message in [
        ({"images": images, "labels": np.array([{}] * 5)}, "pickled"),
        ({"images": images, "labels": [0, 1]}, "a row for each"),
        ({"x": images}, "needs the arrays"),
    ]:
        np.savez(path, **arrays)
        with pytest.raises(capc.InputError, match=message):
            capc.load(path, backbone=image_model)


def test_archives_and_torch_datasets_are_embedded_alike(image_model, tmp_path, rng):
    images = rng.integers(256, size=(4, 8, 8), dtype=np.uint8)
    images[:, 0, :2] = 0, 255
    for row, image in enumerate(images):
        (folder := tmp_path / f"set/{row // 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.astype(np.uint16) * 16).save(folder / f"{row}.png")
    archive = shutil.make_archive(tmp_path / "set", "gztar", tmp_path / "set")
    pairs = torch.utils.data.TensorDataset(torch.tensor(images[:, None]) / 255, torch.arange(4) // 2)
    expected = capc.Backbone(image_model).embed(images)
    for source in (archive, pairs):
        data = capc.load(source, backbone=image_model)
        assert (data.embedding.vectors[data.embedding.places(data.features["image"])] == expected).all()
        assert data.y[:, 0].tolist() == [False, False, True, True]
