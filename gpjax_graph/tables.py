"""Arrays, series and data frames of any library, as plain arrays with their names."""

import numbers
from collections.abc import Mapping
from typing import NamedTuple

import jax
import narwhals.stable.v2 as nw
import numpy as np
import numpy.typing as npt
import scipy.sparse as sp
from jaxtyping import Float

from gpjax_graph.checks import listing
from gpjax_graph.labels import Labels, as_labels, is_missing, spelling, unmasked
from gpjax_graph.typing import Array, Given, Host, PerVertex, Sparse


class Table(NamedTuple):
    values: Array | Sparse
    rows: Host | None = None  # an index, or a mapping's keys
    columns: Host | None = None
    named: bool = False  # whether the rows are surely labels, not leftover numbers


def read(table: Given[PerVertex]) -> Table:
    if isinstance(table, Mapping):
        keys = np.fromiter(table, object)
        return Table(np.asarray(list(table.values())), keys, named=True)
    if sp.issparse(table) or isinstance(table, jax.Array):
        return Table(sp.csr_array(table) if sp.issparse(table) else table)
    if hasattr(table, "iloc"):  # pandas, which alone has an index
        index, columns = getattr(table, "index"), getattr(table, "columns", None)  # noqa: B009
        named = index.name is not None or index.nlevels > 1
        columns = None if columns is None else np.asarray(columns)
        return Table(np.asarray(table), np.asarray(index), columns, named)
    if nw.dependencies.is_into_dataframe(table):
        frame = nw.from_native(table, eager_only=True)
        return Table(frame.to_numpy(), None, np.array(frame.columns, object))
    return Table(unmasked(table))


def as_floats(
    values: Given[npt.ArrayLike], name: str, remedy: str
) -> Float[Host, "..."]:
    """With NaN for whatever is missing."""
    array = unmasked(values)
    if array.dtype == object:
        array = np.where(np.vectorize(is_missing, [bool])(array), np.nan, array)
    if array.dtype.kind in "cmM":
        raise ValueError(f"{name} must be real numbers; got {array.dtype}. {remedy}")
    try:
        return array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers ({error}). {remedy}") from None


def counts_rows(index: Host, start: int = 0) -> bool:
    """Whether this is the index that a table gets when it has none."""
    return all(isinstance(k, numbers.Integral) for k in index[:1]) and np.array_equal(
        index, np.arange(start, start + len(index))
    )


def in_label_order(table: Given[PerVertex], labels: Labels, name: str) -> Table:
    """A mapping is read by key, and a pandas object by its index unless that just
    counts the rows. Other rows are taken to be in order already.
    """
    found, size = read(table), len(labels.values)
    if found.values.shape[:1] != (size,):
        raise ValueError(
            f"{name} needs one row per vertex, which makes {size:,}; got shape "
            f"{found.values.shape}."
        )
    if found.rows is None or (counts_rows(found.rows) and not found.named):
        return found
    keys = as_labels(found.rows, f"the index of {name}")
    if not found.named and keys.dtype != object and counts_rows(np.sort(keys)):
        raise ValueError(
            f"The index of {name} is 0..{size - 1} shuffled, and has no name, so it "
            "could be labels or row numbers left over from sorting. If it is labels, "
            "name it with .rename_axis('vertex'); if the rows are in the order of "
            "graph.labels, use .reset_index(drop=True)."
        )
    positions = labels.positions(keys, f"the index of {name}")
    if np.bincount(positions).max() > 1:
        raise ValueError(f"The index of {name} repeats a vertex; list each one once.")
    return found._replace(
        values=found.values[np.argsort(positions)], rows=labels.values
    )


def named_square(table: Table, relabelled: bool) -> tuple[Host, Host]:
    """An adjacency table with its columns in the order of its rows, and the labels."""
    values, rows, columns, named = table
    assert columns is not None
    unnamed = rows is None or (counts_rows(rows) and not named)
    if unnamed and values.shape[1] == len(values) + 1:  # the names are a column
        values, rows, columns, unnamed = values[:, 1:], values[:, 0], columns[1:], False
    values = as_floats(values, "The adjacency matrix", "Fill absent edges with 0.")
    readings = [] if rows is None else _by_name(values, rows, columns)
    # An axis that merely counts may have no names at all, and follow the other.
    if len(columns) == len(values):
        if unnamed or rows is None:
            readings.append((values, header(columns)))
        elif (
            counts_rows(columns)
            or counts_rows(columns, 1)
            or (relabelled and not readings)
        ):
            readings.append((values, rows))
    if len(readings) == 2 and not np.array_equal(readings[0][0], values):
        readings = [x for x in readings if np.allclose(x[0], x[0].T, atol=0)]
        if len(readings) != 1:
            raise ValueError(
                "One axis of this adjacency table just counts, and the other lists the "
                "same numbers in another order, so they may match by name or by "
                "position. Put both in one order, or pass .to_numpy() with labels=."
            )
    if not readings:
        odd = set(map(str, columns)) ^ set(map(str, () if rows is None else rows))
        raise ValueError(
            "The rows and columns of an adjacency table must name the same vertices, "
            f"but only one side has {listing(sorted(odd))}. Use Graph.from_edges, or "
            "table.reindex(index=every, columns=every, fill_value=0)."
        )
    return readings[0]


def _by_name(values: Host, rows: Host, columns: Host) -> list[tuple[Host, Host]]:
    for key in (lambda label: label), spelling:
        place = {key(label): k for k, label in enumerate(columns)}
        if len(place) == len(columns) == len(rows) and {*map(key, rows)} == {*place}:
            return [(values[:, [place[key(label)] for label in rows]], rows)]
    return []


def header(names: Host) -> Host:
    """A file's header is text, but its ids are numbers wherever else they appear."""
    if all(isinstance(x, str) and x.isdecimal() and str(int(x)) == x for x in names):
        return np.array([int(name) for name in names], object)
    return names
