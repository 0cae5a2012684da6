"""Half-gates garbling with free XOR (Zahur, Rosulek and Evans 2015), on whole arrays of wires.

A wire is a 128-bit label: the last axis of an array, as two words. The garbler holds the label that
stands for 0, and the evaluator the one that the wire carries.

See docs/protocol.md, "The tally".
"""

from abc import ABC, abstractmethod

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from capc.errors import ProtocolError


class Gates(ABC):
    """XOR is `^` on the labels. Nothing else is free."""

    def __init__(self, key: bytes) -> None:
        self._aes = Cipher(algorithms.AES(key), modes.ECB()).encryptor()
        self._next_tweak = 0

    @abstractmethod
    def known(self, bits: np.ndarray) -> np.ndarray:
        """Wires for bits that the garbler knows. The evaluator uses only their shape."""

    @abstractmethod
    def both(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """AND."""

    def invert(self, a: np.ndarray) -> np.ndarray:
        return a ^ self.known(np.ones((), bool))

    def _tweaks(self, wires: np.ndarray) -> np.ndarray:
        """One number for each half gate, never used again."""
        start, self._next_tweak = self._next_tweak, self._next_tweak + wires.size // 2
        return np.arange(start, self._next_tweak, dtype=np.uint64).reshape(wires.shape[:-1])

    def _permute(self, labels: np.ndarray) -> np.ndarray:
        out = np.empty(labels.size + 2, np.uint64)
        self._aes.update_into(labels.reshape(-1).view(np.uint8).data, out.view(np.uint8).data)
        return out[:-2].reshape(labels.shape)

    def _hash(self, labels: np.ndarray, tweaks: np.ndarray) -> np.ndarray:
        """π(π(x) ^ i) ^ π(x): tweakable and circular correlation robust (Guo, Katz, Wang and Yu 2020)."""
        inner = self._permute(labels)
        inner[..., 0] ^= tweaks
        outer = self._permute(inner)
        outer ^= inner
        outer[..., 0] ^= tweaks
        return outer


def colour(labels: np.ndarray) -> np.ndarray:
    """The last bit. The garbler's and the evaluator's differ exactly where the wire carries 1."""
    return labels[..., 0] & np.uint64(1)


def _where(bits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    # Word by word: numpy is slow to broadcast along an axis of two.
    out = np.empty((*bits.shape, 2), np.uint64)
    for word in range(2):
        np.multiply(bits, labels[..., word], out=out[..., word])
    return out


class Garbler(Gates):
    def __init__(self, key: bytes, delta: np.ndarray) -> None:
        super().__init__(key)
        self._delta = delta
        self.tables: list[np.ndarray] = []

    def known(self, bits: np.ndarray) -> np.ndarray:
        # The evaluator's label is all zeros either way, so nothing is sent and nothing shows.
        return _where(bits.astype(np.uint64), self._delta)

    def both(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        inputs = np.stack(np.broadcast_arrays(a, b))
        colours, tweaks = colour(inputs), self._tweaks(inputs)
        zeros = self._hash(inputs, tweaks)
        table = self._hash(inputs ^ self.known(np.ones(tweaks.shape, bool)), tweaks)
        table ^= zeros
        table[0] ^= _where(colours[1], self._delta)
        zeros ^= _where(colours, table)
        table[1] ^= inputs[0]
        self.tables.append(table)
        return zeros[0] ^ zeros[1]


class Evaluator(Gates):
    def __init__(self, key: bytes) -> None:
        super().__init__(key)
        self.tables = np.empty(0, np.uint64)

    def known(self, bits: np.ndarray) -> np.ndarray:
        return np.zeros((*bits.shape, 2), np.uint64)

    def both(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        inputs = np.stack(np.broadcast_arrays(a, b))
        if self.tables.size < inputs.size:
            raise ProtocolError("the garbled circuit has too few gates")
        table, self.tables = (
            self.tables[: inputs.size].reshape(inputs.shape).copy(),
            self.tables[inputs.size :],
        )
        table[1] ^= inputs[0]
        halves = self._hash(inputs, self._tweaks(inputs))
        halves ^= _where(colour(inputs), table)
        return halves[0] ^ halves[1]
