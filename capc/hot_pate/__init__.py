"""Hot PATE: private, diverse text from teachers that are language models. `capc.generate` runs it."""

from capc.hot_pate.language import PublicModel
from capc.hot_pate.writing import Generated, Record

__all__ = ["Generated", "PublicModel", "Record"]
