"""Runs a chosen version of capc in processes of its own, with this environment's dependencies.

This file is also the program of those processes, so it imports capc only once it knows which.
"""

import io
import json
import os
import subprocess
import sys
from contextlib import chdir, contextmanager, nullcontext, redirect_stdout
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[2]
# CI runs as root in a checkout that another user owns, which git would otherwise refuse to read.
GIT = ("git", "-c", f"safe.directory={ROOT}", "-C", ROOT)


def in_history(commit):
    try:
        return subprocess.run([*GIT, "cat-file", "-e", commit], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def build(commit, home):
    """Unpack a commit into `home`, and compile its own kernels there."""
    archive = subprocess.check_output([*GIT, "archive", commit])
    subprocess.run(["tar", "-x"], input=archive, cwd=home, check=True)
    subprocess.run([sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"], cwd=home, check=True)
    return home


class Version:
    """The capc in `home`. One process runs all its commands, since imports are most of their cost."""

    def __init__(self, home):
        self.home = home.resolve()
        self._process = self._start(stdin=subprocess.PIPE)

    def _start(self, *arguments, **options):
        environment = os.environ | {"PYTHONPATH": str(self.home), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-P", __file__, *arguments]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, **options)

    def _reply(self, process):
        line = process.stdout.readline()
        assert line, f"the capc in {self.home} crashed; see its stderr"
        reply = json.loads(line)
        # An editable install would quietly supply today's module for any that `home` lacks.
        assert reply["modules"] and all(Path(m).is_relative_to(self.home / "capc") for m in reply["modules"])
        return reply["result"]

    def _call(self, folder, **request):
        print(json.dumps({"folder": str(folder), **request}), file=self._process.stdin, flush=True)
        return self._reply(self._process)

    def run(self, folder, line, failing=None):
        """The exit status and the JSON of a command, in which the function named `failing` raises."""
        return self._call(folder, line=f"{line} --json", failing=failing)

    def ok(self, folder, line):
        status, shown = self.run(folder, line)
        assert status == 0, (line, shown)
        return shown

    def evaluate(self, folder, expression):
        """The value of an expression that may use `capc` and `numpy`."""
        return self._call(folder, expression=expression)

    @contextmanager
    def serving(self, folder, command, name):
        """Start a service, and give a function that waits until it listens."""

        def wait():
            self._reply(process)
            assert json.loads(process.stdout.readline()).get("name") == name

        with self._start(command, "--config", name, "--json", cwd=folder) as process:
            try:
                yield wait
            finally:
                process.kill()

    def close(self):
        with self._process:
            self._process.kill()


def _send(result):
    loaded = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "capc"]
    files = [module.__file__ for module in loaded if getattr(module, "__file__", None)]
    print(json.dumps({"result": result, "modules": files}), flush=True)


def _command(line, failing):
    from capc import Refused, cli

    fault = patch(failing, side_effect=Refused("cut off")) if failing else nullcontext()
    with patch.object(sys, "argv", ["capc", *line.split()]), redirect_stdout(io.StringIO()) as out, fault:
        try:
            cli.main()
        except SystemExit as ended:
            return ended.code, json.loads(out.getvalue())


def _main():
    from capc import cli

    if sys.argv[1:]:
        import_module("capc.mpc.kernels._compiled")
        _send(None)
        cli.main()
    for request in map(json.loads, sys.stdin):
        with chdir(request.pop("folder")):
            if "expression" in request:
                _send(eval(request["expression"], {name: import_module(name) for name in ("capc", "numpy")}))
            else:
                _send(_command(**request))


if __name__ == "__main__":
    _main()
