"""The rows that an estimator is fitted to, checked and matched to their vertices."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from jaxtyping import Bool, Float, Int

from gpjax_graph import tables
from gpjax_graph.checks import listing, warn
from gpjax_graph.graph import Graph
from gpjax_graph.labels import as_labels, is_missing
from gpjax_graph.typing import Given, Host, Labelled

Numbers = Given[npt.ArrayLike | None]


class Rows(NamedTuple):
    graph: Graph
    positions: Int[Host, " n"]
    own_index: Host | None  # of the pandas object that listed the vertices

    @classmethod
    def of(cls, graph: Graph, vertices: Given[Labelled]) -> "Rows":
        index = tables.read(vertices).rows if hasattr(vertices, "iloc") else None
        return cls(graph, graph.positions(vertices), index)

    def name(self, rows: Host) -> str:
        return listing(self.graph.labels[self.positions[rows]].tolist())

    def column(self, values: Numbers, name: str) -> Host:
        """One value per row, none of them missing."""
        if values is None:
            raise ValueError(
                f"This requires {name} to be passed, but the target {name} is None."
            )
        table = tables.read(values)
        array = np.asarray(table.values)
        if array.ndim == 2 and array.shape[1] == 1:
            array = array[:, 0]
        if array.shape != self.positions.shape:
            raise ValueError(
                f"vertices has {len(self.positions):,} labels but {name} has shape "
                f"{array.shape}; give one value per vertex."
            )
        array = array[self._order(table, name)]
        if array.dtype.kind in "fO":
            text = array.dtype == object
            gaps = (
                np.vectorize(is_missing, [bool])(array) if text else ~np.isfinite(array)
            )
            cause = f"{name} is missing, NaN or infinite"
            self.refuse(gaps, cause, "Leave those rows out.")
        return array

    def numbers(
        self, values: Numbers, name: str, remedy: str = ""
    ) -> Float[Host, " n"]:
        floats = tables.as_floats(self.column(values, name), name, remedy)
        return self.column(floats, name)  # text such as "nan" shows only now

    def amounts(self, values: Numbers, name: str) -> Float[Host, " n"]:
        """Weights or exposures, which are 1 unless given."""
        found = self.each(1.0 if values is None else values, name)
        self.refuse(found < 0, f"{name} is negative")
        return found

    def each(self, values: Given[npt.ArrayLike], name: str) -> Float[Host, " n"]:
        """One number may stand for all rows."""
        if np.asarray(values).ndim == 0 and not isinstance(values, dict):
            values = np.full(len(self.positions), values)
        return self.numbers(values, name)

    def refuse(self, bad: Bool[Host, " n"], cause: str, remedy: str = "") -> None:
        if bad.any():
            raise ValueError(f"{cause} at {self.name(bad)}. {remedy}".strip())

    def _order(self, table: tables.Table, name: str) -> Int[Host, " n"] | slice:
        """Rows match by position, unless an index of vertex labels says otherwise."""
        index, ours = table.rows, self.positions
        if index is None or (tables.counts_rows(index) and not table.named):
            return slice(None)
        if self.own_index is not None and np.array_equal(index, self.own_index):
            return slice(None)  # two columns of one table
        keys = as_labels(index, f"the index of {name}")
        theirs = self.graph._labels.find(keys)
        if (theirs < 0).any() or np.array_equal(theirs, ours):
            return slice(None)
        permuted = np.array_equal(np.sort(theirs), np.sort(ours))
        surely_labels = table.named or keys.dtype == object
        if permuted and surely_labels and np.bincount(ours).max() == 1:
            return np.argsort(theirs)[np.argsort(np.argsort(ours))]
        if permuted or surely_labels:
            raise ValueError(
                f"The index of {name} lists vertices, but not those given, row by row. "
                f"Pass {name}.loc[vertices] to match by label, or {name}.to_numpy() to "
                "match by position."
            )
        return slice(None)


def originals(positions: Int[Host, " n"], y: Host) -> Int[Host, " n"]:
    """For each row, the row that it is a copy of, or else itself.

    Two equal readings at one vertex would prove that there is no noise. They count as
    replicates only if other replicates differ and values are coarse enough to coincide.
    """
    codes = np.unique(y, return_inverse=True)[1]
    _, first, pair = np.unique(
        positions * len(y) + codes, return_index=True, return_inverse=True
    )
    some_differ = len(first) > len(np.unique(positions))
    coarse = codes.max() + 1 < 0.8 * len(first)
    return np.arange(len(y)) if some_differ and coarse else first[pair]


def far_out(y: Float[Host, " n"]) -> Bool[Host, " n"]:
    """More than ten robust standard deviations from the median."""
    low, middle, high = np.quantile(y, [0.1, 0.5, 0.9], method="nearest")
    spread = min((high - low) / 2.56, 5 * np.median(np.abs(y - middle)))
    return (np.abs(y - middle) > 10 * spread) & (spread > 0) & (len(y) >= 8)


def warn_of_outliers(
    rows: Rows, outliers: Int[Host, " k"], y: Float[Host, " n"]
) -> None:
    if len(outliers):
        warn(
            f"y is {listing(y[outliers].tolist())} at {rows.name(outliers)}, far from "
            "all other values and from its neighbours', and this sways the whole fit. "
            "If it is a code or a mistake, drop it; otherwise use "
            "likelihood='student', or take logs.",
        )
