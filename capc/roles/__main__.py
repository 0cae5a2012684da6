"""`python -m capc.roles`: the entry point of a serving party. See host.py."""

import sys

# numba loads SciPy's BLAS if it can, which costs a party a fifth of its memory. No kernel uses it.
sys.modules["scipy"] = None  # type: ignore[assignment]
from capc.roles.host import main  # noqa: E402

del sys.modules["scipy"]
main()
