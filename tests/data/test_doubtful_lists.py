import numpy as np
import pandas as pd
import pytest

import capc


@pytest.mark.parametrize(
    ("cells", "names", "row"),
    [
        (["[1,0]", "[1,nan]", "[0,0]", "[0,1]"], "a,b", 1),
        (["[1,0,0]", "[0,1,2]", "[0,0,1]"], "a,b,c", 1),
        (["[1,0,0]", "[0,0,1]", "[0,1,-1]"], None, 2),
        (["A|B", "A", "B", "A;B"], None, 3),
    ],
)
def test_one_odd_list_is_refused_by_its_row(cells, names, row):
    frame = pd.DataFrame({"x": range(len(cells)), "tags": cells})
    with pytest.raises(capc.InputError, match=f"'tags', row at position {row}"):
        capc.load(frame, labels="tags", label_names=names)


def test_libsvm_lists_are_label_numbers(tmp_path):
    (tmp_path / "a.txt").write_text("0,1 1:1\n0,1 1:2\n")
    assert capc.load(tmp_path / "a.txt").y.all()


def test_one_rows_new_feature_moves_no_other_row(tmp_path):
    lines = [f"{row % 2},2 1:{row + 1} 2:3" for row in range(20)]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    (tmp_path / "b.txt").write_text("\n".join(lines) + " 9:1")
    moved = capc.load(tmp_path / "a.txt").person != capc.load(tmp_path / "b.txt").person
    assert np.flatnonzero(moved).tolist() == [19]
