"""An HTTP proxy through which a party dials out, by CONNECT. TLS runs inside, so it sees only addresses."""

import base64
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote_to_bytes, urlsplit

from capc.errors import InputError

_FORM = 'write it as "http://HOST:PORT", or as "http://USER:PASSWORD@HOST:PORT"'


@dataclass(frozen=True)
class Proxy:
    host: str
    port: int
    authorization: str | None = field(default=None, repr=False)
    """The value of the Proxy-Authorization header."""

    @classmethod
    def parse(cls, url: str) -> Self:
        """No error quotes any of `url`: in a mistyped one, any part may be the password."""
        scheme, marked, rest = url.strip().partition("://")
        if marked and scheme.lower() != "http":
            raise InputError(f"only a plain HTTP proxy is supported, and TLS runs inside it; {_FORM}")
        # Split by hand, since people paste passwords that hold a / or a #.
        login, _, address = (rest if marked else scheme).rpartition("@")
        try:
            parts = urlsplit(f"//{address.removesuffix('/')}")
            host, port = parts.hostname, parts.port
        except ValueError:
            host = port = None
        if not (host and port and host.isascii()) or " " in host or any(parts[2:]):
            raise InputError(f"it needs a host and a port, and nothing after them; {_FORM}")
        credentials = unquote_to_bytes(login if ":" in login else f"{login}:")
        return cls(host, port, f"Basic {base64.b64encode(credentials).decode()}" if login else None)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def headers(self) -> dict[str, str]:
        return {"Proxy-Authorization": self.authorization} if self.authorization else {}

    def options(self, address: str) -> list[tuple[str, str]]:
        """For a gRPC channel whose target is the proxy, and that is to reach `address`.

        `grpc.http_proxy` sets the same two, but gives way to $no_proxy, and fails on an @ in a password.
        """
        headers = [("grpc.http_connect_headers", f"{name}:{value}") for name, value in self.headers.items()]
        return [("grpc.http_connect_server", address), *headers]


def checked(url: str) -> str:
    Proxy.parse(url)
    return url
