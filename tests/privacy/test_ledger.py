"""The ledgers' files: whole transactions, a chained log, and no way to a fresh budget."""

import os
import shutil
import sqlite3
from contextlib import closing
from functools import partial

import pytest

import capc
from capc.files import put_in_place
from capc.privacy.accounting import Budget
from capc.privacy.ledger import AnswererLedger, Charge, GuardianLedger

BUDGET = Budget(8, 1e-5)


@pytest.fixture
def ledger(tmp_path):
    ledger = GuardianLedger(tmp_path / "g", create=True)
    for round_id in ("first", "second"):
        ledger.open(round_id, "q", 0.75)
    ledger.charge("first", ["b"], BUDGET, share=b"share")
    return ledger


def test_a_charge_is_all_or_nothing(ledger):
    with pytest.raises(capc.BudgetExceeded):
        ledger.charge("second", ["a", "b"], BUDGET, share=b"share")
    assert (ledger.spent("a"), ledger.spent("b"), ledger.share("second")) == (0, 0.75, None)


def test_a_round_ends_once(ledger):
    ledger.void("first")
    with pytest.raises(capc.Refused):
        ledger.charge("first", ["a"], BUDGET, share=b"fresh noise")
    assert (ledger.entry("first").voters, ledger.share("first")) == (("b",), b"share")


def test_an_answerer_remembers_its_rounds_and_never_refunds_a_charge(tmp_path):
    AnswererLedger(tmp_path / "a", create=True).reserve("r", "q", 0.75, BUDGET)
    ledger = AnswererLedger(tmp_path / "a")
    with pytest.raises(capc.Refused, match="has been used"):
        ledger.reserve("r", "q", 0.0, BUDGET)
    with pytest.raises(capc.BudgetExceeded):
        ledger.reserve("s", "q", 0.75, BUDGET)
    ledger.hand_over("r")
    ledger.void("r")
    assert ledger.spent() == 0.75
    ledger.commit(Charge("r", "q", 0.75, ("a",), 1))
    ledger.void("r", handed_over=True)
    assert ledger.spent() == ledger.committed() == 0.75 and ledger.verify()


def test_another_file_never_reads_as_a_fresh_budget(ledger, tmp_path):
    AnswererLedger(tmp_path / "answerer", create=True)
    ledger.backup(tmp_path / "newer")
    sqlite3.connect(tmp_path / "newer").execute("PRAGMA user_version = 99")
    (tmp_path / "text").write_text("not a database" * 100)
    (tmp_path / "empty").touch()
    (tmp_path / "cut").write_bytes(ledger.path.read_bytes()[:9000])
    for name in ("answerer", "newer", "text", "empty", "cut", "absent"):
        with pytest.raises(capc.InputError, match="ledger"):
            GuardianLedger(tmp_path / name)


@pytest.mark.parametrize(
    "edit",
    [
        "DELETE FROM charges",
        "UPDATE charges SET rho = 0.5",
        "UPDATE rounds SET state = 'void'",
        "DELETE FROM log WHERE number = 1",
        "DELETE FROM log WHERE number = 3",
        "UPDATE log SET event = replace(event, '\"q\"', '\"r\"') WHERE number = 2",
    ],
)
def test_an_edit_is_noticed(edit, ledger):
    with closing(sqlite3.connect(ledger.path, isolation_level=None)) as file:
        file.execute(edit)
    with pytest.raises(capc.InputError, match="damaged"):
        ledger.verify()


def test_only_the_file_that_was_last_written_is_sealed(ledger, tmp_path):
    (old := tmp_path / "old").mkdir()
    for name in ("g", "g.seal"):
        shutil.copy2(tmp_path / name, old)
    GuardianLedger(ledger.path).void("second")
    assert ledger.sealed and not ledger.copied and GuardianLedger(old / "g").copied
    shutil.copytree(old, tmp_path, dirs_exist_ok=True)
    restored = GuardianLedger(ledger.path)
    restored.void("second")
    assert restored.copied
    (tmp_path / "g.seal").unlink()
    assert not (restored.sealed or restored.copied)


def test_a_backup_is_whole_and_overwrites_nothing(ledger, tmp_path):
    ledger.backup(tmp_path / "copy")
    assert GuardianLedger(tmp_path / "copy").verify() == ledger.verify()
    with pytest.raises(capc.InputError, match="another name"):
        ledger.backup(tmp_path / "copy")


def test_a_ledger_and_its_backup_are_written_to_outlive_a_power_cut(ledger, tmp_path, monkeypatch):
    def settings(db):
        names = ("journal_mode", "synchronous", "fullfsync")
        return [db.execute(f"PRAGMA {name}").fetchone()[0] for name in names]

    class Watched(sqlite3.Connection):
        def close(self):
            seen.append(settings(self))
            super().close()

    seen = [settings(ledger._db)]
    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Watched))
    ledger.backup(tmp_path / "copy")
    assert [each for each in seen if each[0] != "memory"] == [["delete", 3, 1]] * 2


def test_a_total_is_summed_again_only_after_a_write(ledger):
    statements, earlier = [], ledger.path.read_bytes()
    ledger._db.set_trace_callback(statements.append)
    assert [ledger.spent(name) for name in "abab"] == [0, 0.75] * 2
    assert sum("GROUP BY" in statement for statement in statements) == 2
    GuardianLedger(ledger.path).charge("second", ["a"], BUDGET)
    assert ledger.spent("a") == 0.75
    ledger.path.write_bytes(earlier)
    assert ledger.spent("a") == 0
    ledger.charge("second", ["a"], BUDGET)
    assert ledger.spent("a") == 0.75


def test_a_recovered_file_and_then_its_folder_are_synced(tmp_path, monkeypatch):
    draft, target, synced = tmp_path / "draft", tmp_path / "target", []
    draft.touch()
    monkeypatch.setattr(os, "fsync", lambda handle: synced.append((os.fstat(handle).st_ino, target.exists())))
    put_in_place(draft, target)
    assert synced == [(target.stat().st_ino, False), (tmp_path.stat().st_ino, True)]
