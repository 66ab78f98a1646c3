"""Tables with a row per time and a column per vertex, on the way in and out."""

from typing import NamedTuple, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
import numpy.typing as npt
import pandas as pd
from jaxtyping import Bool, Float, Int

from gpjax_graph import tables
from gpjax_graph.checks import listing
from gpjax_graph.estimators.clocks import Clock
from gpjax_graph.graph import Graph
from gpjax_graph.labels import as_labels
from gpjax_graph.typing import Given, Host

TableLike: TypeAlias = pd.DataFrame | npt.ArrayLike
Table: TypeAlias = Given[pd.DataFrame | Host]  # or another library's data frame
_ALL = None  # in place of the times or the vertices of a panel


class Grid(NamedTuple):
    """Some times by some vertices, and how a table of them is labelled."""

    times: Float[Host, " T"]  # in steps
    vertices: Int[Host, " V"]
    index: pd.Index
    columns: pd.Index
    library: str  # "numpy", or the one that the data frame came from

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.times), len(self.vertices)

    def table(self, values: Float[Host, "T V"]) -> Table:
        if self.library == "numpy":
            return values
        if self.library == "pandas":
            return pd.DataFrame(values, self.index, self.columns)
        names = list(map(str, self.columns))
        backend = nw.Implementation.from_string(self.library)
        return nw.from_numpy(values, names, backend=backend).to_native()  # type: ignore[arg-type]

    def name(self, cells: Bool[Host, "T V"]) -> str:
        rows, columns = np.nonzero(cells)
        pairs = zip(
            self.columns[columns[:3]].tolist(), self.index[rows[:3]], strict=True
        )
        more = f" and {len(rows) - 3:,} more" * (len(rows) > 3)
        return ", ".join(f"{vertex!r} at {time}" for vertex, time in pairs) + more

    def refuse(self, bad: Bool[Host, "T V"], cause: str, remedy: str = "") -> None:
        if bad.any():
            raise ValueError(f"{cause} for {self.name(bad)}. {remedy}".strip())


class Panel(NamedTuple):
    """Exposures or a covariate."""

    times: Float[Host, " _"] | None
    vertices: Int[Host, " _"] | None
    values: Float[Host, "T V"]

    def on(self, grid: Grid) -> Float[Host, "_ _"]:
        """NaN where it has no value."""
        rows, columns = (
            np.zeros(len(wanted), int)
            if own is _ALL
            else pd.Index(own).get_indexer(wanted)
            for own, wanted in zip(self[:2], grid[:2], strict=True)
        )
        padded = np.pad(self.values, (0, 1), constant_values=np.nan)
        return padded[np.ix_(rows, columns)]


def _vertices(columns: Host, graph: Graph, name: str) -> Int[Host, " V"]:
    known = graph._labels
    if known.values.dtype != object:
        columns = tables.header(columns)
    positions = known.positions(as_labels(columns, name), f"the columns of {name}")
    if len(twice := np.flatnonzero(np.bincount(positions) > 1)):
        raise ValueError(
            f"{name} lists {listing(graph.labels[twice].tolist())} more than once. "
            "Keep one of each, or average them."
        )
    return positions


def _times(index: pd.Index, clock: Clock, name: str) -> Float[Host, " T"]:
    times = clock.steps(index)
    if len(twice := index[pd.Index(times).duplicated()].unique()):
        raise ValueError(
            f"{name} repeats the times {listing(list(map(str, twice)), 3)}. Average "
            "those rows with .groupby(level=0).mean(), or if the clocks went back, "
            "give the index its time zone with tz_localize."
        )
    return times


def read(
    table: Given[TableLike], graph: Graph, clock: Clock | None, name: str = "table"
) -> tuple[Float[Host, "T V"], Grid, Clock]:
    """Without a clock, the table's own index sets one."""
    found, library = tables.read(table), "numpy"
    if found.values.ndim != 2 or (
        found.columns is None and found.values.shape[1] != graph.num_vertices
    ):
        raise ValueError(
            f"{name} needs a row per time and a column per vertex, of which there are "
            f"{graph.num_vertices:,}; got shape {found.values.shape}."
        )
    index, vertices = (
        pd.RangeIndex(found.values.shape[0]),
        np.arange(graph.num_vertices),
    )
    columns = pd.Index(graph.labels, tupleize_cols=False)
    if found.columns is not None:
        vertices, columns = (
            _vertices(found.columns, graph, name),
            pd.Index(found.columns),
        )
        if isinstance(table, pd.DataFrame):
            index, columns, library = table.index, table.columns, "pandas"
        elif nw.dependencies.is_into_dataframe(table):
            library = nw.from_native(table).implementation.value
    values = tables.as_floats(found.values, name, "Mark gaps with NaN.")
    clock = clock or Clock.of(index)
    grid = Grid(_times(index, clock, name), vertices, index, columns, library)
    grid.refuse(np.isinf(values), f"{name} is infinite", "Mark gaps with NaN.")
    return values, grid, clock


def beside(
    given: Given[TableLike], grid: Grid, graph: Graph, clock: Clock, name: str
) -> Panel:
    """A table, a value per vertex, a series by date, or one number for all."""
    found = tables.read(given)
    if found.columns is not None:
        values, own, _ = read(given, graph, clock, name)
        unindexed = own.library != "pandas" and len(values) == len(grid.times)
        return Panel((grid if unindexed else own).times, own.vertices, values)
    values = tables.as_floats(found.values, name, "One-hot encode categories.")
    if values.ndim == 0:
        return Panel(_ALL, _ALL, values.reshape(1, 1))
    if isinstance(given, pd.Series) and isinstance(
        given.index, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex
    ):
        return Panel(_times(given.index, clock, name), _ALL, values[:, None])
    if (
        values.ndim == 1
        and found.rows is not None
        and (
            found.named
            or graph._labels.are_positions
            or not tables.counts_rows(found.rows)
        )
    ):
        return Panel(_ALL, _vertices(found.rows, graph, name), values[None])
    return _by_position(values, grid, graph.num_vertices, name)


def _by_position(values: Host, grid: Grid, size: int, name: str) -> Panel:
    (*rows, width), (steps, count) = values.shape, grid.shape
    # An array's times are its row numbers, so another can run on into the future.
    longer = grid.library == "numpy" and len(rows) == 1 and rows[0] > grid.times.max()
    if width not in (size, count) or not (rows in ([], [steps]) or longer):
        raise ValueError(
            f"{name} must be a table of shape {(steps, count)}, or one value per "
            f"vertex; got shape {values.shape}."
        )
    if count == size and (grid.vertices != np.arange(size)).any():
        raise ValueError(
            f"{name} has no labels, and the table's columns are not in the order of "
            "graph.labels, so it could follow either. Pass a labelled table or Series."
        )
    vertices = grid.vertices if width == count else np.arange(size)
    if not rows:
        return Panel(_ALL, vertices, values[None])
    times = grid.times if rows == [steps] else 1.0 * np.arange(rows[0])
    return Panel(times, vertices, values)
