"""Every parser of capc's: a clean file, a way to damage it, and the call that reads it."""

import gzip
import io
import json
import tarfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from google.protobuf.message import DecodeError
from PIL import Image
from release import mutations as damage

import capc
from capc.data.drafting import to_toml
from capc.data.inputs import read_inputs
from capc.data.records import Records
from capc.data.site_map import SiteMap
from capc.learn.calibration import Calibration
from capc.learn.saved import Use
from capc.learn.stacking import Baseline, Stack
from capc.mechanisms import Answer, Binary, ClippedBinary, Powerset
from capc.models.architecture import Architecture
from capc.models.ensemble import Ensemble
from capc.mpc.channel import Channel
from capc.net import loop, wire
from capc.net.consortium import Consortium, Member, Policy, Task
from capc.net.identity import Identity
from capc.net.v1 import capc_pb2 as pb
from capc.party.config import Config
from capc.party.querier import labels_file
from capc.party.setup.card import Card, describe
from capc.prediction import load_saved
from capc.roles import messages
from capc.schema import Schema


@dataclass(frozen=True)
class Parser:
    file: str
    content: bytes
    mutate: Callable
    read: Callable
    beside: dict[str, bytes] = field(default_factory=dict)

    def write(self, folder: Path, content: bytes) -> Path:
        for name, each in {**self.beside, self.file: content}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(each)
        return folder / self.file


PARSERS: dict[str, Callable[[], Parser]] = {}


def parser(make):
    PARSERS[make.__name__] = cache(make)
    return PARSERS[make.__name__]


def saved(save, *arguments, **options):
    save(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


SCHEMA = Schema.model_validate(
    {
        "labels": ["gout", "asthma"],
        "features": [
            {"kind": "numeric", "name": "âge", "centre": 50.5, "scale": 10, "unit": "y", "bounds": [0, 120]},
            {"kind": "category", "name": "sex", "categories": ["f", "m"], "shares": [0.5, 0.5]},
            {"kind": "pixels", "name": "scan", "shape": [1, 1, 1]},
        ],
    }
)
FRAME = pd.DataFrame(
    {
        "age": [34.5, 51, 60, 72],
        "town": ["Köln", "a, b", "Köln", None],
        "y0": [0, 1, 1, 0],
        "y1": [1, 0, 1, 0],
    }
)
IMAGES = np.arange(4 * 5 * 5, dtype=np.uint8).reshape(4, 5, 5)
CLASSES = np.array([1, 2, 3, 2], np.uint8)
X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
MODEL = Ensemble.dense([(X[None], X[None, :, 0]), (X[None, :2, :3], X[None, :2, 0])])
NETWORK = {
    "input_shape": [4],
    "layers": [
        {"op": "reshape", "inputs": [0], "shape": [1, 2, 2]},
        {"op": "conv", "inputs": [1], "outputs": 2, "kernel": [1, 1], "padding": [[0, 1], [1, 0]]},
        {"op": "sum", "inputs": [2, 2], "signs": [1, -1]},
        {"op": "concat", "inputs": [2, 3]},
        {"op": "max_pool", "inputs": [4], "rows": [[0, 2, 1]], "columns": [[0, 3, 2]]},
        {"op": "average_pool", "inputs": [5], "rows": [[0, 1, 1]], "columns": [[0, 1, 1]]},
        {"op": "scale", "inputs": [6]},
        {"op": "linear", "inputs": [7], "outputs": 2},
    ],
}
PARTY = """\
version = 1
name = "st-anne"
roles = ["answerer", "querier"]
address = "127.0.0.1:7443"
teachers = "modèles/teachers"
deadline = 60.5
paused = false
refuse = ["north"]

[data]
person = "patient_id"
lacks = ["gout"]

[data.columns.sex]
codes = { 1 = "m", 2 = "f" }
missing = [9]
"""
STUDY = """\
version = 1
title = "Étude"
data = "data/table.csv"
labels = "y*"
label_names = "y0,y1"
delta = 1e-5
sigma = { tune = [7, 20.5] }
control = false

[grid]
seed = [0, 1]
epsilon = [1, 8]
method = [{ name = "capc", rounds = 2 }, { name = "all", method = "non-private" }]

[[skip]]
epsilon = 1
method = "all"

[[table]]
name = "main"
metrics = ["after.auc"]
rows = ["method", "epsilon"]

[[figure]]
metric = "auc"
x = "method"
where = { epsilon = 8 }
"""


@cache
def agreed():
    roles = {"guard": ("guardian",), "north": ("querier", "answerer")}
    members = [
        Member(name=name, roles=own, certificate=Identity.create().certificate, address="127.0.0.1:7443")
        for name, own in roles.items()
    ]
    policy = Policy(epsilon=8.5, delta=1e-5, min_voters=1, trusting=("clipped",))
    return Consortium(policy=policy, members=members, task=Task.of(SCHEMA), agreed_schema=SCHEMA)


def _schema(path):
    read = Schema.load(path)
    return read.to_json(), read.input_shape


@parser
def schema_json():
    return Parser("schema.json", SCHEMA.to_json().encode(), damage.as_json, _schema)


@parser
def schema_toml():
    return Parser("schema.toml", to_toml(SCHEMA).encode(), damage.as_toml, _schema)


@parser
def consortium():
    def read(path):
        found = Consortium.load(path)
        asked = pb.OpenRequest(mechanism=messages.describe(Binary(5)), queries=3)
        terms = messages.Terms.check(found, asked)
        return found.to_json(), found.fingerprint, list(map(describe, found.members)), terms

    return Parser("consortium.json", agreed().to_json().encode(), damage.as_json, read)


@parser
def card():
    own = Card(**agreed().members[1].model_dump())
    return Parser(
        "a.card.json", own.to_json().encode(), damage.as_json, lambda path: describe(Card.load(path))
    )


@parser
def party():
    def read(path):
        config = Config.load(path)
        SiteMap.parse(config.data).check(SCHEMA)
        return config.model_dump(exclude={"folder"}), config.teacher_files(), config.bind, config.lacks

    return Parser("party.toml", PARTY.encode(), damage.as_toml, read)


@parser
def study():
    from capc.study.file import read_study

    return Parser("study.toml", STUDY.encode(), damage.as_toml, read_study)


@parser
def stored_cell():
    from capc.study.record import RunRecord, stored

    texts = dict.fromkeys(["id", "data", "data_sha256", "engine"], "a")
    measures = [{"stage": "after", "metric": "auc", "value": 0.5}]
    record = RunRecord(**texts, settings={}, versions={}, privacy="none", seconds=1, measures=measures)
    return Parser("a.json", record.model_dump_json().encode(), damage.as_json, stored)


def _labels(path):
    answer = labels_file.load_labels(path.with_name("labels.csv"), SCHEMA, "f").answer
    return answer.labels.tolist(), answer.answered.tolist()


@cache
def _round():
    from tempfile import TemporaryDirectory

    answer = Answer(X[:, :2] > -0.2, X[:, :2] > -0.9, X[:, :2], 9, Binary(5), voters=("north",))
    released = labels_file.Released(consortium="c", schema_fingerprint="f", kind="cases", x=X, answer=answer)
    with TemporaryDirectory() as folder:
        labels_file.save_labels(Path(folder, "labels.csv"), released, SCHEMA, ["a", "b", "c"])
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@parser
def labels():
    return Parser("labels.csv", _round()["labels.csv"], damage.words, _labels, _round())


@parser
def sidecar():
    return Parser("labels.csv.round", _round()["labels.csv.round"], damage.as_safetensors, _labels, _round())


@parser
def model():
    content = MODEL.to_bytes(shards="1/2")
    return Parser("m.safetensors", content, damage.as_safetensors, lambda path: Ensemble.load(path).logits(X))


@parser
def student():
    x = np.ones((3, *SCHEMA.input_shape), np.float32)
    model = Ensemble.dense([(x[None, :2], x[None, :2, 0])])
    content = model.to_bytes(whole_schema=SCHEMA.to_json(), untaught="[1]")
    return Parser("m.safetensors", content, damage.as_safetensors, lambda path: load_saved(path).scores(x))


@parser
def calibrated_student():
    rng, x = np.random.default_rng(0), np.ones((40, *SCHEMA.input_shape), np.float32)
    scores, given = rng.random((2, 40, 2))
    own = Records(x, rng.random((40, 2)) < scores, np.arange(40, dtype=np.uint64))
    baseline = Baseline(given, ("old", "older"))
    use = Use(stack=Stack.fit(scores, baseline, own), calibration=Calibration.fit(scores, own, SCHEMA))
    header = use.aiming_at(["0.9"], SCHEMA).to_header() | {"whole_schema": SCHEMA.to_json(), "untaught": "[]"}

    def read(path):
        model = load_saved(path)
        return model.decisions(model.stacked(x, baseline)), model.caveats

    content = Ensemble.dense([(x[None, :2], x[None, :2, 0])]).to_bytes(**header)
    return Parser("m.safetensors", content, damage.as_safetensors, read)


@parser
def private_model():
    from capc.label_dp import model_file
    from capc.learn.networks.supervised import seeded

    with seeded(0):
        module = model_file.NETWORKS["whitened"]((4,), 2)
    card = model_file.PrivacyCard(model="whitened", method="rr", epsilon=1, delta=0, unit="row")
    content = model_file.PrivateModel(module, SCHEMA, card).to_bytes()
    return Parser("m", content, damage.as_safetensors, lambda path: model_file.load_model(path).scores(X))


@parser
def onnx_model():
    from onnx import ModelProto, TensorProto, helper, numpy_helper

    from capc.models.importers.sources import read_model

    constants = {"w": X[:, :2].reshape(6, 1, 1, 1), "to": np.array([-1, 1, 2, 2]), "v": X.reshape(2, 6)}
    nodes = [
        helper.make_node("Reshape", ["x", "to"], ["a"]),
        helper.make_node("Conv", ["a", "w"], ["b"], strides=[1, 1], pads=[0, 0, 0, 0]),
        helper.make_node("MaxPool", ["b"], ["c"], kernel_shape=[2, 2]),
        helper.make_node("Flatten", ["c"], ["d"], axis=1),
        helper.make_node("Gemm", ["d", "v"], ["y"], transB=1),
    ]
    ends = [
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, [None, size])]
        for n, size in [("x", 4), ("y", 2)]
    ]
    graph = helper.make_graph(
        nodes, "g", *ends, [numpy_helper.from_array(a, n) for n, a in constants.items()]
    )
    content = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    return Parser("m.onnx", content, damage.as_protobuf(ModelProto), lambda path: read_model(path, None, 4.0))


def _message(message, read):
    def parse_and_read(path):
        with suppress(DecodeError):  # gRPC answers this one itself
            return read(wire.codec(message.DESCRIPTOR)[1](path.read_bytes()))

    return Parser("message", message.SerializeToString(), damage.as_protobuf(type(message)), parse_and_read)


@parser
def open_request():
    asked = pb.OpenRequest(mechanism=messages.describe(ClippedBinary(5, 2)), queries=3)
    return _message(asked, lambda found: messages.Terms.check(agreed(), found))


@parser
def ticket():
    def read(found):
        terms = messages.Terms.check(agreed(), found)
        return terms, json.dumps(messages.summarise(found))

    return _message(pb.Ticket(mechanism=messages.describe(Powerset(5, 1)), queries=3, price=1), read)


@parser
def architecture():
    (shape,) = messages.declare([(Architecture.model_validate(NETWORK), 3, False)])
    return _message(shape, lambda found: messages.read_shapes("north", [found], agreed().task))


class _Replay(Channel):
    def __init__(self, frame):
        super().__init__()
        self._frames = [frame]

    async def write_frame(self, parts):
        raise AssertionError("nothing is sent")

    async def read_frame(self):
        return wire.decode_frame(self._frames.pop()) if self._frames else None


@parser
def frame():
    async def receive(channel):
        words = await channel.receive_narrow(3), await channel.receive_wide((2,))
        await channel.finish()
        return words

    def mutate(content, random):
        payload = memoryview(damage.raw(content[8:], random))
        return random.choice([damage.raw(content, random), wire.encode_frame([payload])])

    content = wire.encode_frame([memoryview(bytes(range(240)))])
    return Parser("frame", content, mutate, lambda path: loop.run(receive(_Replay(path.read_bytes()))))


def _table(path):
    return capc.load(path, labels="y*")


@parser
def csv():
    return Parser("t.csv", FRAME.to_csv(index=False).encode(), damage.words, _table)


@parser
def csv_gz():
    return Parser("t.csv.gz", gzip.compress(csv().content, mtime=0), damage.raw, _table)


@parser
def label_lists():
    content = b"""age,dose,y\n34,"1,5","['a', 'b']"\n51,2,[]\n60,3e2,['b']\n"""
    return Parser("t.csv", content, damage.words, _table)


@parser
def json_array():
    return Parser("t.json", FRAME.to_json(orient="records").encode(), damage.as_json, _table)


@parser
def texts():
    from capc.hot_pate.texts import read_texts

    content = FRAME.to_json(orient="records", lines=True).encode()
    return Parser("t.jsonl", content, damage.words, lambda path: read_texts(path, "town", "age").shards(2))


@parser
def arff():
    content = (
        b"@relation 'r: -C -2'\n@attribute age numeric\n@attribute 'a b' {x,'y z'}\n@attribute y0 {0,1}\n"
        b"@attribute y1 {0,1}\n@data\n34,x,0,1 % one\n{0 51,1 'y z',2 1}\n?,x,1,1\n"
    )
    return Parser("t.arff", content, damage.words, capc.load)


@parser
def mulan_xml():
    content = b'<?xml version="1.0" encoding="utf-8"?><labels><label name="y0"/><label name="y1"/></labels>'
    beside = {"t.arff": arff().content}
    return Parser("t.xml", content, damage.words, lambda path: capc.load(path.with_suffix(".arff")), beside)


@parser
def libsvm():
    return Parser("t.txt", b"3 4 2\n0,1 1:0.5 3:2\n1 2:1e3\n0 1:7 # one\n", damage.words, capc.load)


@parser
def xlsx():
    return Parser("t.xlsx", saved(FRAME.to_excel, index=False), damage.as_zip, _table)


@parser
def parquet():
    return Parser("t.parquet", saved(FRAME.to_parquet), damage.raw, _table)


def stats_file(frame, suffix, **options):
    """pyreadstat writes only to a path."""
    from tempfile import TemporaryDirectory

    import pyreadstat

    with TemporaryDirectory() as folder:
        write = getattr(pyreadstat, f"write_{suffix.replace('xpt', 'xport')}")
        write(frame, path := Path(folder, "t"), **options)
        return path.read_bytes()


@parser
def xpt():
    return Parser("t.xpt", stats_file(FRAME, "xpt", file_format_version=5), damage.raw, _table)


@parser
def stata():
    labels = {"y0": {0: "No", 1: "Yes"}, "age": {999: "Refused"}}
    return Parser("t.dta", stats_file(FRAME, "dta", variable_value_labels=labels), damage.raw, _table)


@parser
def spss():
    header = {"variable_value_labels": {"y0": {0: "No", 1: "Yes"}}, "missing_ranges": {"age": [999]}}
    return Parser("t.sav", stats_file(FRAME, "sav", **header), damage.raw, _table)


@parser
def npz():
    return Parser("t.npz", saved(np.savez, images=IMAGES, labels=CLASSES), damage.as_zip, capc.load)


@parser
def npy():
    return Parser("x.npy", saved(np.save, X), damage.words, lambda path: read_inputs(path, (4,)))


def as_idx(*shape, values=b""):
    return bytes([0, 0, 8, len(shape)]) + b"".join(size.to_bytes(4) for size in shape) + values


@parser
def idx():
    beside = {"train-labels-idx1-ubyte": as_idx(4, values=CLASSES.tobytes())}
    content = as_idx(*IMAGES.shape, values=IMAGES.tobytes())
    return Parser("train-images-idx3-ubyte", content, damage.raw, capc.load, beside)


@parser
def mat():
    from scipy.io import savemat

    content = saved(savemat, {"X": np.stack([IMAGES.T[:2, :2]] * 3, 2), "y": CLASSES})
    # A compressed variable too, after the plain ones.
    content += saved(savemat, {"y": CLASSES}, do_compression=True)[128:]
    return Parser("train_32x32.mat", content, damage.raw, capc.load)


def _pictures():
    return {f"{'ab'[at % 2]}/{at}.png": saved(Image.fromarray(x).save, "PNG") for at, x in enumerate(IMAGES)}


@parser
def zip_of_images():
    return Parser("t.zip", damage.zipped(_pictures()), damage.as_zip, capc.load)


@parser
def tar_of_images():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in _pictures().items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return Parser("t.tar", file.getvalue()[:5120], damage.as_tar, capc.load)


@parser
def voc():
    content = b"<annotation><object><name>cat</name><difficult>0</difficult></object></annotation>"
    beside = {f"JPEGImages/{at}.jpg": saved(Image.fromarray(IMAGES[at]).save, "JPEG") for at in range(2)}
    beside["Annotations/1.xml"] = content.replace(b"cat", b"dog")
    return Parser("Annotations/0.xml", content, damage.words, lambda path: capc.load(path.parents[1]), beside)
