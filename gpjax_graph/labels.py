"""Vertex labels, and the lookup from labels to positions."""

import functools
import itertools
import numbers
import re
import unicodedata
from collections.abc import Hashable

import numpy as np
import numpy.typing as npt
from jaxtyping import Int, Shaped

from gpjax_graph.checks import listing
from gpjax_graph.typing import Array, Given, Host

_WHOLE = re.compile(r"(-?)0*(\d+)(?:\.0*)?")


def unmasked(values: Given[npt.ArrayLike]) -> Host:
    """As an array, in which masked entries are NaN."""
    if not np.ma.is_masked(values):
        return np.asarray(values)
    numeric = np.asarray(values).dtype.kind == "f"
    data = np.asarray(values) if numeric else np.asarray(values).astype(object)
    return np.where(np.ma.getmaskarray(values), np.array(np.nan, data.dtype), data)


def as_labels(values: Given[Array], name: str) -> Shaped[Host, " n"]:
    """Labels as int64 if all are whole numbers, and otherwise as Python objects."""
    if isinstance(values, range):
        values = np.arange(values.start, values.stop, values.step)
    if hasattr(values, "__array__"):
        array = unmasked(values)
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
    kinds = set(map(type, array)) if array.dtype == object else {array.dtype.type}
    if len(array) and kinds <= {bool, np.bool_}:
        raise ValueError(f"{name} must be labels, not a mask; use labels[mask].")
    if not all(issubclass(kind, numbers.Real) for kind in kinds):
        return array.astype(object)
    for kind in kinds & {float, np.float32, np.float64}:
        floats = array[[type(x) is kind for x in array]] if len(kinds) > 1 else array
        _refuse_rounded(floats.astype(kind), name)
    try:
        with np.errstate(invalid="ignore"):
            whole = array.astype(np.int64)
    except (OverflowError, ValueError):
        return array.astype(object)
    return whole if np.array_equal(whole, array) else array.astype(object)


def _refuse_rounded(floats: Host, name: str) -> None:
    if len(large := floats[np.spacing(np.abs(floats)) > 1]):
        raise ValueError(
            f"{name} has floating-point ids such as {large[0]}, which are too large to "
            "have kept their last digits. Read that column as integers or as text."
        )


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


def spelling(label: object) -> str:
    """Text that is equal for two ways of reading or typing one label."""
    text = label.decode("latin-1") if isinstance(label, bytes) else str(label)
    text = " ".join(
        unicodedata.normalize("NFKC", text).strip("\ufeff\u200b\0 \t\"'").split()
    )
    if number := _WHOLE.fullmatch(text):
        return number[1] + number[2]
    return text.casefold().rstrip(".") if len(text) > 2 else text


def refuse_lookalikes(labels: Shaped[Host, " n"]) -> None:
    """Among distinct labels that were found, not declared."""
    seen: dict[str, object] = {}
    for label in labels if labels.dtype == object else ():
        if isinstance(label, str | bytes | numbers.Real):
            if not (text := spelling(label)):
                raise ValueError("A vertex label is blank. Drop or fill those rows.")
            if (other := seen.setdefault(text, label)) is not label:
                raise ValueError(
                    f"The labels {other!r} and {label!r} look like one vertex, written "
                    "or read in two ways. Read both columns alike, as with dtype=str "
                    "and skipinitialspace=True, and spell it one way. If they do "
                    "differ, list every label in vertices=."
                )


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
            repeated = values[self.find(values) != np.arange(count)]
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

    def find(self, labels: Shaped[Host, " n"]) -> Int[Host, " n"]:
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

    def positions(self, labels: Given[Array], name: str = "labels") -> Int[Host, " n"]:
        single = (
            isinstance(labels, str | bytes)
            or getattr(labels, "ndim", None) == 0
            or not (hasattr(labels, "__iter__") or hasattr(labels, "__array__"))
            or (isinstance(labels, tuple | frozenset) and labels in self._table)
        )
        if single:
            labels = labels.reshape(1) if hasattr(labels, "reshape") else [labels]
        labels = as_labels(labels, name)
        found = self.find(labels)
        if (found < 0).any():
            unknown = distinct(labels[found < 0]).tolist()
            wanted, known = spelling(unknown[0]), self.values.tolist()
            near = next((x for x in known if spelling(x) == wanted), None)
            hint = f" It writes {unknown[0]!a} as {near!a}." * (near is not None)
            raise UnknownLabelError(
                f"Unknown vertices in {name}: {listing(unknown, 20)}. The graph's "
                f"labels are {listing(known, 3)}.{hint}"
            )
        return found


class UnknownLabelError(ValueError, KeyError):
    """Some labels name no vertex of the graph."""

    __str__ = ValueError.__str__
