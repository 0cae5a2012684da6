"""What any release stored must open whole. make_samples.py wrote the samples."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from party.desk import Desk
from release import transcript

import capc
from capc.hot_pate import Record
from capc.net.consortium import Consortium
from capc.net.v1 import capc_pb2 as pb
from capc.party.config import Config
from capc.party.querier.files import QuerierFiles
from capc.party.setup.card import Card
from capc.privacy.ledger import AnswererLedger, GuardianLedger, QuerierLedger
from capc.roles import messages
from capc.study.record import RunRecord

RELEASES = sorted((Path(__file__).parent / "samples").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def stored(request, tmp_path):
    folder = shutil.copytree(request.param, tmp_path / "stored")
    # git keeps no file modes.
    for key in folder.glob("*/identity.pem"):
        key.chmod(0o600)
    return folder


def read(path):
    return json.loads(path.read_text())


def test_identities_cards_configs_and_the_consortium(stored):
    consortium = Consortium.load(stored / "consortium.json")
    assert consortium.short_fingerprint == read(stored / "facts.json")["fingerprint"]
    for name in "ghq":
        certificate = Config.load(stored / name).load_identity(consortium).certificate
        assert certificate == Card.load(stored / name / f"{name}.card.json").certificate
        assert consortium.holder_of(certificate).name == name
    assert capc.Schema.load(stored / "schema.json") == consortium.agreed_schema
    assert capc.Schema.load(stored / "schema.toml").labels == ("a", "b")


def test_ledgers_keep_their_charges_and_signed_tickets(stored):
    rho, consortium = read(stored / "facts.json")["rho"], Consortium.load(stored / "consortium.json")
    with closing(AnswererLedger(stored / "h/state/answerer.sqlite")) as ledger:
        assert float(ledger.spent()) == rho
        (proof,) = ledger.proofs()
    outcome = messages.verify(consortium, pb.Outcome, pb.SignedOutcome.FromString(proof))
    with closing(GuardianLedger(stored / "g/state/guardian.sqlite")) as ledger:
        assert float(ledger.spent("h")) == rho == outcome.price and ledger.share(outcome.round)
        assert (
            messages.Terms.check(consortium, pb.Ticket.FromString(ledger.entry(outcome.round).ticket)).price
            == rho
        )
    with closing(QuerierLedger(stored / "q/state/querier.sqlite")) as ledger:
        assert {event["round"] for event in ledger.log()} == {outcome.round}


def test_labels_and_teachers(stored):
    (answer,) = QuerierFiles(stored / "q/party.toml").released([stored / "labels.csv"]).answers
    assert (answer.labels == pd.read_csv(stored / "labels.csv")[["a", "b"]]).all(axis=None)
    assert (answer.teachers, answer.voters, answer.mechanism.publish) == (3, ("h",), True)
    teachers = capc.Ensemble.load(stored / "h/teachers/teachers.safetensors")
    assert (teachers.logits(np.array([[1.0, 2.0]])) == np.full((3, 1, 2), 3)).all()


@pytest.mark.parametrize(("model", "flags"), [("student", "--config q"), ("private", "")])
def test_models_predict_as_they_did(stored, model, flags):
    desk = object.__new__(Desk)
    desk.folder = stored
    desk.ok(f"predict {model}.safetensors cases.csv --out again.csv {flags}")
    then, now = (pd.read_csv(stored / name) for name in (f"{model}.csv", "again.csv"))
    pd.testing.assert_frame_equal(now[then.columns], then, atol=1e-5)


def test_studies_and_results(stored):
    cell = RunRecord.model_validate_json((stored / "study/cell.json").read_text())
    again = capc.run_study(stored / "study/study.toml", workers=1).table
    assert set(again["metric"]) >= {each.metric for each in cell.measures} >= {"auc"}
    data = capc.load(stored / "own.csv", labels="a,b")
    assert (
        capc.simulate(data, engine="plaintext", answerers=1).as_dict().keys()
        >= read(stored / "result.json").keys()
    )
    line = read(stored / "generated.jsonl")
    assert (
        json.loads(Record(**{k: v for k, v in line.items() if k != "version"}).as_line()).items()
        >= line.items()
    )


def test_the_wire_protocol_changes_only_with_its_version(stored):
    then, now = read(stored / "wire.json"), transcript.of_this_version()
    # People never move to another shard, whatever the version.
    kept = then if then["version"] == now["version"] else ["shards"]
    assert {name: now.get(name) for name in kept} == {name: then[name] for name in kept}
