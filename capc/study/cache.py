"""Arrays that several runs need, such as teachers and their votes. They are as private as the records."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from capc import __version__
from capc.files import write_whole, writing
from capc.simulation.settings import digest

Arrays = dict[str, np.ndarray]


class ArrayCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, kind: str, key: str, make: Callable[[], Arrays]) -> Arrays:
        """One worker makes it, while others that need it wait."""
        path = self._folder / f"{kind}-{digest(__version__, key)}.safetensors"
        with writing(path):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            with suppress(FileNotFoundError, SafetensorError):
                return load_file(path)
            arrays = {name: np.array(array, order="C") for name, array in make().items()}
            write_whole(path, save(arrays), mode=0o600)
            return arrays
