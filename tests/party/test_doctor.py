import datetime
import json
import shutil
import socket
import time
from contextlib import AsyncExitStack, closing
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from party.desk import Desk, until

from capc.errors import InputError
from capc.net import identity, loop
from capc.net.roster import Roster
from capc.party import ledgers
from capc.party.config import Config
from capc.party.doctor import handshake, readiness
from capc.privacy.ledger import AnswererLedger, Charge
from capc.roles import messages
from capc.roles.answerer import Answerer
from capc.roles.guardian import Guardian
from capc.roles.hosting import hosting


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.setattr(handshake, "TIMEOUT", 1.5)
    return Desk(tmp_path, "--allowance q=2")


@pytest.fixture
def start(desk):
    """Serve a party in this process."""
    stack = AsyncExitStack()

    async def serve(name):
        config = Config.load(desk.folder / name)
        roster = Roster(config.path(config.consortium))
        key = config.load_identity(roster.current)
        stack.enter_context(ledgers.locked(config, config.roles[0]))
        ledger = stack.enter_context(closing(ledgers.opened(config, config.roles[0])))
        if name == "g":
            role = Guardian(key, roster, ledger)
        else:
            role = Answerer(key, roster, ledger, readiness.teachers_of(config))
        await stack.enter_async_context(hosting(role, key, roster, config.bind))

    yield lambda name: loop.run(serve(name))
    loop.run(stack.aclose())


def problems(desk, name):
    status, shown = desk.run(f"doctor --config {name}")
    found = [check for check in shown["checks"] if check["state"] == "problem"]
    assert all(check["fix"] for check in found) and shown["ok"] == (status == 0) == (not found)
    return [(check["subject"], check["cause"]) for check in found]


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_all_is_well_once_everyone_is_up(desk, start):
    assert problems(desk, "q") == [("g", "unreachable")]
    assert desk.run("doctor --config q")[0] == 4
    start("g")
    assert problems(desk, "q") == [("h", "unreachable")]
    start("h")
    until(lambda: not problems(desk, "q"))
    assert problems(desk, "h") == problems(desk, "g") == []
    assert "Problems: none" in desk.text("doctor --config q")[1]


def test_a_processor_without_aes_matters_only_to_those_in_a_pairwise_vote(desk, monkeypatch):
    monkeypatch.setattr("capc.mpc.kernels.require_aes", Mock(side_effect=InputError("no AES")))
    # The service takes over the process's logging before it gets to the check.
    monkeypatch.setattr("capc.party.service.logs.start", Mock())
    lacking = ("processor", "no-aes")
    assert [lacking in problems(desk, name) for name in "ghq"] == [False, True, True]
    assert "no AES instructions" in desk.error("serve --config h")
    desk.ok("consortium policy --protocol dealer")
    desk.hand_out()
    assert lacking not in problems(desk, "h")


def test_a_port_that_speaks_no_tls(desk, monkeypatch):
    monkeypatch.setattr(handshake, "TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", int(Config.load(desk.folder / "g").address.split(":")[1]))):
        assert "completes no TLS" in desk.run("doctor --config q")[1]["error"]


@pytest.mark.parametrize(("days", "cause"), [(-400, "expired"), (1, "not-yet-valid")])
@pytest.mark.parametrize("name", "qg")
def test_a_certificate_out_of_its_dates(desk, monkeypatch, name, days, cause):
    class Shifted(datetime.datetime):
        @classmethod
        def now(cls, zone):
            return datetime.datetime.now(zone) + datetime.timedelta(days=days)

    with monkeypatch.context() as patch:
        patch.setattr(identity, "datetime", SimpleNamespace(**vars(datetime) | {"datetime": Shifted}))
        desk.ok(f"renew --config {name}")
        desk.ok(f"consortium add {name}/{name}.card.json --replace")
    desk.hand_out()
    assert problems(desk, "q") == [(name, cause)]


def test_not_a_member_here_or_there(desk, start):
    start("g")
    desk.ok("consortium remove q")
    desk.hand_out("g")
    assert problems(desk, "q") == [("g", "rejected")]
    desk.hand_out("q")
    assert problems(desk, "q") == [("q", "not-a-member")]


def test_a_peer_with_a_newer_key(desk, start):
    desk.ok("renew --config g")
    desk.ok("consortium add g/g.card.json --replace")
    desk.hand_out("g")
    start("g")
    assert problems(desk, "h") == [("g", "other-key")]


def test_another_file_or_schema(desk, start):
    start("g")
    edit(desk.folder / "g/consortium.json", lambda file: file["policy"].update(epsilon=9))
    assert problems(desk, "h") == [("g", "other-consortium")]
    edit(desk.folder / "g/consortium.json", lambda file: file["agreed_schema"]["features"][0].update(scale=2))
    assert problems(desk, "h") == [("g", "other-schema")]


@pytest.mark.parametrize(("field", "cause"), [("protocol", "other-protocol"), ("clock", "clock")])
def test_another_protocol_or_time(desk, start, monkeypatch, field, cause):
    def hello(*arguments, honest=messages.hello, **more):
        reply = honest(*arguments, **more)
        setattr(reply, field, int(time.time()) - 300)
        return reply

    monkeypatch.setattr(messages, "hello", hello)
    start("g")
    assert problems(desk, "h") == [("g", cause)]


def test_faults_in_a_partys_own_files(desk, start):
    start("g")
    home = desk.folder / "h"
    (home / "identity.pem").chmod(0o644)
    (home / "state/answerer.sqlite").unlink()
    shutil.rmtree(home / "teachers")
    assert [cause for _, cause in problems(desk, "h")] == ["key-readable", "ledger", "teachers"]
    assert "chmod 600" in desk.error("status --config h")
    (home / "identity.pem").unlink()
    (home / "consortium.json").unlink()
    assert [cause for _, cause in problems(desk, "h")] == ["key", "ledger", "no-consortium"]


def test_no_allowance_left_and_then_no_budget(desk, start):
    consortium = Config.load(desk.folder / "g").load_consortium()
    desk.charge("one", allowed := consortium.allowance_of("q").rho)
    start("g")
    start("h")
    assert ("budget", "no-budget") in problems(desk, "q") and not problems(desk, "g")
    assert desk.ok("status --config q")["allowance_spent"] == pytest.approx(2)
    desk.charge("two", (consortium.policy.budget.rho - allowed) * 0.999, "other")
    assert problems(desk, "g") == [("budget", "no-budget")] and desk.run("doctor --config g")[0] == 3


def test_a_guardians_ledger_that_is_behind(desk, start):
    with closing(AnswererLedger(desk.folder / "h/state/answerer.sqlite")) as ledger:
        ledger.commit(Charge("lost", "q", 0.1, ("h",), 1))
    start("g")
    assert problems(desk, "h") == [("g", "ledger-behind")]
    start("h")
    assert until(lambda: problems(desk, "g")) == problems(desk, "q") == [("g", "ledger-behind")]
