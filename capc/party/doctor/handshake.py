"""Make the handshake with a peer, and when that fails, find out why.

gRPC's errors do not tell a closed port from a rejected certificate, so the peer is also tried below gRPC.
"""

import asyncio
import http.client
import re
import socket
import ssl
import time
from dataclasses import dataclass, field

from capc.errors import CapcError, PeerFailed
from capc.net import wire
from capc.net.consortium import Consortium, Member
from capc.net.directory import Directory
from capc.net.proxy import Proxy
from capc.net.v1 import capc_pb2 as pb
from capc.party.doctor import readiness
from capc.party.doctor.readiness import Diagnosis

_SKEW = 60
_SAME_FILE = "compare `capc consortium show` on both hosts, and copy the newer file over the older"
TIMEOUT = 5


@dataclass(frozen=True)
class Handshake:
    reply: pb.HelloReply | None = None
    findings: list[Diagnosis] = field(default_factory=list)


async def shake_hands(directory: Directory, consortium: Consortium, member: Member) -> Handshake:
    name = member.name
    if member.address and (finding := await asyncio.to_thread(_check_certificate, member, directory.proxy)):
        return Handshake(None, [finding])
    try:
        peer = directory.guardian() if "guardian" in member.roles else await directory.answerer(name)
        sent = time.time()
        reply = await peer.call("Hello")
    except CapcError as error:
        return Handshake(None, [_failure(member, error)])
    return Handshake(reply, _compare(name, reply, consortium, sent, time.time()))


def _check_certificate(member: Member, proxy: Proxy | None) -> Diagnosis | None:
    address = str(member.address)
    name, command = member.name, "guard" if "guardian" in member.roles else "serve"
    try:
        shown = certificate_at(address, proxy)
    except _ProxyFailed as error:
        return Diagnosis("proxy", "proxy", *error.args)
    except PeerFailed as error:
        fix = f"start `capc {command}` at {name}, and check the address and the firewalls"
        if not (proxy or str(error).startswith("nothing listens")):
            fix += "; if this site dials out through a proxy, set `proxy` in its config"
        return Diagnosis(name, "unreachable", f"{name} cannot be reached: {error}", fix)
    if shown is None:
        fix = f"check the address, that `capc {command}` is not hung, and that no proxy or firewall cuts TLS"
        return Diagnosis(name, "unreachable", f"{address} takes connections, but completes no TLS", fix)
    if shown != member.certificate:
        fix = f"if {name} has renewed, get the new consortium file; else check the address, and any TLS proxy"
        return Diagnosis(name, "other-key", f"{address} shows another key than that of {name}", fix)
    return None


def _failure(member: Member, error: CapcError) -> Diagnosis:
    name = member.name
    if not isinstance(error, PeerFailed):
        return Diagnosis(name, "rejected", str(error), f"check the clock at {name}; {_SAME_FILE}")
    if error.status == "UNIMPLEMENTED":
        return Diagnosis(
            name, "other-protocol", f"{name} speaks another protocol", "install the same release"
        )
    if member.address and error.status == "DEADLINE_EXCEEDED":
        return Diagnosis(name, "unreachable", str(error), f"see the log at {name}, and restart its service")
    if member.address:
        message = f"{name} is up and rejects this party's key: in its file, this party is not a member"
        return Diagnosis(name, "rejected", message, f"{_SAME_FILE}; if they agree, check the clock at {name}")
    fix = f"start `capc serve` at {name}; if it runs, `capc doctor` there will say whether its file is old"
    return Diagnosis(name, "unreachable", f"{name} does not answer through the guardian's relay", fix)


def _compare(
    name: str, reply: pb.HelloReply, consortium: Consortium, sent: float, received: float
) -> list[Diagnosis]:
    found = []
    if reply.protocol != wire.VERSION:
        message = f"{name} speaks protocol version {reply.protocol}, and this party {wire.VERSION}"
        found.append(Diagnosis(name, "other-protocol", message, "install the same release of capc on both"))
    elif reply.schema != consortium.schema_fingerprint:
        message, fix = (
            f"{name} has another schema",
            f"{_SAME_FILE}; `capc consortium compare FILE` says how they differ",
        )
        if consortium.growth_from(reply.schema.hex()):
            message = f"{name} still has the file from before the schema grew"
            fix = "give it the newest consortium file; teachers stay as they are"
        found.append(Diagnosis(name, "other-schema", message, fix))
    elif reply.consortium != consortium.fingerprint:
        theirs, ours = reply.consortium[:16].hex("-", 2), consortium.short_fingerprint
        message = f"{name} has another consortium file: {theirs}, not {ours}"
        found.append(Diagnosis(name, "other-consortium", message, _SAME_FILE))
    if not sent - _SKEW <= reply.clock <= received + _SKEW:
        off = reply.clock - received
        message = f"the clock at {name} is {abs(off):,.0f} s {'ahead of' if off > 0 else 'behind'} this one"
        found.append(Diagnosis(name, "clock", message, "turn on time synchronisation (NTP) on both hosts"))
    if reply.behind:
        found.append(readiness.behind(name, reply.behind[:1000]))
    return found


def _dial(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    try:
        return socket.create_connection((host.strip("[]"), int(port)), TIMEOUT)
    except (socket.gaierror, UnicodeError):
        raise PeerFailed(f"the name {host} does not resolve") from None
    except ConnectionRefusedError:
        raise PeerFailed(f"nothing listens at {address}") from None
    except OSError as error:
        raise PeerFailed(f"{address} does not answer ({error.strerror or 'timed out'})") from None


class _ProxyFailed(PeerFailed):
    """Its arguments are the cause and the fix."""


def _tunnel(address: str, proxy: Proxy) -> socket.socket:
    """Of the proxy's reply only the status is shown, since its words may quote the request."""
    check = "check `proxy` in the config"
    link = http.client.HTTPConnection(proxy.host, proxy.port, TIMEOUT)
    link.set_tunnel(address, headers=proxy.headers)
    try:
        _dial(str(proxy)).close()
    except PeerFailed as error:
        raise _ProxyFailed(f"the proxy cannot be reached: {error}", check) from None
    try:
        link.connect()
    except (OSError, http.client.HTTPException, UnicodeError) as error:
        link.close()
        status = found[1] if (found := re.match(r"Tunnel connection failed: (\d+)", str(error))) else ""
        if isinstance(error, TimeoutError) or status.startswith("5"):
            raise PeerFailed(
                f"the proxy at {proxy} cannot reach {address} ({status or 'timed out'})"
            ) from None
        if status == "407":
            fix = 'give them as proxy = "http://USER:PASSWORD@HOST:PORT"; capc logs in by the Basic scheme'
            raise _ProxyFailed(f"the proxy at {proxy} wants another user or password (407)", fix) from None
        if status:
            fix = f"have it allow CONNECT to {address}; many proxies allow only port 443"
            raise _ProxyFailed(
                f"the proxy at {proxy} refuses to connect to {address} ({status})", fix
            ) from None
        raise _ProxyFailed(f"{proxy} is no HTTP proxy", check) from None
    return link.sock


def certificate_at(address: str, proxy: Proxy | None = None) -> str | None:
    """What the server there shows, or None if it speaks no TLS. Nothing is sent, and nothing trusted."""
    connection = _tunnel(address, proxy) if proxy else _dial(address)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    # In TLS 1.3 a client has the server's certificate before the server misses the client's.
    try:
        with connection, context.wrap_socket(connection) as tls:
            shown = tls.getpeercert(binary_form=True)
    except OSError:
        return None
    return ssl.DER_cert_to_PEM_cert(shown) if shown else None
