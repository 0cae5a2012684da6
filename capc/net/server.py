"""Serve a role over mutual TLS. Every call is authorised here, and no exception's text leaves but ours."""

import logging
import traceback
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import grpc

from capc.errors import BudgetExceeded, CapcError, InputError, PeerFailed, ProtocolError, Refused
from capc.mpc.channel import Channel
from capc.net import wire
from capc.net.consortium import Consortium, Member, Role
from capc.net.identity import Identity
from capc.net.v1 import capc_pb2 as pb

log = logging.getLogger("capc")

_CODES = {
    BudgetExceeded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Refused: grpc.StatusCode.PERMISSION_DENIED,
    InputError: grpc.StatusCode.INVALID_ARGUMENT,
    ProtocolError: grpc.StatusCode.FAILED_PRECONDITION,
}


@dataclass(frozen=True, repr=False)
class Call:
    caller: Member
    round_id: str
    chunk: int
    request: Any
    channel: Channel
    """For the calls that carry frames."""


Handler = Callable[[Call], Awaitable[Any]]
Routes = Mapping[str, tuple[Role | None, Handler]]
"""For each method, the role that may call it (None for any member), and what answers it."""


async def serve(
    service: str, routes: Routes, identity: Identity, consortium: Consortium, address: str
) -> tuple[grpc.aio.Server, int]:
    """Start listening. Gives the server and its port."""
    descriptor = pb.DESCRIPTOR.services_by_name[service]
    handlers = {
        method.name: getattr(grpc, f"{wire.kind_of(method)}_rpc_method_handler")(
            _guarded(consortium, *routes[method.name]),
            request_deserializer=wire.codec(method.input_type)[1],
            response_serializer=wire.codec(method.output_type)[0],
        )
        for method in descriptor.methods
    }
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(descriptor.full_name, handlers)], options=wire.OPTIONS
    )
    credentials = grpc.ssl_server_credentials(
        [(identity.key_pem, identity.certificate.encode())],
        "".join(member.certificate for member in consortium.members).encode(),
        require_client_auth=True,
    )
    port = server.add_secure_port(address, credentials)
    await server.start()
    return server, port


def _guarded(
    consortium: Consortium, role: Role | None, handler: Handler
) -> Callable[[Any, Any], Awaitable[Any]]:
    async def handle(request: Any, context: Any) -> Any:
        channel = _ServerChannel(context)
        try:
            caller = consortium.holder_of(context.auth_context()["x509_pem_cert"][0].decode())
            if caller is None or (role and role not in caller.roles):
                raise Refused(f"only the consortium's {role or 'member'}s may make this call")
            metadata = dict(context.invocation_metadata())
            chunk = metadata.get(wire.CHUNK, "0")
            if not (chunk.isdecimal() and len(chunk) < 10):
                raise ProtocolError("a chunk's number is malformed")
            return await handler(Call(caller, metadata.get(wire.ROUND, ""), int(chunk), request, channel))
        except CapcError as error:
            failure = error
        except Exception as error:
            # The exception's own text might quote a secret. Its type and place cannot.
            place = traceback.extract_tb(error.__traceback__)[-1]
            log.error("%s at %s:%s", type(error).__name__, place.filename, place.lineno)
            failure = PeerFailed("an internal error; see this party's log")
        finally:
            channel.abandon()
        code = _CODES.get(type(failure), grpc.StatusCode.ABORTED)
        await context.abort(code, str(failure), ((wire.ERROR, type(failure).__name__),))

    return handle


class _ServerChannel(Channel):
    def __init__(self, context: Any) -> None:
        super().__init__()
        self._context = context

    async def write_frame(self, parts: list[memoryview]) -> None:
        try:
            await self._context.write(wire.encode_frame(parts))
        except grpc.aio.BaseError:
            raise PeerFailed("the caller has gone") from None

    async def read_frame(self) -> memoryview | None:
        message = await self._context.read()
        return None if message is grpc.aio.EOF else wire.decode_frame(message)
