"""Read NumPy's .npy and .npz files, without pickles."""

import warnings
from pathlib import Path
from tokenize import TokenError

import numpy as np

from capc.data.unpacking import DAMAGE, check_zip
from capc.errors import InputError

# The header is a Python literal, and may promise any size.
_BAD_HEADER = (TokenError, SyntaxError, TypeError, LookupError, OverflowError, MemoryError)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The one array of a .npy file has the name ""."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            found = np.load(file, allow_pickle=False)
            if isinstance(found, np.ndarray):
                return {"": found}
            check_zip(found.zip, path.stat().st_size, path.name, "If you trust it, save it with numpy.savez.")
            return {name: np.asarray(found[name]) for name in found.files}
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"File not found: {path}. Check the path.") from None
    except (*DAMAGE, *_BAD_HEADER) as error:
        why = getattr(error, "strerror", None) or "it is damaged, too large, or holds pickled objects"
        raise InputError(f"Cannot read {path}: {why}. Save plain arrays with numpy.savez.") from None
