"""Reads the commands out of docs/deploy.md, and plays the people who carry files between the hosts."""

import re
import shutil

from deploy.hosts import ROOT, Process

HOSPITALS = ("st-anne", "riverside")
SERVICES = ("guardian", *HOSPITALS)
HOSTS = (*SERVICES, "clinic")
NEWCOMER = "lakeside"
TEXT = (ROOT / "docs/deploy.md").read_text(encoding="utf-8")
DEADLINE = 10


def step(heading):
    """Each host's script, in the section whose heading starts so."""
    section = TEXT.split(f"\n## {heading}")[1].split("\n## ")[0]
    return dict(re.findall(r"```sh\n# (?:on|in the) (\S+)\n(.*?)```", section, re.DOTALL))


def shell(script):
    # Bash execs a lone command, so a service gets the signals.
    return ["bash", "-euc", script.strip()]


def run(scripts, top, environment=None):
    processes = [Process(shell(script), top / host, environment) for host, script in scripts.items()]
    try:
        return dict(zip(scripts, [process.finish() for process in processes], strict=True))
    finally:
        for process in processes:
            process.kill()


def hand_out_sample(top):
    (top / "clone").mkdir()
    (top / "clone/examples").symlink_to(ROOT / "examples")
    run(step("Install"), top)
    for host in (*HOSTS, NEWCOMER):
        (top / host).mkdir()
    for file in (top / "clone/sample").iterdir():
        host = file.stem.removesuffix("-2027")
        shutil.copy(file, top / {"public": "guardian", "cases": "clinic"}.get(host, host))


def make_keys(top, dialled=SERVICES, environment=None):
    scripts = step("1.")
    run(
        {h: s if h in dialled else re.sub(r"--address \S+", "", s) for h, s in scripts.items()},
        top,
        environment,
    )
    for host in HOSTS:
        configure(top / host, deadline=DEADLINE)


def assemble(top, environment=None):
    for host in HOSTS[1:]:
        shutil.copy(top / host / f"{host}.card.json", top / "guardian")
    run(step("3."), top, environment)
    for host in HOSTS[1:]:
        shutil.copy(top / "guardian/consortium.json", top / host)


def configure(folder, **settings):
    path = folder / "party.toml"
    path.write_text("".join(f"{key} = {value!r}\n" for key, value in settings.items()) + path.read_text())


def move(top, addresses, hosts=HOSTS):
    """Puts the test's addresses in place of the guide's. They are no part of the fingerprint."""
    for path in (top / host / name for host in hosts for name in ("party.toml", "consortium.json")):
        text = path.read_text()
        for host, address in addresses.items():
            text = text.replace(f"{host}.example.org:7443", address)
        path.write_text(text)
