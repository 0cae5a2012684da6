"""Secure aggregation of the voters' shares and noise: the roster, and the masks that cancel in the sum.

This is Bonawitz and others (2017), without recovery of dropouts. See docs/protocol.md, "Shared noise".
"""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from math import prod

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from google.protobuf.message import DecodeError
from numpy.typing import DTypeLike

from capc.errors import Refused
from capc.mpc.prg import SEED_BYTES, Prg
from capc.net.consortium import Consortium
from capc.net.identity import Identity, signed_by
from capc.net.v1 import capc_pb2 as pb
from capc.privacy.noise import Noise
from capc.roles import messages

_KEY_BYTES = 32
_NOISE_BATCH = 1 << 13


def new_key() -> bytes:
    """For one ticket."""
    return X25519PrivateKey.generate().private_bytes_raw()


def _public(key: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(key).public_key().public_bytes_raw()


def _hash(message: pb.Ticket | pb.Ready) -> bytes:
    return hashlib.sha256(message.SerializeToString()).digest()


def _own_ready(name: str, key: bytes, ticket: pb.Ticket) -> pb.Ready:
    return pb.Ready(answerer=name, key=_public(key), ticket=_hash(ticket))


def sign_ready(identity: Identity, name: str, key: bytes, ticket: pb.Ticket) -> pb.SignedReady:
    return pb.SignedReady(**messages.sign(identity, _own_ready(name, key, ticket)))


def read_ready(consortium: Consortium, ticket: pb.Ticket, signed: pb.SignedReady) -> pb.Ready:
    """Of an invited answerer, which signed it for this very ticket."""
    try:
        ready = pb.Ready.FromString(signed.body)
    except DecodeError:
        raise Refused("a voter's entry in the roster is malformed") from None
    member = consortium.named(ready.answerer)
    if member is None or member.name not in consortium.answerers_for(ticket.querier):
        raise Refused("the roster names a voter that is not among the consortium's answerers")
    if member.name not in ticket.answerers:
        raise Refused(f"the roster names {member.name}, which the ticket does not invite")
    if not signed_by(member.certificate, messages.signed_bytes(pb.Ready, signed.body), signed.signature):
        raise Refused(f"{member.name} did not sign its entry in the roster")
    if ready.ticket != _hash(ticket):
        raise Refused(f"{member.name}'s entry in the roster is for another ticket")
    if len(ready.key) != _KEY_BYTES:
        raise Refused(f"{member.name}'s key for this round is malformed")
    return ready


def read_roster(
    consortium: Consortium, ticket: pb.Ticket, signed: Sequence[pb.SignedReady]
) -> list[pb.Ready]:
    """Each voter adds less noise the more there are, so no voter may be invented or counted twice."""
    roster = [read_ready(consortium, ticket, each) for each in signed]
    names = [ready.answerer for ready in roster]
    if names != sorted(set(names)):
        raise Refused("the roster repeats a voter, or is not sorted by name")
    if len(names) < (needed := consortium.voters_needed(ticket.querier)):
        raise Refused(f"a round needs {needed} voter(s), and the roster has {len(names)}")
    return roster


def pairwise_masks(
    name: str,
    key: bytes,
    ticket: pb.Ticket,
    roster: Sequence[pb.Ready],
    shape: tuple[int, ...],
    dtype: DTypeLike = np.uint32,
) -> np.ndarray:
    """The sum of one voter's masks. They cancel only among voters that all used this roster."""
    if (own := _own_ready(name, key, ticket)) not in roster:
        raise Refused(f"the roster lacks {name}'s own key")
    place, secret = roster.index(own), X25519PrivateKey.from_private_bytes(key)
    context = b"capc shared noise" + _hash(ticket) + b"".join(map(_hash, roster))
    derived_from, total = hashlib.sha256(context).digest(), np.zeros(shape, dtype)
    for other, ready in enumerate(roster):
        if other == place:
            continue
        try:
            shared = secret.exchange(X25519PublicKey.from_public_bytes(ready.key))
        except ValueError:
            raise Refused(f"{ready.answerer}'s key for this round is malformed") from None
        seed = HKDF(hashes.SHA256(), SEED_BYTES, None, derived_from).derive(shared)
        # With the two places in it, a voter that copies another's key cannot make two masks cancel.
        mask = Prg(seed, *sorted((place, other))).draw(shape, dtype)
        total += mask if place < other else -mask
    return total


async def draw_noise(
    noise: Noise, shape: tuple[int, ...], wanted: Callable[[], bool] = lambda: True
) -> np.ndarray:
    """Exact sampling is slow, so it runs beside the vote, and stops once it is not `wanted`."""
    drawn = np.empty(prod(shape), np.int64)
    for at in range(0, len(drawn), _NOISE_BATCH):
        if not wanted():
            raise asyncio.CancelledError
        batch = drawn[at : at + _NOISE_BATCH]
        batch[:] = await asyncio.to_thread(noise.sample, len(batch))
    return drawn.reshape(shape)
