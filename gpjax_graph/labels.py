"""Vertex labels, and the lookup from labels to positions."""

import functools
import itertools
import numbers
from collections.abc import Hashable

import numpy as np
from jaxtyping import Int, Shaped

from gpjax_graph.checks import listing
from gpjax_graph.typing import Given, Host, Labelled


def as_labels(values: Given[Labelled], name: str) -> Shaped[Host, " n"]:
    """Labels as int64 if all are whole numbers, and otherwise as Python objects."""
    if isinstance(values, range):
        values = np.arange(values.start, values.stop, values.step)
    if hasattr(values, "__array__"):
        array = np.asarray(values)
    else:
        array = np.fromiter(values, dtype=object)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise ValueError(
            f"{name} must be one column of labels; got shape {array.shape}. "
            "Pass tuple labels as a list of tuples."
        )
    if array.dtype.kind == "M":
        array = array.astype("datetime64[us]")
    if array.dtype == object and all(
        issubclass(kind, numbers.Real) for kind in set(map(type, array))
    ):
        array = np.array(array.tolist())
    if array.dtype == bool and len(array):
        raise ValueError(f"{name} must be labels, not a mask; use labels[mask].")
    if array.dtype.kind in "iuf":
        with np.errstate(invalid="ignore"):
            whole = array.astype(np.int64)
        if np.array_equal(whole, array):
            return whole
    return array.astype(object)


def distinct(labels: Shaped[Host, " n"]) -> Shaped[Host, " distinct"]:
    """Sorted where labels can be ordered, so that the order of rows does not matter."""
    if labels.dtype != object:
        ordered = np.sort(labels)
        return ordered[np.diff(ordered, prepend=ordered[:1] - 1) != 0]
    found = set(labels)
    try:
        listed = sorted(found)
    except TypeError:
        listed = sorted(found, key=repr)
    return np.fromiter(listed, dtype=object)


def is_missing(label: object) -> bool:
    # NaN and NaT differ from themselves; pandas' NA compares as NA.
    return label is None or str(label == label) != "True"


class Labels:
    """Distinct labels in vertex order. Labels that are 0..N-1 are put in that order."""

    def __init__(self, values: Shaped[Host, " n"]) -> None:
        if values.dtype == object and any(map(is_missing, values)):
            raise ValueError(
                "A vertex label is missing (None or NaN). Drop or fill those rows."
            )
        count = len(values)
        self.are_positions = values.dtype != object and bool(
            np.array_equal(np.sort(values), np.arange(count))
        )
        self.values = np.arange(count) if self.are_positions else values.copy()
        self.values.flags.writeable = False
        if not self.are_positions:
            repeated = values[self._find(values) != np.arange(count)]
            if len(repeated):
                raise ValueError(
                    "Each vertex needs a label of its own, but these repeat: "
                    f"{listing(distinct(repeated).tolist())}."
                )

    @functools.cached_property
    def _table(self) -> dict[Hashable, int]:
        return dict(zip(self.values.tolist(), itertools.count()))

    @functools.cached_property
    def _order(self) -> Int[Host, " N"]:
        return np.argsort(self.values)

    def _find(self, labels: Shaped[Host, " n"]) -> Int[Host, " n"]:
        """Positions, with -1 for unknown labels."""
        count = len(self.values)
        if labels.dtype == object or self.values.dtype == object or not count:
            found = map(self._table.get, labels, itertools.repeat(-1))
            return np.fromiter(found, np.int64, len(labels))
        if self.are_positions:
            return np.where((labels >= 0) & (labels < count), labels, -1)
        ranks = np.searchsorted(self.values[self._order], labels)
        nearest = self._order[np.minimum(ranks, count - 1)]
        return np.where(self.values[nearest] == labels, nearest, -1)

    def positions(
        self, labels: Given[Labelled], name: str = "labels"
    ) -> Int[Host, " n"]:
        single = (
            isinstance(labels, str | bytes)
            or getattr(labels, "ndim", None) == 0
            or not hasattr(labels, "__iter__")
            or (isinstance(labels, tuple | frozenset) and labels in self._table)
        )
        if single:
            labels = np.reshape(labels, 1) if hasattr(labels, "ndim") else [labels]
        labels = as_labels(labels, name)
        found = self._find(labels)
        if (found < 0).any():
            unknown = distinct(labels[found < 0]).tolist()
            raise UnknownLabelError(
                f"Unknown vertices in {name}: {listing(unknown, 20)}. The graph's "
                f"labels are {listing(self.values.tolist(), 3)}."
            )
        return found


class UnknownLabelError(ValueError, KeyError):
    """Some labels name no vertex of the graph."""

    __str__ = ValueError.__str__
