"""Sites that dial out only through an HTTP proxy."""

import base64
import json

import numpy as np
import pytest
from links import HttpProxy
from party.desk import Desk, free_address, until

import capc
from capc.net import loop
from capc.net.proxy import Proxy
from capc.party.config import Config
from capc.party.doctor import handshake

LOGIN = "site\\anne:s3cr@t/#ö"
SECRETS = ("s3cr", base64.b64encode(LOGIN.encode()).decode()[:24])


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """Nothing listens at the guardian's address in the file, and only the proxy knows better."""
    monkeypatch.setattr(handshake, "TIMEOUT", 2)
    desk = Desk(tmp_path)
    desk.public, real = Config.load(tmp_path / "g").address, free_address()
    desk.configure("g", f'listen = "{real}"')
    desk.proxy = HttpProxy({desk.public: real}, LOGIN)
    desk.at = loop.run(desk.proxy.start())
    yield desk
    loop.run(desk.proxy.aclose())


def use(desk, name, proxy):
    path = desk.folder / name / "party.toml"
    kept = (line for line in path.read_text().splitlines(keepends=True) if not line.startswith("proxy"))
    path.write_text(f"proxy = {json.dumps(proxy)}\n{''.join(kept)}")


def test_every_connection_goes_through_it_and_its_password_into_no_log(desk, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    monkeypatch.setenv("GRPC_VERBOSITY", "DEBUG")
    desk.ok("consortium policy --sums")
    desk.hand_out()
    for name in "hq":
        use(desk, name, f"http://{LOGIN}@{desk.at}")
    # The answerer comes first, so that gRPC has failed connections to log.
    with desk.running("h"):
        until(lambda: len(desk.proxy.asked) > 1)
        with desk.running("g"):
            until(lambda: desk.run("doctor --config q")[0] == 0)
            shown = [
                desk.ok(f"{command} --config {name}") for command in ("status", "doctor") for name in "hq"
            ]
            assert shown[1]["problem"] is None and desk.ok("fetch --config q")
            with capc.connect(desk.folder / "q") as connection:
                assert connection.ask(np.ones((2, 2)), capc.Binary(7.0)).voters == ("h",)
    assert set(desk.proxy.asked) == {desk.public} and desk.proxy.carried > 1e5
    assert [c["state"] for c in shown[3]["checks"] if c["cause"] == "proxy"] == ["warning"]
    config = Config.load(desk.folder / "h")
    written = (
        f"{shown} {(desk.folder / 'h.log').read_text()} {config!r} {config} {Proxy.parse(config.proxy)!r}"
    )
    assert not any(secret in written for secret in SECRETS)


def test_doctor_says_what_is_wrong_with_it(desk):
    def diagnosis(proxy):
        use(desk, "q", proxy)
        status, shown = desk.run("doctor --config q")
        assert status == 4 and not any(secret in str(shown) for secret in SECRETS)
        return shown["error"]

    assert "the proxy cannot be reached: nothing listens" in diagnosis(f"{LOGIN}@{free_address()}")
    assert "another user or password" in diagnosis(f"http://anne:s3cr@{desk.at}")
    assert f"through the proxy at {desk.at}" in desk.ok("status --config q")["problem"]
    assert f"cannot reach {desk.public} (502)" in diagnosis(f"http://{LOGIN}@{desk.at}/")
    desk.proxy.hosts.clear()
    assert "allow CONNECT" in diagnosis(f"http://{LOGIN}@{desk.at}")


@pytest.mark.parametrize(
    "url",
    [
        "https://a:s3cr@proxy:1",
        "socks5://a:s3cr@p:1",
        "a:s3cr",
        "http://a:s3cr@proxy",
        "a:s3cr@[p:1",
        "a:s3cr@p:1/x",
        "",
    ],
)
def test_a_mistyped_one_is_refused_without_being_quoted(url, tmp_path):
    (tmp_path / "party.toml").write_text(f'name = "q"\nroles = ["querier"]\nproxy = "{url}"')
    with pytest.raises(capc.InputError, match="http://HOST:PORT") as refusal:
        Config.load(tmp_path)
    assert "s3cr" not in str(refusal.value)


def test_a_password_may_be_percent_encoded_and_a_host_ipv6():
    proxy = Proxy.parse(" HTTP://anne:p%40ss@[::1]:3128/")
    assert (str(proxy), proxy.headers) == ("[::1]:3128", {"Proxy-Authorization": "Basic YW5uZTpwQHNz"})
