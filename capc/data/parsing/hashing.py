"""Hashes that place people. They are the same on every run and machine, and are not secret.

Changing one of these moves every person to another part and shard.
"""

from collections.abc import Iterable
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]


def hash_texts(texts: Iterable[str]) -> Hashes:
    digests = (blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), dtype="<u8").astype(np.uint64)


def rehash(words: Hashes, purpose: str) -> Hashes:
    """Permute 64-bit words, in an unrelated way for each purpose. Distinct people stay distinct."""
    for key in hash_texts([f"{purpose}/1", f"{purpose}/2"]):
        # The finaliser of SplitMix64.
        words = words ^ key
        words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        words = words ^ (words >> np.uint64(31))
    return words
