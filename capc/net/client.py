"""Calls to one other party, over mutual TLS with its certificate pinned."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc
from google.protobuf.message import Message

from capc.errors import CapcError, PeerFailed
from capc.mpc.channel import Channel
from capc.net import wire
from capc.net.consortium import Member
from capc.net.identity import TLS_NAME, Identity, out_of_date
from capc.net.proxy import Proxy
from capc.net.v1 import capc_pb2 as pb

DEADLINE = 60.0
"""How many seconds a peer may stay silent before it counts as failed."""


class Peer:
    def __init__(
        self,
        identity: Identity,
        member: Member,
        service: str,
        *,
        deadline: float = DEADLINE,
        target: str | None = None,
        proxy: Proxy | None = None,
    ) -> None:
        """`target` stands for the member's address. The pinned certificate is the member's all the same."""
        self.name, self._certificate, self._deadline = member.name, member.certificate, deadline
        credentials = grpc.ssl_channel_credentials(
            member.certificate.encode(), identity.key_pem, identity.certificate.encode()
        )
        options = [*wire.OPTIONS, ("grpc.ssl_target_name_override", TLS_NAME)]
        if proxy and not target:
            target, options = f"dns:///{proxy}", [*options, *proxy.options(str(member.address))]
        self._channel = grpc.aio.secure_channel(target or str(member.address), credentials, options)
        self._methods = {
            method.name: getattr(self._channel, wire.kind_of(method))(
                f"/{method.containing_service.full_name}/{method.name}",
                request_serializer=wire.codec(method.input_type)[0],
                response_deserializer=wire.codec(method.output_type)[1],
            )
            for method in pb.DESCRIPTOR.services_by_name[service].methods
        }

    async def ready(self, seconds: float) -> None:
        """Give a peer that is starting, or was down a moment ago, time to come up."""
        if seconds and self._channel.get_state() != grpc.ChannelConnectivity.READY:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._channel.channel_ready(), seconds)

    async def call(
        self, method: str, request: Message | None = None, *, round_id: str = "", patience: float = 1
    ) -> Any:
        """`patience` counts deadlines, for a call that takes long by nature."""
        timeout = self._deadline * patience
        try:
            return await self._method(method)(
                request or pb.Empty(), metadata=_metadata(round_id), timeout=timeout
            )
        except grpc.aio.AioRpcError as error:
            raise _translate(self.name, error) from None

    @asynccontextmanager
    async def stream(
        self, method: str, round_id: str, chunk: int = 0, *, patience: float = 1
    ) -> AsyncIterator[Channel]:
        """A call that carries frames. Leaving the block waits until the peer has accepted all of them."""
        async with self.pipe(method, round_id, chunk, self._deadline * patience) as channel:
            yield channel
            await channel.finish()
            await channel.hang_up()

    @asynccontextmanager
    async def pipe(
        self, method: str, round_id: str = "", chunk: int = 0, deadline: float | None = None
    ) -> AsyncIterator["_ClientChannel"]:
        """The same, but leaving the block cuts it off."""
        start = self._method(method)
        writes = isinstance(start, grpc.aio.StreamStreamMultiCallable | grpc.aio.StreamUnaryMultiCallable)
        try:
            call = start(*([] if writes else [pb.Empty()]), metadata=_metadata(round_id, chunk))
        except grpc.aio.UsageError:
            raise PeerFailed(f"the connection to {self.name} is closed") from None
        channel = _ClientChannel(self.name, call, deadline)
        try:
            yield channel
        finally:
            channel.abandon()
            call.cancel()

    async def close(self) -> None:
        await self._channel.close()

    def _method(self, name: str) -> Any:
        # gRPC checks the dates only as it connects, and then does not say that they were the cause.
        if fault := out_of_date(self._certificate):
            raise PeerFailed(f"{self.name}'s certificate {fault}")
        return self._methods[name]


def _metadata(round_id: str, chunk: int = 0) -> tuple[tuple[str, str], ...]:
    return (wire.PROTOCOL, str(wire.VERSION)), (wire.ROUND, round_id), (wire.CHUNK, str(chunk))


class _ClientChannel(Channel):
    def __init__(self, peer: str, call: Any, deadline: float | None) -> None:
        super().__init__()
        self._peer, self._call, self._deadline, self._late = peer, call, deadline, False

    async def write_frame(self, parts: list[memoryview]) -> None:
        try:
            await self._in_time(self._call.write(wire.encode_frame(parts)))
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await self._check_status()
            raise PeerFailed(f"{self._peer} ended a stream early") from None

    async def read_frame(self) -> memoryview | None:
        try:
            message = await self._in_time(self._call.read())
        except grpc.aio.AioRpcError as error:
            raise _translate(self._peer, error) from None
        return None if message is grpc.aio.EOF else wire.decode_frame(message)

    async def hang_up(self) -> None:
        if hasattr(self._call, "done_writing") and not self._call.done():
            with suppress(grpc.aio.AioRpcError):
                await self._in_time(self._call.done_writing())
        if hasattr(self._call, "read") and await self.read_frame() is not None:
            raise PeerFailed(f"{self._peer} sent more than the protocol allows")
        await self._check_status()

    async def _in_time(self, step: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(self._deadline):
                return await step
        except TimeoutError:
            self._late = True
        except asyncio.CancelledError:
            # gRPC also raises this in a task that nobody cancelled, once the call itself has been.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
        cause = f"was silent for {self._deadline:g} s" if self._late else "was cut off"
        raise PeerFailed(f"{self._peer} {cause}")

    async def _check_status(self) -> None:
        call = self._call
        if (code := await self._in_time(call.code())) != grpc.StatusCode.OK:
            failure = grpc.aio.AioRpcError(
                code, grpc.aio.Metadata(), await call.trailing_metadata(), await call.details()
            )
            raise _translate(self._peer, failure)


def _translate(peer: str, error: grpc.aio.AioRpcError) -> CapcError:
    metadata: Any = error.trailing_metadata() or ()
    kind = wire.ERRORS.get(dict(tuple(metadata)).get(wire.ERROR, ""))
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        failure = PeerFailed(f"{peer} did not answer within the deadline")
    elif kind is None:
        failure = PeerFailed(
            f"{peer} is down, out of reach, or rejects this party's key ({error.code().name})"
        )
    else:
        # The words are another party's: keep terminal control codes out.
        reason = "".join(filter(str.isprintable, (error.details() or "")[:1000]))
        return kind(f"{peer} says: {reason}")
    failure.status = error.code().name
    return failure
