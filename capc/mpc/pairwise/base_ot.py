"""128 random oblivious transfers that withstand a malicious party (Canetti, Sarkar and Wang 2020).

They run in the prime-order group of Ed25519. See docs/pairwise.md, "Transfers".
"""

import hashlib
import hmac
import itertools
from collections.abc import Iterable

import numpy as np
from nacl import bindings as sodium

from capc.mpc.channel import Channel
from capc.mpc.ot import POINT_BYTES, SECURITY, CheckFailed, multiply_point, random_scalar
from capc.mpc.prg import SEED_BYTES, new_seed


def _hash(purpose: str, session: bytes, *parts: bytes) -> bytes:
    """Every part has a fixed length."""
    return hashlib.sha256(b"".join([purpose.encode(), b"\0", session, *parts])).digest()


def _hash_to_point(session: bytes, seed: bytes) -> bytes:
    """A point whose logarithm nobody knows. The seed is public, so trying again gives nothing away."""
    tries = (_hash("point", session, seed, attempt.to_bytes(4)) for attempt in itertools.count())
    point = next(filter(sodium.crypto_core_ed25519_is_valid_point, tries))
    # Outside the prime-order group it would show every choice, so this does not rest on the library's
    # test alone, which has been wrong (CVE-2025-69277). Eight times any point is in the group.
    for _ in range(3):
        point = sodium.crypto_core_ed25519_add(point, point)
    return point


def _keys(session: bytes, points: Iterable[bytes]) -> np.ndarray:
    keys = (_hash("key", session, bytes([at]), point)[:SEED_BYTES] for at, point in enumerate(points))
    return np.frombuffer(b"".join(keys), np.uint64).reshape(SECURITY, 2)


def _tags(session: bytes, keys: np.ndarray) -> np.ndarray:
    return np.frombuffer(b"".join(_hash("tag", session, key.tobytes()) for key in keys), np.uint64).reshape(
        -1, 4
    )


def _as_array(content: bytes) -> np.ndarray:
    return np.frombuffer(content, np.uint8)


async def send(link: Channel, session: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Both keys of each transfer."""
    shift = _hash_to_point(session, bytes(await link.receive((SEED_BYTES,), np.uint8)))
    offers, secret = await link.receive((SECURITY, POINT_BYTES), np.uint8), random_scalar()
    points, shifted = (
        [multiply_point(secret, bytes(offer)) for offer in offers],
        multiply_point(secret, shift),
    )
    zeros = _keys(session, points)
    ones = _keys(session, (sodium.crypto_core_ed25519_sub(point, shifted) for point in points))
    # The receiver can give this response only if it has worked out a key of every transfer.
    response = _hash("response", session, _tags(session, zeros).tobytes())
    link.send(_as_array(sodium.crypto_scalarmult_ed25519_base_noclamp(secret)))
    link.send(_tags(session, zeros) ^ _tags(session, ones))
    link.send(_as_array(_hash("proof", session, response)))
    if not hmac.compare_digest(bytes(await link.receive((len(response),), np.uint8)), response):
        raise CheckFailed("the base transfers fail their check")
    return zeros, ones


async def receive(link: Channel, session: bytes, choices: np.ndarray) -> np.ndarray:
    """The chosen key of each transfer."""
    seed, secrets = new_seed(), [random_scalar() for _ in range(SECURITY)]
    shift, points = _hash_to_point(session, seed), map(sodium.crypto_scalarmult_ed25519_base_noclamp, secrets)
    pairs = ((point, sodium.crypto_core_ed25519_add(point, shift)) for point in points)
    link.send(_as_array(seed))
    link.send(_as_array(b"".join(pair[choice] for pair, choice in zip(pairs, choices, strict=True))))
    theirs = bytes(await link.receive((POINT_BYTES,), np.uint8))
    keys = _keys(session, (multiply_point(secret, theirs) for secret in secrets))
    challenges = await link.receive((SECURITY, 4), np.uint64)
    response = _hash("response", session, (_tags(session, keys) ^ challenges * choices[:, None]).tobytes())
    proof = _hash("proof", session, response)
    if not hmac.compare_digest(bytes(await link.receive((len(proof),), np.uint8)), proof):
        raise CheckFailed("the base transfers fail their proof")
    link.send(_as_array(response))
    return keys
