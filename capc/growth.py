"""How a schema grew from an earlier one, and how encoded rows and weights pass between the two.

A row's old inputs are a linear function of its grown ones, so an old model carries over exactly. A new
feature plays no part in them. A new category has the share 0, so its input is zero in every other row, and
in its own rows it can cancel the inputs of the old categories, which were zero while it was unknown.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from capc.errors import InputError
from capc.fingerprint import fingerprint_of
from capc.schema import INDICATOR_SCALE, CategoryFeature, Feature, NumericFeature, Schema

_MAX_REASONS = 10


class NoGrowth(InputError):
    """The new schema does more than add to the old one."""

    def __init__(self, reasons: Sequence[str]) -> None:
        self.reasons = list(reasons)[:_MAX_REASONS]
        heading = "a schema grows only by new features, categories and labels, but:"
        super().__init__("\n  ".join([heading, *self.reasons]))


@dataclass(frozen=True, eq=False)
class Growth:
    """From the schema `old` to `new`. They may be the same."""

    old: Schema = field(repr=False)
    new: Schema = field(repr=False)

    @classmethod
    def between(cls, old: Schema, new: Schema) -> Self:
        """It raises `NoGrowth` unless all of `old` is in `new`, unchanged and in its order."""
        if reasons := list(_obstacles(old, new)):
            raise NoGrowth(reasons)
        return cls(old, new)

    @cached_property
    def new_features(self) -> tuple[str, ...]:
        return _added(_by_name(self.old), _by_name(self.new))

    @cached_property
    def new_categories(self) -> dict[str, tuple[str, ...]]:
        """Of each old feature that has any."""
        now = _by_name(self.new)
        found = {f.name: _added(_categories(f), _categories(now[f.name])) for f in self.old.features}
        return {name: added for name, added in found.items() if added}

    @cached_property
    def new_labels(self) -> tuple[str, ...]:
        return _added(self.old.labels, self.new.labels)

    @property
    def adds_inputs(self) -> bool:
        return bool(self.new_features or self.new_categories)

    @property
    def adds_nothing(self) -> bool:
        return not (self.adds_inputs or self.new_labels)

    @cached_property
    def fingerprint(self) -> str:
        """The new schema's, as files are stamped with it."""
        return fingerprint_of(self.new).hex()

    @cached_property
    def old_inputs(self) -> np.ndarray:
        """Each old input's place among the new schema's."""
        old, places = _by_name(self.old), [np.zeros(0, np.intp)]
        for feature, start in self._starts():
            if feature.name in old:
                added = self.new_categories.get(feature.name, ())
                kept = [name not in added for name in _categories(feature)] or [True] * len(feature.columns)
                places.append(start + np.flatnonzero(kept))
        return np.concatenate(places)

    @cached_property
    def old_labels(self) -> np.ndarray:
        """Each old label's place among the new schema's."""
        return np.flatnonzero([label not in self.new_labels for label in self.new.labels])

    def grown_inputs(self, x: np.ndarray) -> np.ndarray:
        """Old encoded rows, with each new feature empty. A category that was unknown stays unknown."""
        return _spread(x, self.old_inputs, self.new.input_shape[0], 0)

    def grown_labels(self, values: np.ndarray, fill: Any) -> np.ndarray:
        """An array whose last axis is the old labels, with `fill` for each new one."""
        return _spread(values, self.old_labels, len(self.new.labels), fill)

    def grown_weights(self, weights: np.ndarray) -> np.ndarray:
        """Weights on the old inputs, along the last axis, as those on the new that give the same sums."""
        grown, old, bound = self.grown_inputs(weights), _by_name(self.old), self.old.input_bound
        for name, (added, siblings) in self.category_inputs.items():
            feature = old[name]
            assert isinstance(feature, CategoryFeature)
            # In a new category's rows its own input is `own`, and those of the old ones are minus `others`.
            others, own = ((np.array(a) / INDICATOR_SCALE).clip(max=bound) for a in (feature.shares, 1))
            grown[..., added] = (weights[..., siblings] * others / own).sum(axis=-1, keepdims=True)
        return grown

    def narrowed(self, x: np.ndarray) -> np.ndarray:
        """Rows that the new schema encoded, bit for bit as the old one encodes them."""
        old = np.ascontiguousarray(x[:, self.old_inputs])
        for added, siblings in self.category_inputs.values():
            old[np.ix_(x[:, added].any(axis=1), siblings)] = 0
        return old

    @cached_property
    def category_inputs(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """By feature: its new categories among the new inputs, and its old ones among the old inputs."""
        found = {}
        for feature, start in self._starts():
            if added := self.new_categories.get(feature.name):
                is_new = np.array([name in added for name in _categories(feature)])
                siblings = np.searchsorted(self.old_inputs, start + np.flatnonzero(~is_new))
                found[feature.name] = start + np.flatnonzero(is_new), siblings
        return found

    def _starts(self) -> Iterator[tuple[Feature, int]]:
        start = 0
        for feature in self.new.features:
            yield feature, start
            start += len(feature.columns)


def _spread(values: np.ndarray, places: np.ndarray, width: int, fill: Any) -> np.ndarray:
    spread = np.full((*values.shape[:-1], width), fill, values.dtype)
    spread[..., places] = values
    return spread


def _by_name(schema: Schema) -> dict[str, Feature]:
    return {feature.name: feature for feature in schema.features}


def _categories(feature: Feature) -> tuple[str, ...]:
    return feature.categories if isinstance(feature, CategoryFeature) else ()


def _added(old: Sequence[str] | dict[str, Any], new: Sequence[str] | dict[str, Any]) -> tuple[str, ...]:
    known = set(old)
    return tuple(name for name in new if name not in known)


def _obstacles(old: Schema, new: Schema) -> Iterator[str]:
    for name in Schema.model_fields:
        if name not in ("features", "labels", "chains") and getattr(old, name) != getattr(new, name):
            yield f"{name} changes from {getattr(old, name)} to {getattr(new, name)}"
    was, now = _by_name(old), _by_name(new)
    yield from _lost("feature", list(was), list(now))
    for name, feature in now.items():
        if name in was:
            yield from _changes(was[name], feature)
        elif old.image_shape or not isinstance(feature, NumericFeature | CategoryFeature):
            yield f"the feature {name!r} is new, and only a table can gain one: a number or a category"
    yield from _lost("label", old.labels, new.labels)
    if old.single_label and (classes := _added(old.labels, new.labels)):
        yield (
            f"the class {classes[0]!r} is new. Classes exclude each other, so every old teacher and paid "
            "label would count against it"
        )
    chains = {chain.name: chain for chain in new.chains}
    for chain in old.chains:
        kept, count = chains.get(chain.name), len(chain.labels)
        start = kept and (kept.unit, kept.horizons[:count], kept.labels[:count])
        if start != (chain.unit, chain.horizons, chain.labels):
            yield f"the chain {chain.name!r} changes, and it can only gain horizons after its last"
    for label in _added(old.chained, new.chained):
        if label in old.labels:
            yield f"the label {label!r} becomes an interval of a chain, which gives it another meaning"


def _changes(old: Feature, new: Feature) -> Iterator[str]:
    if old.kind != new.kind:
        yield f"the feature {old.name!r} changes from {old.kind} to {new.kind}"
    elif isinstance(old, CategoryFeature) and isinstance(new, CategoryFeature):
        yield from _lost("category", old.categories, new.categories, f" of {old.name!r}")
        shares = dict(zip(old.categories, old.shares, strict=True))
        for category, share in zip(new.categories, new.shares, strict=True):
            if share != (kept := shares.get(category, 0)):
                yield (
                    f"the category {category!r} of {old.name!r} has the share {share:g}. It needs {kept:g}, "
                    "or the rows of the other categories would be encoded otherwise"
                )
    elif changed := [name for name in type(old).model_fields if getattr(old, name) != getattr(new, name)]:
        yield f"the feature {old.name!r} changes its {' and '.join(changed)}"


def _lost(what: str, old: Sequence[str], new: Sequence[str], of: str = "") -> Iterator[str]:
    gone, known = _added(new, old), set(old)
    yield from (f"the {what} {name!r}{of} is removed or renamed" for name in gone)
    if not gone:
        moved = (now for now, was in zip(filter(known.__contains__, new), old, strict=True) if now != was)
        if name := next(moved, None):
            yield f"the {what} {name!r}{of} has moved ahead of another; keep the old ones in their order"
