"""`capc.Backbone`: turn texts or images into vectors, on this machine.

Records go through the network one at a time. In a batch, the padding and the batch's size would change a
vector's last bits, and so let one person's record reach other people's teachers.
"""

import copy
import hashlib
import os
import time
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import NDArray

from capc.backbones.cache import EmbeddingCache, default_folder
from capc.backbones.source import Source, locate
from capc.backbones.text_steps import read_steps
from capc.device import choose_device, fall_back
from capc.errors import CapcError, InputError
from capc.progress import Progress, silent
from capc.schema import BackboneIdentity, Recipe

PHASE = "embedding"
MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 32, 2048
_SAVE_SECONDS = 5


class BadRecord(InputError):
    """One text or image cannot be embedded. A reader can say better where it came from."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(f"Record at position {index}: {problem}.")
        self.index, self.problem = index, problem


@dataclass(frozen=True, eq=False)
class Embedded:
    vectors: NDArray[np.float32] = field(repr=False)  # (records, width)
    digests: list[bytes] = field(repr=False)  # of each record's content


class Backbone:
    """A public text or image encoder.

    Args:
        name: A name at huggingface.co (`name@revision` pins it), or a folder.
        image_size: Replaces the side, in pixels, at which the model sees images.
        cache: A folder for the embeddings, False for none, or True for CAPC_EMBEDDINGS or the user's cache.
        recipe: A stored schema's, to embed as that schema does. The default follows the model's own library.
    """

    def __init__(
        self,
        name: str | PathLike[str],
        *,
        image_size: int | None = None,
        cache: str | PathLike[str] | bool = True,
        recipe: Recipe | None = None,
    ) -> None:
        if not isinstance(name, str | PathLike):
            raise InputError(f"A backbone is a name or a folder's path, not {type(name).__name__}.")
        if image_size is not None and not (
            isinstance(image_size, Integral) and MIN_IMAGE_SIZE <= image_size <= MAX_IMAGE_SIZE
        ):
            raise InputError(
                f"`image_size` must be {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE} pixels; got {image_size!r}."
            )
        if recipe not in (None, *get_args(Recipe)):
            raise InputError(f"recipe must be 1 or 2, as in a schema, or be left out; got {recipe!r}.")
        self._source = source = locate(os.fspath(name))
        self.identity = BackboneIdentity(
            name=source.name,
            revision=source.revision,
            fingerprint=source.fingerprint(),
            modality=source.modality(),
            image_size=image_size,
            recipe=recipe or _earliest_right_recipe(source),
        )
        if image_size and self.identity.modality == "text":
            raise InputError(f"`image_size` is for images, and {source.name} reads text. Leave it out.")
        self._folder = default_folder() if cache is True else Path(cache) if cache else None
        self._cache = self._open_cache()
        self._encoder: Any = None  # loaded only if the cache lacks something
        self._device = ""

    def __repr__(self) -> str:
        return f"Backbone({self.identity.name!r})"

    def with_recipe(self, recipe: Recipe) -> Self:
        """The same files under `recipe`, with no network loaded yet."""
        other = copy.copy(self)
        other.identity = self.identity.model_copy(update={"recipe": recipe})
        other._cache, other._encoder = other._open_cache(), None
        return other

    def _open_cache(self) -> EmbeddingCache:
        used = self.identity
        recipe = f"-recipe{used.recipe}" if used.recipe > 1 else ""
        return EmbeddingCache(self._folder, f"{used.fingerprint}-{used.image_size or 0}{recipe}")

    def embed(self, records: Iterable[Any], *, progress: Progress = silent) -> NDArray[np.float32]:
        """Embed `records`, which are texts or images (paths, PIL images or arrays), as (records, width).

        `progress` is called as in `capc.load`.
        """
        if isinstance(records, str | bytes | PathLike) or not isinstance(records, Iterable):
            raise InputError("embed takes a list of texts or images. Put a single one in a list.")
        return self.identify_and_embed(list(records), progress).vectors

    def identify_and_embed(self, records: Sequence[Any], progress: Progress = silent) -> Embedded:
        if not len(records):
            raise InputError("There is nothing to embed. Give at least one text or image.")
        if self.identity.modality == "text":
            records = [_plain(index, text) for index, text in enumerate(records)]
        progress(PHASE, 0, len(records))
        digests = [self._digest(index, record) for index, record in enumerate(records)]
        known = self._cache.get(set(digests))
        fresh: dict[bytes, np.ndarray] = {}
        saved = time.monotonic()
        try:
            for index, key in enumerate(digests):
                if key not in known:
                    known[key] = fresh[key] = self._run(index, records[index])
                    progress(PHASE, index + 1, len(records))
                if time.monotonic() - saved > _SAVE_SECONDS:
                    self._cache.put(fresh)
                    fresh, saved = {}, time.monotonic()
        finally:
            self._cache.put(fresh)
        progress(PHASE, len(records), len(records))
        return Embedded(np.stack([known[key] for key in digests]), digests)

    def _digest(self, index: int, record: Any) -> bytes:
        if self.identity.modality == "text":
            return hashlib.sha256(record.encode()).digest()
        from capc.backbones.images import digest

        with _blaming(index):
            return digest(record)

    def _run(self, index: int, record: Any) -> np.ndarray:
        import torch

        if self._encoder is None:
            self._device = choose_device()
            self._encoder = self._load()
        # The library's own message could quote the record.
        with self._failing("it fails on these records", quote=False), _blaming(index), torch.no_grad():
            try:
                vector = self._forward(record)
            except RuntimeError as error:
                self._device = fall_back(self._device, error, "the embedding")
                self._encoder.network.to(self._device)
                vector = self._forward(record)
        if not np.isfinite(vector).all():
            raise BadRecord(index, "its embedding is not finite. Check the backbone's weights")
        return vector

    def _forward(self, record: Any) -> np.ndarray:
        network = self._encoder.network
        if network.device.type != self._device.partition(":")[0]:
            network.to(self._device)
        # A view would keep all the tokens' states alive.
        return self._encoder(record, self._device).cpu().numpy().copy()

    def _load(self) -> Any:
        encoder: Any
        with self._failing("it does not load", quote=True):
            if self.identity.modality == "text":
                from capc.backbones.text import TextEncoder

                encoder = TextEncoder(self._source, self.identity.recipe)
            else:
                from capc.backbones.vision import ImageEncoder

                encoder = ImageEncoder(self._source, self.identity.image_size, self.identity.recipe)
        if not _repeats(encoder):
            raise self._source.unusable("a record's embedding depends on chance, or on the records before it")
        return encoder

    @contextmanager
    def _failing(self, what: str, *, quote: bool) -> Iterator[None]:
        try:
            yield
        except CapcError:
            raise
        except Exception as error:  # transformers raises many kinds, for files that anyone may have written
            detail = ": " + str(error).strip().partition("\n")[0][:200] if quote else ""
            raise self._source.unusable(
                f"{what} ({type(error).__name__}{detail})", "Fetch it again, or choose another."
            ) from error


def _earliest_right_recipe(source: Source) -> Recipe:
    """Where recipe 1 already follows the library, naming it keeps a schema open to parties on release 0.1."""
    return 1 if source.modality() == "text" and read_steps(source, 1) == read_steps(source, 2) else 2


def _repeats(encoder: Any) -> bool:
    """Whether a made-up record gets the same bits before and after another."""
    import torch

    first, between = encoder.samples
    # A network that fails on these may suit the real records, and will be reported if it fails on those.
    with torch.no_grad(), suppress(Exception):
        before = encoder(first, "cpu").numpy().tobytes()
        encoder(between, "cpu")
        return before == encoder(first, "cpu").numpy().tobytes()
    return True


def _plain(index: int, text: object) -> str:
    """One spelling for line ends, spaces and accents, which differ between systems."""
    if not isinstance(text, str):
        raise BadRecord(index, f"this backbone reads text, not {type(text).__name__}")
    return unicodedata.normalize("NFC", " ".join(text.split())).encode(errors="replace").decode()


@contextmanager
def _blaming(index: int) -> Iterator[None]:
    from capc.backbones.images import BadImage

    try:
        yield
    except BadImage as error:
        raise BadRecord(index, f"the image {error}") from None
