import json

import pytest
from party.desk import Desk

import capc
from capc.net.consortium import Consortium
from capc.party.config import Config

CREATE = "consortium create g/g.card.json h/h.card.json q/q.card.json --schema schema.json --out new.json"


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path, "--allowance q=2")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def agreed(desk):
    return Consortium.load(desk.folder / "consortium.json")


def test_init_makes_a_private_key_and_a_public_card(desk):
    home = desk.folder / "h"
    assert (home / "identity.pem").stat().st_mode & 0o777 == 0o600
    assert "PRIVATE" not in (home / "h.card.json").read_text()
    config = Config.load(home)
    assert config.roles == ("answerer", "querier") and all(config.ledger(r).exists() for r in config.roles)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("init h --dir h --role querier", "there already"),
        ("init ../Up --dir n --role querier", "lower-case"),
        ("init n --dir n --role boss", "'querier', 'answerer' or 'guardian'"),
        ("init n --dir n --role guardian", "--address"),
        ("init n --dir n --role guardian --role querier --address localhost:1", "no other role"),
        ("init n --dir n --role answerer --address localhost", "a port"),
        ("init n --dir n --role querier --days nan", "--days"),
        ("init n --dir schema.json/n --role querier", "cannot write"),
        ("renew --config h --days 0", "--days"),
        (f"{CREATE} --epsilon -1", "epsilon must be"),
        (f"{CREATE} --epsilon inf", "finite"),
        (f"{CREATE} --epsilon 8 --mechanisms binry", "binry"),
        (f"{CREATE} --epsilon 8 --allowance g=1", "no querier's card"),
        (f"{CREATE} --epsilon 8 --allowance q", "NAME=EPSILON"),
        (f"{CREATE} --epsilon 8 --allowance q=nan", "allowance"),
        (f"{CREATE} --epsilon 8 q/q.card.json", "share a name"),
        (f"{CREATE} --epsilon 8 --out consortium.json", "there already"),
        ("consortium create q/q.card.json --schema schema.json --epsilon 8 --out n", "one guardian"),
        (f"{CREATE} --epsilon 8 --protocol paired", "--protocol must be pairwise or dealer"),
        (f"{CREATE} --epsilon 8 --colluders -1", "--colluders must be"),
        (f"{CREATE} --epsilon 8 --noise guardian --colluders 2", "--noise shared"),
        ("consortium policy", "name what to change"),
        ("consortium policy --noise none", "--noise must be shared or guardian"),
        ("consortium policy --noise guardian --colluders 0", "--noise shared"),
        ("consortium policy --epsilon inf", "finite"),
        ("consortium policy --delta 2", "delta must"),
        ("consortium policy --min-voters some", "min_voters"),
        ("consortium policy --sites-per-person 0", "sites_per_person"),
        ("consortium policy --trusting binry", "binry"),
        ("consortium policy --scores --file absent.json", "absent.json"),
        ("consortium add h/identity.pem", "is not a card"),
        ("consortium add h/h.card.json", "--replace"),
        ("consortium remove g", "needs its guardian"),
        ("consortium remove nobody", "no member"),
        ("pause --config q", "only an answerer"),
        ("pause nobody --config h", "the queriers are: h, q"),
        ("ledger --config g recover", "put --config after"),
        ("serve --config g", "capc guard"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(desk, line, words):
    before = contents(desk.folder)
    assert words in desk.error(line)
    assert contents(desk.folder) == before


def test_a_card_cannot_grant_itself_an_allowance_or_come_from_the_future(desk):
    path = desk.folder / "q/q.card.json"
    card = json.loads(path.read_text())
    for change, words in [({"allowance": 8}, "allowance"), ({"version": 2}, "upgrade")]:
        path.write_text(json.dumps(card | change))
        assert words in desk.error("consortium add q/q.card.json --replace")


def test_members_come_and_go_and_the_rest_stays(desk):
    before = agreed(desk)
    desk.ok("init n --dir n --role querier")
    assert desk.ok("consortium add n/n.card.json --allowance 1")["fingerprint"] != before.short_fingerprint
    assert agreed(desk).named("n").allowance == 1
    assert desk.ok("consortium remove n")["fingerprint"] == before.short_fingerprint
    assert before.short_fingerprint in desk.text("consortium show --config q")[1]


def test_a_new_consortium_trusts_no_single_party_and_says_so(desk):
    line = "ε holds against the guardian and other members together, if none of them is an answerer."
    for command in ("consortium show", "status --config g", "status --config q"):
        shown = desk.ok(command)
        assert [shown[key] for key in ("protocol", "noise", "colluders")] == ["pairwise", "shared", 1]
        assert shown["holds_against"] == line and line in desk.text(command)[1]
    with capc.connect(desk.folder / "q") as consortium:
        assert consortium.holds_against == line


def test_the_policy_changes_only_where_it_is_told_to_and_can_change_back(desk):
    before = agreed(desk)
    there = (
        "--epsilon 9 --scores --public-queries --mechanisms binary,gnmax --trusting clipped --min-voters 2"
    )
    desk.ok(f"consortium policy {there} --colluders 3")
    after = agreed(desk)
    assert (after.id, after.members, after.agreed_schema) == (before.id, before.members, before.agreed_schema)
    assert dict(after.policy) == dict(before.policy) | {
        "epsilon": 9,
        "scores": True,
        "public_queries": True,
        "mechanisms": ("binary", "gnmax"),
        "trusting": ("clipped",),
        "min_voters": 2,
        "colluders": 3,
    }
    # With release 0.1's choices, the file has no field that 0.1 would refuse.
    assert "colluders" not in desk.ok("consortium policy --protocol dealer --noise guardian")["policy"]
    back = "--epsilon 8 --no-scores --no-public-queries --mechanisms all --trusting none --min-voters all"
    desk.ok(f"consortium policy {back} --protocol pairwise --noise shared")
    assert agreed(desk).fingerprint == before.fingerprint


def test_coalitions_that_shared_noise_leaves_out_are_named(desk):
    for name in "mn":
        desk.ok(f"init {name} --dir {name} --role answerer")
    assert desk.ok("consortium add m/m.card.json")["notes"] == []
    (note,) = desk.ok("consortium add n/n.card.json")["notes"]
    assert "2 or more of the 3 answerers" in note and "--colluders 2" in note
    create = f"{CREATE} m/m.card.json n/n.card.json --epsilon 8 --out"
    assert f"note: {note}" in desk.text(f"{create} a.json")[1]
    assert desk.ok(f"{create} b.json --colluders 2")["notes"] == []
    assert desk.ok(f"{create} c.json --noise guardian")["notes"] == []
    (note,) = desk.ok(f"{create} d.json --colluders 2 --protocol dealer")["notes"]
    assert "can read the teachers' weights" in note


def test_a_new_guardian_takes_the_old_ones_place(desk):
    before = agreed(desk)
    desk.ok("init n --dir n --role guardian --address localhost:7443")
    desk.ok("consortium add n/n.card.json --replace")
    after = agreed(desk)
    assert after.guardian.name == "n" and (after.id, after.members[1:]) == (before.id, before.members[1:])


def test_the_old_key_serves_until_the_new_file_arrives(desk):
    config, before = Config.load(desk.folder / "q"), agreed(desk)
    for _ in range(2):
        desk.ok("renew --config q")
    assert config.load_identity(before).certificate == before.named("q").certificate
    desk.ok("consortium add q/q.card.json --replace")
    member = agreed(desk).named("q")
    assert (
        config.load_identity(agreed(desk)).certificate == member.certificate != before.named("q").certificate
    )
    assert member.allowance == 2


def test_a_lost_key_is_replaced_and_the_ledgers_stay(desk):
    ledgers = contents(desk.folder / "h/state")
    (desk.folder / "h/identity.pem").unlink()
    assert desk.ok("renew --config h")["old_key"] is None
    assert (desk.folder / "h/identity.pem").stat().st_mode & 0o777 == 0o600
    assert contents(desk.folder / "h/state") == ledgers


def test_pausing_keeps_the_comments(desk, monkeypatch):
    monkeypatch.setenv("CAPC_CONFIG", "h/party.toml")
    path = desk.folder / "h/party.toml"
    text = path.read_text()
    desk.ok("pause q")
    assert desk.ok("pause") == {"paused": True, "refuse": ["q"]}
    assert desk.ok("resume") == {"paused": False, "refuse": ["q"]}
    desk.ok("resume q")
    assert path.read_text() == text


def test_pausing_works_on_a_config_that_ends_in_a_table(desk):
    (desk.folder / "h/party.toml").write_text('name = "h"\nroles = ["answerer"]\n[data]\nlacks = ["a"]\n')
    assert desk.ok("pause --config h")["paused"]


def test_the_ledger_says_who_asked_for_what_at_which_price(desk):
    desk.charge("one", 0.1)
    desk.charge("two", 0.2, "other")
    shown = desk.ok("ledger --config g")
    assert [(r["querier"], r["rho"], r["state"], r["voters"]) for r in shown["rounds"]] == [
        ("q", 0.1, "charged", ["h"]),
        ("other", 0.2, "charged", ["h"]),
    ]
    assert shown["spent"] == desk.ok("status --config g")["spent"]
    assert shown["spent"]["h"] == pytest.approx(agreed(desk).policy.budget.spent(0.3))
    text = desk.text("ledger --config g --last 1")[1]
    assert "two" in text and "binary" in text and " one " not in text
    assert list(desk.ok("ledger verify --config h")["heads"]) == ["answerer", "querier"]


def test_status_and_the_ledger_count_what_a_newcomers_people_lost_elsewhere(desk):
    desk.charge("one", 0.5)
    desk.ok("init n --dir n --role answerer")
    desk.ok("consortium add n/n.card.json")
    desk.hand_out()
    half = pytest.approx(agreed(desk).policy.budget.spent(0.5))
    assert desk.ok("status --config g")["spent"] == {"h": half, "n": 0}
    file = desk.folder / "g/consortium.json"
    file.write_text(file.read_text().replace('"sites_per_person": 1', '"sites_per_person": 2'))
    desk.ok("consortium remove h --config g")
    for command in ("status", "ledger"):
        assert desk.ok(f"{command} --config g")["spent"] == {"h": half, "n": half}


def test_a_damaged_ledger_is_set_aside_and_never_reads_as_fresh(desk):
    path = desk.folder / "g/state/guardian.sqlite"
    desk.charge("one", 0.1)
    desk.ok("ledger backup copy --config g")
    damaged = path.read_bytes().replace(b'"queries": 7', b'"queries": 1')
    path.write_bytes(damaged)
    for line in ("ledger verify", "status", "guard"):
        assert "capc ledger recover" in desk.error(f"{line} --config g")
    (desk.folder / "torn").write_bytes(damaged)
    assert "damaged" in desk.error("ledger recover --from torn --config g")
    assert "no backup" in desk.error("ledger recover --from copy --config h")
    assert "no answerer" in desk.error("ledger recover --without x --config g")
    assert path.read_bytes() == damaged

    (mended,) = desk.ok("ledger recover --from copy --config g")["ledgers"]
    assert (mended["action"], mended["awaited"]) == ("restored", ["h"])
    assert (desk.folder / mended["set_aside"]).read_bytes() == damaged
    assert "waits for h" in desk.ok("status --config g")["behind"]
    desk.ok("ledger recover --without h --config g")
    status = desk.ok("status --config g")
    assert status["behind"] is None and status["spent"]["h"] > 0


def test_recovery_never_lowers_a_sound_ledger(desk):
    desk.charge("one", 0.1)
    desk.ok("ledger backup old --config g")
    desk.charge("two", 0.1)
    desk.ok("ledger backup new --config g")
    spent = desk.ok("status --config g")["spent"]
    assert desk.ok("ledger recover --from old --config g")["ledgers"][0]["action"] == "kept"
    (desk.folder / "old").replace(desk.folder / "g/state/guardian.sqlite")
    assert desk.ok("ledger recover --from new --config g")["ledgers"][0]["action"] == "restored"
    assert desk.ok("status --config g")["spent"] == spent
