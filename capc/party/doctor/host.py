"""What a party needs of its own host: a disk that takes writes, its ports, and settings that can be used."""

import os
import shutil
import socket
import stat
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from capc.errors import InputError
from capc.mechanisms.base import KNOWN
from capc.net.consortium import Consortium
from capc.net.proxy import Proxy
from capc.party import ledgers
from capc.party.config import Config
from capc.party.doctor.readiness import Diagnosis, behind, fine, from_error
from capc.privacy.ledger import GuardianLedger
from capc.privacy.ledger.base import ROOM

_LOW_ROOM = 100 << 20
_LOCK_SECONDS = 3


def ledger(config: Config, kind: ledgers.Kind) -> Iterator[Diagnosis]:
    try:
        with closing(ledgers.opened(config, kind)) as opened:
            if not opened.unwritable():
                opened.check_unlocked(_LOCK_SECONDS)
            if isinstance(opened, GuardianLedger) and opened.behind:
                yield behind(config.name, opened.behind)
            else:
                yield fine("ledger", f"the {ledgers.title(kind).removesuffix(' ledger')} is sound")
    except InputError as error:
        yield from_error(error, "ledger", "ledger")


def state(config: Config) -> Iterator[Diagnosis]:
    """Every step of a round writes there. A missing folder is reported with the ledgers."""
    folder = config.path(config.state)
    if not folder.is_dir():
        return
    files = [ledgers.path_of(config, kind) for kind in ledgers.chosen(config, None)]
    written = [folder, *(Path(f"{file}{ending}") for file in files for ending in ("", ".keys"))]
    try:
        # The mode too, since root may be checking for the service's user.
        closed = [each for each in filter(Path.exists, written) if not _writable(each)]
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(bytes(ROOM))
            trial.flush()
            os.fsync(trial.fileno())
    except OSError as error:
        fix = "free some space, or make the folder writable for the user that runs capc"
        yield Diagnosis("state", "state", f"{folder} takes no writes: {error.strerror}", fix)
        return
    strangers = [each for each in filter(Path.exists, written) if each.stat().st_uid != folder.stat().st_uid]
    if closed:
        fix = f"run `chmod u+w {closed[0]}`, and check that it belongs to the user that runs capc"
        yield Diagnosis("state", "state", f"{closed[0]} is read-only", fix)
    elif strangers and folder.stat().st_uid:
        message = f"{strangers[0]} belongs to another user than its folder does"
        yield Diagnosis(
            "state", "state", message, "give both to the user that runs capc, by `chown`", "warning"
        )
    elif (free := shutil.disk_usage(folder).free) < _LOW_ROOM:
        message = f"only {free / 1e6:.0f} MB are free on the disk of {folder}"
        yield Diagnosis(
            "state", "state", message, "free some space: a full disk stops every round", "warning"
        )
    else:
        yield fine("state", f"it takes writes, and {free / 1e9:,.1f} GB are free")


def _writable(path: Path) -> bool:
    return os.access(path, os.W_OK) and bool(path.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP))


def relay_socket(config: Config, consortium: Consortium) -> Diagnosis | None:
    """Both ends of the guardian's relay are a Unix socket in the temporary folder."""
    relayed = {member.name for member in consortium.having("answerer") if not member.address}
    if not (config.name in relayed or (relayed and "querier" in config.roles)):
        return None
    try:
        with tempfile.TemporaryDirectory(prefix="capc-") as folder, socket.socket(socket.AF_UNIX) as trial:
            trial.bind(f"{folder}/socket")
    except OSError as error:
        message = f"the relay needs a socket in the temporary folder: {error.strerror or error}"
        return Diagnosis("host", "temporary", message, "set TMPDIR to a writable folder with a short path")
    return None


def ports(config: Config) -> Iterator[Diagnosis]:
    """Those that a service which is not running would have to take."""
    for setting, address in {
        "listen": config.bind,
        "health": config.health,
        "metrics": config.metrics,
    }.items():
        if address:
            host, _, port = address.rpartition(":")
            # gRPC takes [::] for every interface, also on a host without IPv6.
            host = "" if host == "[::]" else host.strip("[]")
            try:
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                socket.create_server((host, int(port)), family=family).close()
            except (OSError, UnicodeError) as error:
                number = getattr(error, "errno", None) or 0
                why = os.strerror(number) if number > 0 else "the name does not resolve"
                fix = f"free the port, or set `{setting}` to an address of this host"
                yield Diagnosis("host", "port", f"the service cannot listen on {address}: {why}", fix)


def settings(config: Config, file: Path, consortium: Consortium) -> Iterator[Diagnosis]:
    try:
        config.load_mechanisms()
    except InputError as error:
        yield Diagnosis("mechanisms", "mechanisms", str(error), f"mend it, or correct `mechanisms` in {file}")
    else:
        if unknown := sorted({*(consortium.policy.mechanisms or ()), *consortium.policy.trusting} - {*KNOWN}):
            message = f"the policy names {', '.join(unknown)}, which this party does not know"
            fix = f"get the file that defines it, and list it under `mechanisms` in {file}"
            usable = any(name in KNOWN for name in consortium.policy.mechanisms or KNOWN)
            yield Diagnosis("mechanisms", "mechanisms", message, fix, "warning" if usable else "problem")
    if config.data:
        from capc.data.site_map import SiteMap

        try:
            SiteMap.parse(config.data)
        except InputError as error:
            # An answerer reads it only to train.
            asks = "querier" in config.roles
            yield Diagnosis("data", "data", str(error), f"mend {file}", "problem" if asks else "warning")
    if config.proxy and Proxy.parse(config.proxy).authorization and file.stat().st_mode & stat.S_IROTH:
        message = f"every user of this host can read the proxy's password in {file}"
        yield Diagnosis("proxy", "proxy", message, f"run `chmod 600 {file}`", "warning")
