"""Test hosts: network namespaces on a bridge that has no way out, and the processes that run on them."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    "OMP_NUM_THREADS": "1",
    "LANG": "C.UTF-8",
    "COLUMNS": "200",
}


def until(condition, what, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, f"waited in vain for {what() if callable(what) else what}"
        time.sleep(0.02)


class Process:
    """A command in a process group of its own, with its output in files."""

    def __init__(self, command, folder, environment=None):
        self.command = command
        self._out, self._err = (Path(folder) / f".{secrets.token_hex(4)}.{end}" for end in ("out", "err"))
        with self._out.open("w") as out, self._err.open("w") as err:
            self.popen = subprocess.Popen(
                command,
                cwd=folder,
                env=ENVIRONMENT | (environment or {}),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    @property
    def log(self):
        return f"{self.command}\n{self._out.read_text()}{self._err.read_text()}"

    def await_serving(self):
        until(lambda: '"serving"' in self.log or self.popen.poll() is not None, lambda: self.log)
        assert self.popen.poll() is None, self.log

    def finish(self, status=0):
        try:
            self.popen.wait(200)
        finally:
            self.kill()
        assert self.popen.returncode == status, self.log
        return self._out.read_text()

    def stop(self):
        self.popen.terminate()
        self.finish()

    def kill(self):
        if self.popen.poll() is None:
            os.killpg(self.popen.pid, signal.SIGKILL)
            self.popen.wait()


class Network(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.addresses = {}
        self._prefix = f"capc-{secrets.token_hex(4)}-"

    def add(self, host):
        if not self.addresses:
            self._namespace("switch")
            self._ip("switch", "link add lan up type bridge")
        self._namespace(host)
        address = self.addresses[host] = f"192.0.2.{len(self.addresses) + 1}"
        self._ip("switch", f"link add name {host} type veth peer name eth0 netns {self._prefix}{host}")
        self._ip("switch", f"link set dev {host} master lan up")
        self._ip(host, f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up")

    def start(self, host, *command, folder=None):
        process = Process(["ip", "netns", "exec", self._prefix + host, *command], folder or self.folder)
        self.callback(process.kill)
        return process

    def drop_inbound(self, host):
        self._filter(host, "policy drop; iif lo accept; ct state established,related accept")

    def lose(self, host, percent):
        self._filter(host, f"iif eth0 numgen random mod 100 < {percent} drop")

    def delay(self, host, milliseconds):
        """In each direction. Not every kernel has netem, so the link goes through wirefilter."""
        near, far, hub = f"a-{host}", f"b-{host}", self.folder / f"hub-{host}"
        self._ip(
            "switch",
            f"tuntap add {near} mode tap",
            f"tuntap add {far} mode tap",
            f"link add name c-{host} up type bridge",
            f"link set dev {host} master c-{host}",
            f"link set dev {near} master c-{host} up",
            f"link set dev {far} master lan up",
        )
        # Both end when their input does.
        switch = self.start("switch", "sh", "-c", f"sleep 600 | vde_switch --hub --tap {near} --sock {hub}")
        until((hub / "ctl").exists, lambda: switch.log)
        self.start("switch", "sh", "-c", f"sleep 600 | wirefilter -v {hub}:tap://{far} -d {milliseconds}")

    def _filter(self, host, rules):
        table = f"table inet test {{ chain in {{ type filter hook input priority 0; {rules}; }}; }}"
        self.start(host, "nft", table).finish()

    def _namespace(self, host):
        subprocess.run(["ip", "netns", "add", self._prefix + host], check=True)
        self.callback(subprocess.run, ["ip", "netns", "delete", self._prefix + host], check=True)

    def _ip(self, host, *commands):
        for command in commands:
            subprocess.run(["ip", "-n", self._prefix + host, *command.split()], check=True)


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in held]


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {', '.join(programs)}")
