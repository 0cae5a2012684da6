import json
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from party.desk import Desk, free_address, until

import capc
from capc.net.identity import TLS_NAME
from capc.party.config import Config
from capc.party.service.pausing import switch
from capc.roles.querier import Querier


def serving(channel, service=""):
    with channel:
        reply = HealthStub(channel).Check(HealthCheckRequest(service=service), timeout=5)
    return reply.status == HealthCheckResponse.SERVING


def dial(desk):
    config = Config.load(desk.folder / "q")
    consortium = config.load_consortium()
    key, guardian = config.load_identity(consortium), consortium.guardian
    trust = grpc.ssl_channel_credentials(guardian.certificate.encode(), key.key_pem, key.certificate.encode())
    options = [("grpc.ssl_target_name_override", TLS_NAME), ("grpc.enable_http_proxy", 0)]
    return grpc.secure_channel(guardian.address, trust, options)


def ask(desk):
    with capc.connect(desk.folder / "q/party.toml") as consortium:
        return consortium.ask(np.random.default_rng().normal(size=(2, 2)), capc.Binary(sigma=30.0))


def test_a_key_that_others_can_read_is_refused(tmp_path):
    desk = Desk(tmp_path)
    (tmp_path / "g/identity.pem").chmod(0o604)
    assert "chmod 600" in desk.error("guard --config g")


def test_a_pause_and_new_teachers_reach_a_vote_that_is_handed_over(tmp_path, monkeypatch):
    desk, release = Desk(tmp_path), Querier._release
    changes = [lambda: desk.teach(4), lambda: switch(tmp_path / "h", None, paused=True)]

    def change_first(*arguments):
        changes.pop(0)()
        return release(*arguments)

    monkeypatch.setattr(Querier, "_release", change_first)
    with desk.running("g"), desk.running("h"):
        for words in ("teachers were replaced", "is paused"):
            with pytest.raises(capc.Refused, match=f"h took its vote back.*{words}"):
                ask(desk)
        assert desk.ok("status --config g")["spent"] == {"h": 0}


def test_a_librarys_traceback_stays_out_of_the_log_but_for_its_type():
    script = """
import contextlib, traceback
from capc.party.service import logs
logs.start("g")
with contextlib.redirect_stderr(logs.Stray()):
    try:
        raise KeyError("se" + "cret")
    except KeyError:
        traceback.print_exc()
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "secret" not in printed
    assert {json.loads(line)["exception"] for line in printed.splitlines()} == {"KeyError"}


def test_backups_at_every_service_refund_nothing_that_a_querier_holds(tmp_path):
    desk = Desk(tmp_path)
    for name in "gh":
        desk.ok(f"ledger backup {name}.backup --config {name}")
    with desk.running("g"), desk.running("h"):
        ask(desk)
        spent = desk.ok("status --config q")["spent"]
    for name, role in (("g", "guardian"), ("h", "answerer")):
        for file in (tmp_path / name / "state").glob(f"{role}.*"):
            shutil.rmtree(file) if file.is_dir() else file.unlink()
        desk.ok(f"ledger recover --from {name}.backup --config {name}")
    with desk.running("g"), desk.running("h"):
        until(lambda: "waits for q;" in (desk.ok("status --config h")["behind"] or ""))
        status = desk.ok("status --config q")
        assert status["spent"] == spent != {"h": 0} and "that q holds" in status["behind"]
        desk.ok("ledger recover --config g")
        until(lambda: desk.ok("ledger --config h")["spent"] == spent)
        ask(desk)


def test_the_life_of_two_services(tmp_path):
    """One story, since each start of a service costs a second or two."""
    desk, health, metrics = Desk(tmp_path), free_address(), free_address()
    desk.configure("h", f'health = "{health}"\nmetrics = "{metrics}"')

    def ready(service="ready"):
        return serving(grpc.insecure_channel(health, [("grpc.enable_http_proxy", 0)]), service)

    with desk.running("h") as answerer:
        with desk.running("g") as guardian:
            assert ready() and serving(dial(desk))
            assert "stop it first" in desk.error("serve --config h")
            assert desk.ok("status --config h")["running"]
            ask(desk)
            for process in (answerer, guardian):
                if (maps := Path(f"/proc/{process.pid}/maps")).exists():
                    assert "/torch/" not in maps.read_text() and "/pandas/" not in maps.read_text()

            desk.ok("pause q --config h")
            with pytest.raises(capc.CapcError, match="refuses q"):
                ask(desk)
            desk.ok("resume q --config h")
            desk.ok("pause --config h")
            until(lambda: not ready())
            assert ready("")
            desk.ok("resume --config h")

            (tmp_path / "h/teachers/torn.safetensors").write_text("half a copy")
            desk.logged("h", "teachers kept")
            (tmp_path / "h/teachers/torn.safetensors").unlink()
            (tmp_path / "h/teachers/teachers.safetensors").unlink()
            with pytest.raises(capc.Refused, match="replaced or removed"):
                ask(desk)
            desk.teach(5)
            assert ask(desk).teachers == desk.logged("h", "teachers read")["teachers"] == 5

            for name in "ghq":
                desk.ok(f"renew --config {name}")
                desk.ok(f"consortium add {name}/{name}.card.json --replace")
            ask(desk)
            desk.hand_out()
            for name in "gh":
                until(lambda name=name: [line["event"] for line in desk.log(name)].count("serving") == 2)
            ask(desk)

            spent = desk.ok("status --config g")["spent"]
            assert spent["h"] > 0 and desk.ok("ledger --config h")["spent"] == spent
            guardian.terminate()
            assert guardian.wait(10) == 0 and desk.log("g")[-1]["event"] == "stopped"

        (tmp_path / "g/state/guardian.sqlite").unlink()
        assert desk.ok("ledger recover --config g")["ledgers"][0]["awaited"] == ["h"]
        with desk.running("g"):
            until(lambda: not desk.ok("status --config g")["behind"])
            assert desk.ok("status --config g")["spent"] == spent

        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{metrics}/metrics") as page:
            text = page.read().decode()
        assert 'capc_calls_total{caller="q",method="Finish",outcome="ok"} 4.0' in text
        assert f'capc_epsilon_spent{{answerer="h"}} {spent["h"]}' in text
        answerer.terminate()
        assert answerer.wait(10) == 0 and not answerer.stdout.read()
    assert all({"time", "level", "party", "event"} <= line.keys() for line in desk.log("h"))
