"""One backup for all of a party's ledgers, taken beside a service that writes."""

import sqlite3
from contextlib import closing

import pytest
from party.desk import Desk

from capc.privacy.accounting import Budget
from capc.privacy.ledger import (
    AnswererLedger,
    Charge,
    CohortRegister,
    GuardianLedger,
    Held,
    QuerierLedger,
    Saved,
    base,
)

NAMES = ["answerer", "querier", "cohorts"]


@pytest.fixture
def desk(tmp_path):
    desk = Desk(tmp_path)
    desk.state = tmp_path / "h/state"
    with closing(AnswererLedger(desk.state / "answerer.sqlite")) as ledger:
        ledger.commit(Charge("one", "q", 0.1, ("h",), 1), cohorts=["", "2027"])
        ledger.commit(Charge("two", "q", 0.1, ("h",), 2))
    with closing(QuerierLedger(desk.state / "querier.sqlite")) as ledger:
        ledger.save(b"ask", Saved("three", b"", {}, b"paid labels" * 1000, answered=True))
    with closing(CohortRegister(desk.state / "cohorts.sqlite", create=True)) as register:
        register.enrol([1, 2, 3], "", "id")
        register.enrol([3, 4], "2027", "id")
    return desk


def actions(shown):
    return {each["role"]: each["action"] for each in shown["ledgers"]}


def test_one_file_restores_them_all(desk, monkeypatch):
    monkeypatch.setattr("capc.party.backups._PIECE_BYTES", 5000)
    heads, before = desk.ok("ledger verify --config h")["heads"], desk.ok("ledger --config h")
    assert list(heads) == NAMES and before["cohorts"] == {"": 3, "2027": 1}
    assert before["spent"]["h"] > before["spent"]["h/2027"] > 0
    shown = desk.ok("ledger backup copy --config h")
    assert (shown["file"], shown["role"], shown["ledgers"]) == ("copy", "answerer", NAMES)
    assert (desk.folder / "copy").stat().st_mode & 0o777 == 0o600 and not list(desk.folder.glob(".capc-*"))
    assert "another name" in desk.error("ledger backup copy --config h")
    # As release 0.1 would take it.
    with closing(AnswererLedger(desk.folder / "copy")) as ledger:
        assert ledger.verify() == heads["answerer"]

    desk.state.rename(desk.folder / "lost")
    assert actions(desk.ok("ledger recover --from copy --config h")) == dict.fromkeys(NAMES, "restored")
    assert (desk.ok("ledger verify --config h")["heads"], desk.ok("ledger --config h")) == (heads, before)
    assert b"paid labels" not in (desk.state / "answerer.sqlite").read_bytes()
    with closing(CohortRegister(desk.state / "cohorts.sqlite")) as register:
        assert register.copied


def test_a_backup_holds_no_share_and_an_old_one_refunds_nothing(desk):
    secret = b"a secret" * 4
    with closing(AnswererLedger(desk.state / "answerer.sqlite")) as ledger:
        ledger.reserve("held", "q", 0.1, Budget(8, 1e-5))
        ledger.hold("held", Held(b"ticket", secret * 1000, secret))
        desk.ok("ledger backup copy --config h")
        ledger.commit(Charge("later", "q", 0.3, ("h",), 3))
    assert secret not in (desk.folder / "copy").read_bytes()
    spent = desk.ok("ledger --config h")["spent"]
    assert actions(desk.ok("ledger recover --from copy --config h")) == dict.fromkeys(NAMES, "kept")
    assert desk.ok("ledger --config h")["spent"] == spent


def test_only_what_is_lost_is_restored(desk):
    desk.ok("ledger backup copy --config h")
    (desk.state / "querier.sqlite").unlink()
    (desk.state / "answerer.sqlite").unlink()
    with closing(AnswererLedger(desk.state / "answerer.sqlite", create=True)) as ledger:
        ledger.commit(Charge("later", "q", 0.3, ("h",), 3))
    with closing(CohortRegister(desk.state / "cohorts.sqlite")) as register:
        register.enrol([5], "2027", "id")
    shown = desk.ok("ledger recover --from copy --config h")
    assert actions(shown) == {"answerer": "kept", "querier": "restored", "cohorts": "kept"}
    assert [each["diverged"] for each in shown["ledgers"]] == [True, False, False]
    assert desk.ok("ledger --config h")["cohorts"]["2027"] == 2


def test_a_damaged_register_is_never_replaced_by_an_empty_one(desk):
    desk.ok("ledger backup register --role cohorts --config h")
    (desk.state / "cohorts.sqlite").write_bytes(b"torn" * 2000)
    assert "capc ledger recover" in desk.error("ledger backup copy --config h")
    assert not (desk.folder / "copy").exists()
    assert actions(desk.ok("ledger recover --config h"))["cohorts"] == "removed"
    assert not (desk.state / "cohorts.sqlite").exists()
    assert actions(desk.ok("ledger recover --from register --config h"))["cohorts"] == "restored"


def test_a_backup_with_one_damaged_ledger_changes_nothing(desk):
    desk.ok("ledger backup copy --config h")
    (desk.folder / "copy").write_bytes(
        (desk.folder / "copy").read_bytes().replace(b'"people": 3', b'"people": 2')
    )
    (desk.state / "answerer.sqlite").unlink()
    assert "is damaged" in desk.error("ledger recover --from copy --config h")
    assert not (desk.state / "answerer.sqlite").exists()


@pytest.mark.parametrize("writes", [0, 2, 1000])
def test_a_service_writes_between_the_steps_of_a_copy_and_during_its_check(writes, tmp_path, monkeypatch):
    """With no time to wait for a lock, a write fails if a reader holds one."""
    monkeypatch.setattr(base, "_BUSY_SECONDS", 0)
    monkeypatch.setattr(base, "_PAGES_A_STEP", 2)
    service, rounds = GuardianLedger(tmp_path / "g", create=True), []

    def charge():
        rounds.append(str(len(rounds)))
        service.open(rounds[-1], "q", 0.5)
        service.charge(rounds[-1], ["h"], Budget(1e9, 1e-5))

    class Interrupted(sqlite3.Connection):
        def backup(self, target, *, progress=None, **options):
            def stepped(status, remaining, pages):
                if remaining and len(rounds) < writes:
                    charge()
                progress(status, remaining, pages)

            super().backup(target, progress=progress and stepped, **options)

    agrees, connect = GuardianLedger._agrees_with, sqlite3.connect
    with monkeypatch.context() as patch:
        patch.setattr(GuardianLedger, "_agrees_with", lambda *given: charge() or agrees(*given))
        patch.setattr(
            sqlite3, "connect", lambda *given, **named: connect(*given, **named, factory=Interrupted)
        )
        with closing(GuardianLedger(tmp_path / "g")) as reader:
            reader.backup(tmp_path / "copy")
    assert GuardianLedger(tmp_path / "copy").spent("h") == len(rounds) / 2 and 0 < len(rounds) < 60
    assert service.sealed


def test_a_recovery_casts_doubt_on_the_register_unless_it_is_of_another_ledger(desk):
    """It may follow the restore of a disk's snapshot, which leaves the seal whole."""
    desk.ok("ledger backup copy --config h")
    desk.ok("ledger backup own --role answerer --config h")
    assert "holds no querier ledger" in desk.error("ledger recover --from own --role querier --config h")
    (desk.state / "querier.sqlite").unlink()
    with closing(CohortRegister(desk.state / "cohorts.sqlite")) as register:
        assert actions(desk.ok("ledger recover --from copy --role querier --config h")) == {
            "querier": "restored"
        }
        assert register.sealed
        assert actions(desk.ok("ledger recover --config h"))["cohorts"] == "kept"
        assert not register.sealed
