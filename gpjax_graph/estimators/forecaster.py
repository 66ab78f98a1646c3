"""Series on the vertices of a graph."""

import copy
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pandas as pd
from jaxtyping import Float
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from gpjax_graph.checks import check_count, check_level, check_option, warn
from gpjax_graph.estimators import panels
from gpjax_graph.estimators.base import (
    Estimator,
    Summary,
    in_64_bit,
    whole_or_not_at_all,
)
from gpjax_graph.estimators.clocks import Period
from gpjax_graph.estimators.dynamics import Dynamics
from gpjax_graph.estimators.fitting import COUNTS, Likelihood, in_units
from gpjax_graph.estimators.history import Cells, Exposure, History, Named, Units
from gpjax_graph.estimators.outcomes import Outcome
from gpjax_graph.estimators.panels import Grid, Panel, Table, TableLike
from gpjax_graph.graph import GraphLike, as_graph
from gpjax_graph.inference.parameters import Model
from gpjax_graph.inference.posterior import GraphPosterior
from gpjax_graph.inference.prior import condition
from gpjax_graph.inference.result import Estimate, table
from gpjax_graph.laplacian import as_laplacian
from gpjax_graph.resources import require_memory
from gpjax_graph.typing import Given, Host, Labelled


class _Belief(NamedTuple):
    """About some cells, on the link's scale. It gives tables in users' units."""

    history: History
    grid: Grid
    cells: Cells
    units: Units
    outcome: Outcome
    mean: Float[Host, " n"]
    variance: Float[Host, " n"]

    def _scaled(self, values: Float[Host, " n"]) -> Float[Host, "T V"]:
        filled = np.zeros(self.cells.shape)
        filled[self.cells] = values
        return filled * self.units.scales[self.grid.vertices]

    def _moments(self, mean: Host, variance: Host) -> tuple[Host, Host]:
        return self.units.centre + self._scaled(mean), self._scaled(variance**0.5)

    def signal(self) -> tuple[Host, Host]:
        return self._moments(*self.outcome.moments(self.mean, self.variance))

    def readings(self) -> tuple[Host, Host]:
        amounts = self.history.exposures(self.grid, self.cells)
        return self._moments(*self.outcome.reading(self.mean, self.variance, amounts))

    def typical(self) -> tuple[Host, Host]:
        """At the median rate: far ahead, the mean is ruled by the rate's long tail."""
        surely = self._replace(variance=0 * self.variance)
        return surely.readings()[0], self.readings()[1]

    def interval(self, level: float) -> tuple[Host, Host]:
        parts = self.mean, self.variance, self.history.exposures(self.grid, self.cells)
        low, high = (
            self.outcome.quantile(0.5 + x * level, *parts) for x in (-0.5, 0.5)
        )
        return self.units.centre + self._scaled(low), self.units.centre + self._scaled(
            high
        )


class GraphGPForecaster(Estimator):
    """Fills gaps in a table of times by vertices, and continues it.

    Args:
        graph: A ``Graph``, or a networkx graph with any labels.
        period: Of a season, in steps or as a duration such as ``"1D"``.
        likelihood: As in ``GraphGPRegressor``.
        max_iter: The most evaluations of the evidence.

    ``impute`` and ``forecast`` describe readings, with their noise and exposure.
    ``predict`` describes the signal, which for counts is the rate or the probability.
    Time and memory are linear in the number of rows.
    """

    def __init__(
        self,
        graph: Given[GraphLike],
        period: Given[Period] = None,
        likelihood: Given[Likelihood] = "gaussian",
        *,
        max_iter: Given[int] = 100,
    ) -> None:
        self.graph = graph
        self.period = period
        self.likelihood = likelihood
        self.max_iter = max_iter

    @whole_or_not_at_all
    def fit(
        self,
        table: Given[TableLike],
        exposure: Exposure = None,
        covariates: Named = None,
    ) -> "GraphGPForecaster":
        """``table`` has a row per time and a column per vertex, and NaN in gaps.

        ``exposure`` and each named covariate are such a table, which may run on into
        the future, or a value per vertex, or a Series indexed by date.
        """
        check_option(
            "likelihood", kind := self.likelihood, ("gaussian", "student", *COUNTS)
        )
        most, self.graph_ = check_count("max_iter", self.max_iter), as_graph(self.graph)
        self._history = history = History.of(
            self.graph_, kind, table, exposure, covariates
        )
        self.period_, (seen, _) = history.clock.period(self.period), history.seen()
        self._units, size = history.units(), self.graph_.num_vertices
        self.y_mean_, self.y_scale_ = self._units[:2]
        self._dynamics = Dynamics.of(seen, size, kind == "gaussian", self.period_)
        self._laplacian = as_laplacian(self.graph_.laplacian())
        self._fitted, self._posterior = self._dynamics.fit(
            self._laplacian, *history.data(self._units), most
        )
        self.n_iter_ = self._fitted.evaluations
        stretch = seen.sum(axis=0) @ np.log(self.y_scale_[history.grid.vertices])
        self.log_marginal_likelihood_ = float(self._fitted.evidence - stretch)
        if problem := self._fitted.problem:
            warn(f"The fit did not converge: {problem}", ConvergenceWarning)
        return self

    @property
    def _past(self) -> History:
        check_is_fitted(self)
        return self._history

    @property
    @in_64_bit
    def posterior_(self) -> GraphPosterior:
        """Of ``(table - y_mean_) / y_scale_``, at rows of vertex number and step."""
        if "_posterior" not in vars(self):
            design, data = self._past.data(self._units)
            model = self._dynamics.model(self._laplacian, design, self._fitted.values)
            self._posterior = condition(model[0], data)
        return self._posterior

    @property
    @in_64_bit
    def model_(self) -> Model:
        """The fitted GPJax model, in scaled units. It needs 64-bit mode."""
        design = self._past.data(self._units)[0]
        return self._dynamics.model(self._laplacian, design, self._fitted.values)[0]

    @in_64_bit
    def condition(
        self,
        table: Given[TableLike],
        exposure: Exposure = None,
        covariates: Named = None,
    ) -> "GraphGPForecaster":
        """A copy with the same parameters that has seen this table, and no other."""
        past, twin = self._past, copy.copy(self)
        values, grid, _ = panels.read(table, past.graph, past.clock)
        history = past.told(grid, exposure, covariates)
        twin._history = history._replace(table=values, grid=grid)
        twin.posterior_  # noqa: B018 (so that errors and the cost arise here)
        return twin

    @in_64_bit
    def _belief(
        self, history: History, grid: Grid, spread: bool, cells: Cells | None = None
    ) -> _Belief:
        cells = np.ones(grid.shape, bool) if cells is None else cells
        x = history.inputs(grid, cells, self._units)
        outcome = Outcome.fitted(history.likelihood, self._fitted.values)
        mean, variance = np.zeros((len(x), 1)), np.zeros(len(x))
        if len(x) and (spread or not outcome.is_continuous):
            mean, variance = self.posterior_.moments(x, joint=False)
        elif len(x):
            mean = self.posterior_.means(x)
        latent = np.asarray(mean)[:, 0], np.asarray(variance)
        return _Belief(history, grid, cells, self._units, outcome, *latent)

    def _grid(
        self, vertices: Given[Labelled | None], times: Given[npt.ArrayLike]
    ) -> Grid:
        clock = self._past.clock
        index = clock.labels(times)
        grid = self._past.grid._replace(times=clock.steps(index), index=index)
        if vertices is not None:
            positions = self.graph_.positions(vertices)
            labels = pd.Index(self.graph_.labels[positions], tupleize_cols=False)
            grid = grid._replace(vertices=positions, columns=labels)
        _require_table(*grid.shape)
        return grid

    def impute(
        self, table: Given[TableLike | None] = None, return_std: bool = False
    ) -> Table | tuple[Table, Table]:
        """The table with each gap's expected reading; given ones stay, with std 0."""
        if table is not None:
            return self.condition(table).impute(None, return_std)
        past = self._past
        gaps = np.isnan(past.table)
        mean, std = self._belief(past, past.grid, return_std, gaps).readings()
        return _tables(past.grid, (np.where(gaps, mean, past.table), std), return_std)

    def next_times(self, steps: Given[int]) -> pd.Index:
        """The index of ``forecast(steps)``."""
        count, grid = check_count("steps", steps), self._past.grid
        _require_table(count, len(grid.vertices))
        return self._past.clock.after(grid.index, count)

    def forecast(
        self,
        steps: Given[int],
        return_std: bool = False,
        exposure: Exposure = None,
        covariates: Named = None,
    ) -> Table | tuple[Table, Table]:
        """The table's next ``steps`` rows; for counts, at the median rate."""
        grid = self._grid(None, self.next_times(steps))
        history = self._past.told(grid, exposure, covariates)
        return _tables(
            grid, self._belief(history, grid, return_std).typical(), return_std
        )

    def predict(
        self,
        vertices: Given[Labelled],
        times: Given[npt.ArrayLike],
        return_std: bool = False,
        covariates: Named = None,
    ) -> Table | tuple[Table, Table]:
        """The signal, as a table of these times by these vertices."""
        grid = self._grid(vertices, times)
        history = self._past.told(grid, None, covariates)
        return _tables(
            grid, self._belief(history, grid, return_std).signal(), return_std
        )

    def predict_interval(
        self,
        vertices: Given[Labelled],
        times: Given[npt.ArrayLike],
        level: Given[float] = 0.95,
        exposure: Exposure = None,
        covariates: Named = None,
    ) -> tuple[Table, Table]:
        """Tables of the ends of a central interval for a new reading or count."""
        share, grid = check_level(level), self._grid(vertices, times)
        history = self._past.told(grid, exposure, covariates)
        low, high = self._belief(history, grid, True).interval(share)
        return grid.table(low), grid.table(high)

    def series(
        self, vertex: Given[Hashable], steps: Given[int] = 0, level: Given[float] = 0.95
    ) -> pd.DataFrame:
        """One vertex at the table's times and ``steps`` more, in order.

        The columns are ``reading``, ``fit`` (as in ``forecast``), ``low`` and ``high``.
        """
        share, past, own = check_level(level), self._past, self._past.grid
        index = own.index[np.argsort(own.times)]
        if check_count("steps", steps, least=0):
            index = index.append(self.next_times(steps))
        belief = self._belief(past, grid := self._grid([vertex], index), True)
        readings = Panel(own.times, own.vertices, past.table).on(grid)
        columns = np.hstack([readings, belief.typical()[0], *belief.interval(share)])
        return pd.DataFrame(columns, index, ["reading", "fit", "low", "high"])

    @in_64_bit
    def _coefficients(self) -> tuple[Float[Host, " c"], Float[Host, " c"]]:
        if not self._past.covariates:
            return np.empty(0), np.empty(0)
        mean, covariance = map(np.asarray, self.posterior_.linear_terms())
        unit = self._units.typical / self._units.covariates.scales
        return unit * mean[:, 0], unit * np.sqrt(covariance.diagonal())

    @property
    def coef_(self) -> Float[Host, " covariates"]:
        """Per unit of each covariate; for counts, on the log or log-odds scale."""
        return self._coefficients()[0]

    @property
    def coef_std_(self) -> Float[Host, " covariates"]:
        return self._coefficients()[1]

    def summary(self) -> Summary:
        """The parameters, at a vertex of typical spread, and the coefficients."""
        past, units = self._past, self._units
        rows = zip(units.covariates.names, *self._coefficients(), strict=True)
        listed = {name: Estimate.normal(x, std) for name, x, std in rows}
        season = f", period {self.period_:g} steps" if self.period_ else ""
        head = (
            f"{past.likelihood} likelihood{season}, {np.isfinite(past.table).sum():,} "
            f"readings at {len(past.table):,} times"
        )
        parts = [head, table(in_units(self._fitted, units.typical))]
        return Summary("\n".join(parts + [table(listed, "coefficient")] * bool(listed)))


def _require_table(times: int, vertices: int) -> None:
    work = f"A table of {times:,} times by {vertices:,} vertices"
    require_memory(200.0 * times * vertices, work, "Ask for fewer at once.")


def _tables(
    grid: Grid, pair: tuple[Host, Host], both: bool
) -> Table | tuple[Table, Table]:
    return (grid.table(pair[0]), grid.table(pair[1])) if both else grid.table(pair[0])
