"""Calls to one other party, over mutual TLS with its certificate pinned."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
from google.protobuf.message import Message

from capc.errors import CapcError, PeerFailed
from capc.mpc.channel import Channel
from capc.net import wire
from capc.net.consortium import Member
from capc.net.identity import TLS_NAME, Identity
from capc.net.v1 import capc_pb2 as pb


class Peer:
    def __init__(self, identity: Identity, member: Member, service: str) -> None:
        self.name = member.name
        credentials = grpc.ssl_channel_credentials(
            member.certificate.encode(), identity.key_pem, identity.certificate.encode()
        )
        options = [*wire.OPTIONS, ("grpc.ssl_target_name_override", TLS_NAME)]
        self._channel = grpc.aio.secure_channel(str(member.address), credentials, options)
        self._methods = {
            method.name: getattr(self._channel, wire.kind_of(method))(
                f"/{method.containing_service.full_name}/{method.name}",
                request_serializer=wire.codec(method.input_type)[0],
                response_deserializer=wire.codec(method.output_type)[1],
            )
            for method in pb.DESCRIPTOR.services_by_name[service].methods
        }

    async def call(self, method: str, request: Message | None = None, *, round_id: str = "") -> Any:
        try:
            return await self._methods[method](request or pb.Empty(), metadata=((wire.ROUND, round_id),))
        except grpc.aio.AioRpcError as error:
            raise _translate(self.name, error) from None

    @asynccontextmanager
    async def stream(self, method: str, round_id: str, chunk: int = 0) -> AsyncIterator[Channel]:
        """A call that carries frames. Leaving the block waits until the peer has accepted all of them."""
        start = self._methods[method]
        writes = isinstance(start, grpc.aio.StreamStreamMultiCallable | grpc.aio.StreamUnaryMultiCallable)
        call = start(
            *([] if writes else [pb.Empty()]), metadata=((wire.ROUND, round_id), (wire.CHUNK, str(chunk)))
        )
        channel = _ClientChannel(self.name, call)
        try:
            yield channel
            await channel.finish()
            if writes and not call.done():
                await call.done_writing()
            if hasattr(call, "read") and await channel.read_frame() is not None:
                raise PeerFailed(f"{self.name} sent more than the protocol allows")
            await channel.check_status()
        except grpc.aio.AioRpcError as error:
            raise _translate(self.name, error) from None
        finally:
            channel.abandon()
            call.cancel()

    async def close(self) -> None:
        await self._channel.close()


class _ClientChannel(Channel):
    def __init__(self, peer: str, call: Any) -> None:
        super().__init__()
        self._peer, self._call = peer, call

    async def write_frame(self, parts: list[memoryview]) -> None:
        try:
            await self._call.write(wire.encode_frame(parts))
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await self.check_status()
            raise PeerFailed(f"{self._peer} ended a stream early") from None

    async def read_frame(self) -> memoryview | None:
        try:
            message = await self._call.read()
        except grpc.aio.AioRpcError as error:
            raise _translate(self._peer, error) from None
        return None if message is grpc.aio.EOF else wire.decode_frame(message)

    async def check_status(self) -> None:
        call = self._call
        if (code := await call.code()) != grpc.StatusCode.OK:
            failure = grpc.aio.AioRpcError(
                code, grpc.aio.Metadata(), await call.trailing_metadata(), await call.details()
            )
            raise _translate(self._peer, failure)


def _translate(peer: str, error: grpc.aio.AioRpcError) -> CapcError:
    metadata: Any = error.trailing_metadata() or ()
    kind = wire.ERRORS.get(dict(tuple(metadata)).get(wire.ERROR, ""))
    if kind is None:
        return PeerFailed(f"{peer} has stopped, or cannot be reached ({error.code().name})")
    # The words are another party's: keep terminal control codes out.
    reason = "".join(filter(str.isprintable, (error.details() or "")[:1000]))
    return kind(f"{peer} says: {reason}")
