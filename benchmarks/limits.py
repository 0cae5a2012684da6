"""What this machine pays for a byte over gRPC with TLS, and for a ring multiplication."""

import time

import numpy as np

from capc.mpc import kernels
from capc.mpc.channel import FRAME_BYTES
from capc.net import loop
from capc.net.client import Peer
from capc.net.consortium import Consortium, Member, Policy, Task
from capc.net.identity import Identity
from capc.net.roster import Roster
from capc.net.server import Call, serve
from capc.net.v1 import capc_pb2 as pb
from capc.roles import memory

FRAMES = 500


async def _stream() -> float:
    identity, frame = Identity.create(), np.zeros(FRAME_BYTES, np.uint8)
    member = Member(name="g", roles=("guardian",), certificate=identity.certificate)
    task = Task(input_shape=(1,), input_bound=1, labels=("a",))
    consortium = Consortium(members=(member,), task=task, policy=Policy(epsilon=1, delta=1e-5))

    async def pour(call: Call) -> None:
        for _ in range(FRAMES):
            call.channel.send(frame)
            await call.channel.flush()

    routes = {method.name: (None, pour) for method in pb.DESCRIPTOR.services_by_name["Guardian"].methods}
    server, port = await serve("Guardian", routes, identity, Roster(consortium), "127.0.0.1:0")
    peer = Peer(identity, member.model_copy(update={"address": f"127.0.0.1:{port}"}), "Guardian")
    started = time.process_time()
    async with peer.stream("Deal", "") as link:
        for _ in range(FRAMES):
            await link.receive(frame.shape, np.uint8)
    seconds = time.process_time() - started
    await peer.close()
    await server.stop(1)
    return seconds / link.received


def seconds_per_byte() -> float:
    """Of CPU, at both ends together."""
    memory.keep_freed()
    return min(loop.run(_stream()) for _ in range(2))


def seconds_per_multiplication() -> float:
    factor, started = np.ones((1, 768, 768), np.uint64), time.process_time()
    for _ in range(5):
        kernels.product(factor, factor)
    return (time.process_time() - started) / 5 / 768**3
