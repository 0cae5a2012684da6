"""Look at a peer below gRPC, whose errors do not tell a closed port from a rejected certificate."""

import socket
import ssl

from capc.errors import PeerFailed

SECONDS = 5


def certificate_at(address: str) -> str | None:
    """What the server there shows, or None if it speaks no TLS. Nothing is sent, and nothing trusted."""
    host, _, port = address.rpartition(":")
    try:
        connection = socket.create_connection((host.strip("[]"), int(port)), SECONDS)
    except (socket.gaierror, UnicodeError):
        raise PeerFailed(f"the name {host} does not resolve") from None
    except ConnectionRefusedError:
        raise PeerFailed(f"nothing listens at {address}") from None
    except OSError as error:
        raise PeerFailed(f"{address} does not answer ({error.strerror or 'timed out'})") from None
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
