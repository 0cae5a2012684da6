"""What a querier may ask a site to add up. A question is data: it names one of capc's own kinds."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from hashlib import sha256
from pkgutil import resolve_name
from typing import Any, ClassVar, Self

import numpy as np
from safetensors import numpy as tensors

from capc.errors import InputError

QUESTIONS = {
    "totals": "capc.sums.totals:Totals",
    "moments": "capc.sums.moments:Moments",
    "outline": "capc.sums.moments:Outline",
    "sketch": "capc.sums.moments:Sketch",
    "gradient": "capc.sums.gradient:Gradient",
    "network": "capc.sums.network:NetworkGradient",
    "network-moments": "capc.sums.network:NetworkMoments",
    "histogram": "capc.sums.histogram:Histogram",
    "placement-sizes": "capc.sums.histogram:PlacementSizes",
    "placements": "capc.sums.histogram:Placements",
    "frequencies": "capc.sums.statistics:Frequencies",
    "statistics": "capc.sums.statistics:Statistics",
    "narrowed": "capc.sums.narrowed:Narrowed",
}
"""Every kind that a site will run. Each is imported on first use, so only a network needs torch."""
_LEAST_JSON_BYTES, _MAX_JSON_BYTES = 1 << 12, 1 << 20

Parts = list[tuple[np.ndarray, np.ndarray]]
"""Pairs (left, right), each with a row for each record.

A record's vector is the outer product of its two rows, for each pair in turn. The gradient of a dense layer
has that form, and is then never written out. For a plain vector, the right is a column of ones.
"""


@dataclass(frozen=True, eq=False, repr=False)
class Rows:
    """Some encoded records. Flat float64 `x`; and boolean `y`, which is False wherever it is not `known`."""

    x: np.ndarray
    y: np.ndarray
    known: np.ndarray

    @classmethod
    def blank(cls, count: int, inputs: int, labels: int) -> Self:
        return cls(
            np.zeros((count, inputs)), np.zeros((count, labels), bool), np.zeros((count, labels), bool)
        )

    @property
    def ones(self) -> np.ndarray:
        return np.ones((len(self.x), 1))


@dataclass(frozen=True, eq=False, repr=False)
class Question(ABC):
    """Its fields are arrays and JSON values, from a party that may lie.

    So a kind bounds, in `__post_init__`, any number that sets the size of its work.
    """

    name: ClassVar[str]
    form: ClassVar[str] = "any"
    """A key of `SQUARED_REACH`. The site forces each vector into it."""

    @abstractmethod
    def parts(self, rows: Rows) -> Parts:
        """Each record's vector, in clipping norms. It must depend on that record and the question alone."""

    @property
    def width(self) -> int:
        """About how many values `parts` holds for one record on the way. A site sizes its blocks by this."""
        arrays = (each for each in vars(self).values() if isinstance(each, np.ndarray))
        return max((side for each in arrays for side in each.shape), default=1)

    def shapes(self, inputs: int, labels: int) -> list[tuple[int, int]]:
        """Of the sum's parts. This tries the question on a blank record, so a refusal says nothing of any."""
        try:
            with np.errstate(all="ignore"):
                found = [
                    (left.shape, right.shape) for left, right in self.parts(Rows.blank(1, inputs, labels))
                ]
            shapes = [(across, down) for (_, across), (_, down) in found]
        except InputError:
            raise
        except Exception:
            shapes = []
        if not shapes or not all(map(min, shapes)):
            raise InputError(f"this {self.name} question does not fit the consortium's inputs and labels")
        return shapes

    def _fields(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        fields = {key: value for key, value in vars(self).items() if key[0] != "_"}
        arrays = {key: np.ascontiguousarray(v) for key, v in fields.items() if isinstance(v, np.ndarray)}
        return arrays, {key: value for key, value in fields.items() if key not in arrays}

    def to_bytes(self) -> bytes:
        """The guardian learns the size, so padding hides how many digits the numbers have."""
        arrays, rest = self._fields()
        text = json.dumps([self.name, rest]).encode()
        if len(text) > _MAX_JSON_BYTES:
            raise InputError(f"this {self.name} question has too long a description; use a smaller model")
        padded = text.ljust(max(_LEAST_JSON_BYTES, 1 << (len(text) - 1).bit_length()))
        return tensors.save(arrays | {"": np.frombuffer(padded, np.uint8)})

    def outline(self) -> list[Any]:
        """A few JSON values by which `alike` tells this question from another, but for rounding."""
        arrays, rest = self._fields()
        arrays |= {key: np.array(rest.pop(key)) for key in list(rest) if isinstance(rest[key], float)}
        values = (
            np.nan_to_num(arrays[key].ravel().astype(float)).clip(-1e99, 1e99) for key in sorted(arrays)
        )
        measures = [[float(v @ np.cos(np.arange(len(v)))), float(np.linalg.norm(v))] for v in values]
        return [sha256(json.dumps([self.name, rest]).encode()).hexdigest(), measures]


def alike(one: list[Any], other: list[Any]) -> bool:
    """Of two outlines. Another machine may round the same question's numbers otherwise."""
    return (one[0], len(one[1])) == (other[0], len(other[1])) and all(
        np.allclose(a, b, rtol=0, atol=1e-4 * a[1] + 1e-12) for a, b in zip(one[1], other[1], strict=True)
    )


def read_question(content: bytes, *, but: str = "") -> Question:
    """Of any kind `but` one."""
    try:
        arrays = tensors.load(content)
        if len(text := arrays.pop("").tobytes()) > _MAX_JSON_BYTES:
            raise ValueError("too long to parse")
        name, rest = json.loads(text)
        if name not in QUESTIONS or name == but:
            raise InputError(
                "this site does not know that kind of question; install the same release of capc"
            )
        question: Question = resolve_name(QUESTIONS[name])(**arrays, **rest)
    except InputError:
        raise
    except Exception:
        raise InputError("the question is malformed") from None
    return question
