"""Imported ONNX files against the torch modules that they came from, and against onnx's reference."""

import sys

import numpy as np
import onnx
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.nn import functional as F

import capc
from capc.models.importers.from_onnx import read_onnx

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Constant folding")
node = helper.make_node


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1),
            nn.BatchNorm2d(4),
            nn.ReLU6(),
            nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        )
        self.second = nn.Sequential(
            nn.BatchNorm2d(4), nn.PReLU(4), nn.Conv2d(4, 4, 1, groups=2), nn.Dropout()
        )
        self.last = nn.Linear(8 + 8 * 9, 3)
        self.second[0].running_mean.normal_()

    def forward(self, x):
        x = self.first((x - 0.5) / 2)
        x = torch.cat([x, F.leaky_relu(x + self.second(x))], 1)
        pooled = F.avg_pool2d(F.pad(x, (1, 1, 0, 2)), 2)
        return self.last(torch.cat([x.mean((2, 3)), pooled.view(x.size(0), -1)], 1)).softmax(1)


def graph(path, nodes, shape, outputs=None, opset=17, **constants):
    arrays = {name: np.asarray(value) for name, value in constants.items()}
    tensors = [
        numpy_helper.from_array(a.astype(np.float32) if a.dtype.kind == "f" else a, n)
        for n, a in arrays.items()
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, None])
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(
        helper.make_model(helper.make_graph(nodes, "g", [x], outputs or [y], tensors), opset_imports=opsets),
        path,
    )
    return path


def assert_as_reference(path, shape, rng):
    x = rng.uniform(-4, 4, (3, *shape)).astype(np.float32)
    (expected,) = ReferenceEvaluator(str(path)).run(None, {"x": x})
    assert np.abs(read_onnx(path).ensemble.logits(x)[0] - expected).max() < 1e-3


@pytest.mark.parametrize(("opset", "dynamic"), [(11, True), (13, False), (18, True)])
def test_torchs_export(opset, dynamic, tmp_path):
    torch.manual_seed(0)
    net, x = Net().eval(), torch.randn(4, 3, 6, 6)
    axes = {"x": {0: "rows"}} if dynamic else None
    torch.onnx.export(
        net,
        x[:1],
        tmp_path / "m.onnx",
        input_names=["x"],
        dynamic_axes=axes,
        opset_version=opset,
        dynamo=False,
    )
    imported = read_onnx(tmp_path / "m.onnx")
    logits = torch.from_numpy(imported.ensemble.logits(x.numpy())[0])
    assert imported.ranks_only and torch.allclose(logits.softmax(1), net(x), atol=1e-5)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_a_graph_with_the_channels_last(auto_pad, rng, tmp_path):
    nodes = [
        node("Transpose", ["x"], ["a"], perm=[0, 3, 1, 2]),
        node("Conv", ["a", "kernel"], ["b"], auto_pad=auto_pad, strides=[2, 1]),
        node("Relu", ["b"], ["c"]),
        node("Transpose", ["c"], ["d"], perm=[0, 2, 3, 1]),
        node("Flatten", ["d"], ["e"]),
        node("MatMul", ["e", "weight"], ["f"]),
        node("Add", ["bias", "f"], ["y"]),
    ]
    weight = rng.normal(size=(32 if auto_pad == "VALID" else 60, 2))
    path = graph(
        tmp_path / "m",
        nodes,
        ["n", 6, 5, 3],
        kernel=rng.normal(size=(4, 3, 3, 2)),
        weight=weight,
        bias=[1.0, 2.0],
    )
    assert_as_reference(path, (6, 5, 3), rng)


@settings(max_examples=40)
@given(st.integers(3, 8), st.integers(1, 4), st.integers(1, 3), st.integers(0, 2), *[st.booleans()] * 3)
def test_pools_are_torchs(tmp_path_factory, side, taps, step, zeros, ceil, counted, largest):
    assume(taps <= side and zeros <= taps // 2)
    x = torch.randn(2, 2, side, side + 1, generator=torch.manual_seed(0))
    options = {"kernel_shape": [taps] * 2, "strides": [step] * 2, "pads": [zeros] * 4, "ceil_mode": int(ceil)}
    if largest:
        pool, expected = node("MaxPool", ["x"], ["a"], **options), F.max_pool2d(x, taps, step, zeros, 1, ceil)
    else:
        pool = node("AveragePool", ["x"], ["a"], count_include_pad=int(counted), **options)
        expected = F.avg_pool2d(x, taps, step, zeros, ceil, counted)
    path = graph(
        tmp_path_factory.getbasetemp() / "pool", [pool, node("Flatten", ["a"], ["y"])], [1, *x.shape[1:]]
    )
    assert np.allclose(read_onnx(path).ensemble.logits(x.numpy())[0], expected.flatten(1), atol=1e-4)


def test_a_converted_classifier_follows_the_labels(rng, tmp_path):
    ml = {"domain": "ai.onnx.ml"}
    nodes = [
        node("Scaler", ["x"], ["a"], offset=[1.0, 0.0], scale=[2.0, 1.0], **ml),
        node(
            "LinearClassifier",
            ["a"],
            ["label", "p"],
            coefficients=[-1.0, 1.0, 1.0, -1.0],
            intercepts=[0.0, 0.0],
            classlabels_strings=["flu", "well"],
            post_transform="LOGISTIC",
            **ml,
        ),
        node("Normalizer", ["p"], ["y"], norm="L1", **ml),
    ]
    outputs = [
        helper.make_tensor_value_info("label", TensorProto.STRING, [None]),
        helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, 2]),
    ]
    path, x = graph(tmp_path / "m", nodes, [None, 2], outputs), rng.normal(size=(20, 2)).astype(np.float32)
    model = capc.import_model(path, shard="all", input_bound=4, labels=["flu"])
    expected = ReferenceEvaluator(str(path)).run(None, {"x": x})[0] == "flu"
    assert np.array_equal(model.ensemble.logits(x)[0, :, 0] > 0, expected)


def test_two_probabilities_from_one_sigmoid(tmp_path):
    nodes = [
        node("Gemm", ["x", "w"], ["a"]),
        node("Sigmoid", ["a"], ["p"]),
        node("Sub", ["one", "p"], ["q"]),
        node("Concat", ["q", "p"], ["y"], axis=1),
    ]
    imported = read_onnx(graph(tmp_path / "m", nodes, [None, 1], w=[[2.0]], one=1.0))
    assert imported.ensemble.logits(np.ones((1, 1))).tolist() == [[[-2, 2]]]


def test_every_refused_node_is_named(tmp_path):
    nodes = [
        node("ReduceMean", ["x"], ["a"], "over rows", axes=[0]),
        node("Elu", ["x"], ["b"], "gate"),
        node("Add", ["b", "x"], ["c"]),
        node("Softsign", ["c"], ["d"], "squash"),
        node("Div", ["x", "x"], ["e"], "ratio"),
        node("Sum", ["a", "d", "e"], ["y"]),
    ]
    with pytest.raises(
        capc.InputError, match=r"(?s)over rows \(ReduceMean.*gate \(Elu.*squash \(Softsign.*ratio"
    ):
        read_onnx(graph(tmp_path / "m", nodes, ["n", 4]))


def test_weights_come_only_from_beside_the_file(rng, tmp_path):
    path = graph(
        tmp_path / "m.onnx", [node("Gemm", ["x", "w"], ["y"], alpha=2.0)], ["n", 4], w=rng.normal(size=(4, 2))
    )
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="m.data", size_threshold=0)
    assert_as_reference(path, (4,), rng)
    model = onnx.load(path, load_external_data=False)
    (tmp_path / "inner").mkdir()
    for location in ("m.data", "../m.data", str(tmp_path / "m.data")):
        model.graph.initializer[0].external_data[0].value = location
        (tmp_path / "inner/m.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(capc.InputError, match="in the same folder"):
            read_onnx(tmp_path / "inner/m.onnx")


def test_damage_never_gives_a_traceback(rng, tmp_path):
    nodes = [node("Conv", ["x", "w"], ["a"], pads=[1] * 4), node("Flatten", ["a"], ["y"])]
    whole = graph(tmp_path / "m", nodes, [1, 1, 3, 3], w=np.ones((1, 1, 2, 2))).read_bytes()
    for at in range(0, len(whole), 2):
        (tmp_path / "m").write_bytes(whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :])
        try:
            read_onnx(tmp_path / "m")
        except capc.InputError:
            continue
    for content in (b"", whole[:-20], b"a,b\n1,2\n"):
        (tmp_path / "m").write_bytes(content)
        with pytest.raises(capc.InputError, match="damaged"):
            read_onnx(tmp_path / "m")


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnx", None)
    (tmp_path / "m.onnx").touch()
    with pytest.raises(capc.InputError, match=r"pip install '\.\[onnx\]'"):
        capc.import_model(tmp_path / "m.onnx", shard="all", input_bound=1)


@pytest.mark.parametrize(("shape", "given"), [((3, 1, 1), {}), ((1, 3), {"axis": 1})])
def test_an_old_softmax_runs_over_all_later_axes(shape, given, rng, tmp_path):
    nodes = [node("Softmax", ["x"], ["a"], **given), node("Flatten", ["a"], ["y"])]
    imported, x = (
        read_onnx(graph(tmp_path / "m", nodes, ["n", *shape], opset=9)),
        rng.normal(size=(2, *shape)),
    )
    assert imported.head == "softmax"
    assert np.allclose(imported.ensemble.logits(x)[0], x.reshape(2, 3), atol=1e-6)


@pytest.mark.parametrize(
    ("old", "opset", "cause"),
    [
        (node("PRelu", ["x", "c"], ["a"]), 6, "before opset 7"),
        (node("BatchNormalization", ["x", *"cccc"], [*"amvst"]), 9, "evaluation mode"),
    ],
)
def test_what_an_old_opset_means_otherwise_is_refused(old, opset, cause, tmp_path):
    nodes = [old, node("Flatten", ["a"], ["y"])]
    with pytest.raises(capc.InputError, match=cause):
        read_onnx(graph(tmp_path / "m", nodes, ["n", 2, 2], opset=opset, c=[0.25, 0.5]))
