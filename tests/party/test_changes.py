"""Every field of the consortium file that may change has a command, which says what the change means."""

import json
import shutil

import pytest
from party.desk import SCHEMA, Desk

from capc.net.consortium import Consortium, Member, Policy
from capc.schema import Schema

NUMBER = "consortium grow --feature z --centre 0 --scale 1"


@pytest.fixture(scope="module")
def founded(tmp_path_factory):
    desk = Desk(tmp_path_factory.mktemp("changes"), "--allowance q=2")
    desk.ok("consortium grow --feature ward --categories East,West,7 --shares 0.2,0.7,0.1")
    desk.hand_out()
    return desk


@pytest.fixture
def desk(founded):
    shutil.copy(founded.folder / "g/consortium.json", founded.folder)
    return founded


def agreed(desk):
    return Consortium.load(desk.folder / "consortium.json")


POLICY = {
    "epsilon": ("--epsilon 9", True),
    "delta": ("--delta 1e-6", False),
    "sites_per_person": ("--sites-per-person 2", False),
    "mechanisms": ("--mechanisms binary", False),
    "scores": ("--scores", False),
    "public_queries": ("--public-queries", True),
    "trusting": ("--trusting clipped", True),
    "min_voters": ("--min-voters 1", False),
    "protocol": ("--protocol dealer", True),
    "noise": ("--noise guardian", True),
    "colluders": ("--colluders 0", True),
    "sums": ("--sums", False),
}


@pytest.mark.parametrize("field", Policy.model_fields)
def test_each_part_of_the_policy_has_an_option_and_a_meaning(desk, field):
    (option, weakens), before = POLICY[field], agreed(desk)
    foreseen = desk.ok(f"consortium policy {option} --dry-run")
    assert agreed(desk) == before and not foreseen["written"]
    (change,) = desk.ok(f"consortium policy {option}")["changes"]
    assert (change["what"].split()[0], change["weakens"]) == (field, weakens)
    assert [name for name, value in agreed(desk).policy if value != getattr(before.policy, name)] == [field]
    # A member that is sent the file sees the same.
    assert (
        desk.ok("consortium compare consortium.json --config h")["changes"] == [change] == foreseen["changes"]
    )


def test_a_member_changes_and_keeps_its_key(desk):
    assert set(Member.model_fields) == {"name", "certificate", "address", "allowance", "roles"}
    before = agreed(desk)
    assert desk.ok("consortium member h --address h.example.org:1")["fingerprint"] == before.short_fingerprint
    assert agreed(desk).named("h").address == "h.example.org:1"
    desk.ok("consortium policy --allowance h=3 --allowance q=none")
    assert [member.allowance for member in agreed(desk).members] == [None, 3, None]
    desk.ok("consortium member h --roles answerer --address none")
    assert (agreed(desk).named("h").roles, agreed(desk).named("h").allowance) == (("answerer",), None)
    desk.ok("consortium member h --roles querier,answerer")
    desk.ok("consortium member q --allowance 2")
    assert agreed(desk) == before
    assert not desk.ok("consortium member q --allowance 2")["written"]


def test_the_schema_grows_by_options_or_by_its_own_file(desk):
    first = agreed(desk)
    desk.ok(f"{NUMBER} --unit kg --bounds -5 5 --category ward=North,South --label c,d")
    desk.ok("consortium grow --event death --horizons 1,3 --unit years")
    desk.ok("consortium grow --event death --horizons 5")
    for wrong in ("2", "90 --unit days"):
        assert "after 5 years" in desk.error(f"consortium grow --event death --horizons {wrong}")
    desk.ok("consortium show --schema-out now.toml --overwrite")
    path = desk.folder / "now.toml"
    assert Schema.load(path) == agreed(desk).agreed_schema
    path.write_text(path.read_text().replace('"d",', '"d", "e",'))
    desk.ok("consortium schema now.toml")
    growth = agreed(desk).growth_from(first.schema_fingerprint.hex())
    assert (growth.new_features, growth.new_categories) == (("z",), {"ward": ("North", "South")})
    assert growth.new_labels == ("c", "d", "e", "death_1y", "death_3y", "death_5y")
    assert (agreed(desk).id, agreed(desk).policy, agreed(desk).members) == (
        first.id,
        first.policy,
        first.members,
    )
    assert "old copy" in desk.text("consortium compare g/consortium.json")[1]


def test_a_schema_that_adds_and_also_changes_needs_replace_and_can_be_taken_back(desk):
    before = agreed(desk)
    content = before.agreed_schema.model_dump(mode="json")
    (desk.folder / "same.json").write_text(json.dumps(content))
    content["labels"].append("c")
    content["features"][0]["scale"] = 2
    (desk.folder / "other.json").write_text(json.dumps(content))
    assert "'x' changes its scale" in desk.error("consortium grow --schema other.json")
    assert "--replace" in desk.error("consortium schema other.json")
    (change,) = desk.ok("consortium schema other.json --replace")["changes"]
    assert "replaced, since the feature 'x' changes" in change["what"] and len(agreed(desk).growths) == 1
    desk.ok("consortium schema same.json")
    assert [each.old for each in agreed(desk).growths.values()] == [SCHEMA, before.agreed_schema]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("consortium grow", "name what is new"),
        ("consortium grow --label c --schema schema.json", "only --schema"),
        ("consortium grow --schema schema.json", "'ward' is removed"),
        ("consortium grow --feature z", "--centre and --scale"),
        ("consortium grow --label c --scale 2", "name it with --feature"),
        (f"{NUMBER} --categories a,b", "has no --centre"),
        (f"{NUMBER} --bounds 3 4", "centre between them"),
        ("consortium grow --feature z --centre nan --scale 1", "finite"),
        ("consortium grow --feature z --categories a,b --shares 1", "2 categories, but 1 shares"),
        ("consortium grow --feature z --categories a,A", "cannot be told from"),
        ("consortium grow --feature ward --categories a,b", "--category ward=VALUE"),
        ("consortium grow --label x", "has x already"),
        ("consortium grow --label A", "cannot be told from 'a'"),
        ("consortium grow --category ward=East", "already"),
        ("consortium grow --category ward=east.", "cannot be told from 'East'"),
        ("consortium grow --category ward=07", "cannot be told from '7'"),
        ("consortium grow --category ward=", "at least 1 character"),
        ("consortium grow --category x=high", "with categories are: ward"),
        ("consortium grow --event death", "--horizons"),
        ("consortium grow --event death --horizons soon --unit years", "takes numbers"),
        ("consortium grow --event death --horizons 1", "--unit years"),
        (f"{NUMBER} --feature w --centre 5 --scale 2", "a command of its own"),
        ("consortium grow --event death --event relapse --horizons 1 --unit years", "a command of its own"),
        ("consortium member q", "name what to change"),
        ("consortium member nobody --allowance 1", "no member"),
        ("consortium member g --allowance 1", "no querier"),
        ("consortium member q --allowance lots", "such as 4, or none"),
        ("consortium member q --allowance 0", "allowance"),
        ("consortium member g --address none", "needs an address"),
        ("consortium member h --address nowhere", "a port"),
        ("consortium member g --roles querier", "not for the guardian"),
        ("consortium member q --roles guardian", "answerer, querier, or both"),
        ("consortium policy --allowance 3", "NAME=EPSILON"),
        ("consortium show --schema-out consortium.json --overwrite", "inputs"),
        ("consortium compare schema.json", "not a consortium file"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(desk, line, words):
    before = (desk.folder / "consortium.json").read_bytes()
    assert words in desk.error(line)
    assert (desk.folder / "consortium.json").read_bytes() == before


def test_a_file_that_was_created_anew_is_no_change_of_this_one(desk):
    desk.ok("consortium create g/g.card.json h/h.card.json --schema schema.json --epsilon 8 --out anew.json")
    assert "earlier_schemas" not in (desk.folder / "anew.json").read_text()
    assert "different ids" in desk.error("consortium compare anew.json")
