"""A table of readings with its exposures and covariates, as the rows of a model."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeAlias

import gpjax as gpx
import numpy as np
import pandas as pd
from gpjax.likelihoods import Poisson
from jaxtyping import Bool, Float

from gpjax_graph.checks import listing
from gpjax_graph.estimators import panels
from gpjax_graph.estimators.clocks import Clock
from gpjax_graph.estimators.features import NO_COVARIATES, Covariates, standardised
from gpjax_graph.estimators.fitting import COUNTS, LEAST_NOISE, Design, Likelihood
from gpjax_graph.estimators.outcomes import Outcome
from gpjax_graph.estimators.panels import Grid, Panel, TableLike
from gpjax_graph.graph import Graph
from gpjax_graph.inference.sites import check_outcomes
from gpjax_graph.likelihoods import Binomial
from gpjax_graph.typing import Given, Host

Exposure: TypeAlias = Given[TableLike | None]
Named: TypeAlias = Given[Mapping[Hashable, TableLike] | None]
Cells: TypeAlias = Bool[Host, "T V"]
_FARTHEST = 1e4  # in units of a vertex's scale


class Units(NamedTuple):
    """The model describes (reading - centre) / scales."""

    centre: float
    scales: Float[Host, " N"]
    typical: float  # of the scales
    covariates: Covariates


class History(NamedTuple):
    graph: Graph
    clock: Clock
    likelihood: Likelihood
    table: Float[Host, "T V"]
    grid: Grid
    exposure: Panel
    covariates: dict[Hashable, Panel]

    @classmethod
    def of(
        cls,
        graph: Graph,
        likelihood: Likelihood,
        table: Given[TableLike],
        exposure: Exposure,
        covariates: Named,
    ) -> "History":
        values, grid, clock = panels.read(table, graph, None)
        ones = Panel(None, None, np.ones((1, 1)))
        names = (
            dict.fromkeys(covariates, ones) if isinstance(covariates, Mapping) else {}
        )
        bare = cls(graph, clock, likelihood, values, grid, ones, names)
        return bare.told(grid, exposure, covariates)

    def told(self, grid: Grid, exposure: Exposure, covariates: Named) -> "History":
        """With these in place of its own; unlabelled ones follow ``grid``."""

        def read(given: Given[TableLike], name: str) -> Panel:
            return panels.beside(given, grid, self.graph, self.clock, name)

        if exposure is not None and self.likelihood not in COUNTS:
            raise ValueError("exposure is for counts; set likelihood=.")
        amounts = self.exposure if exposure is None else read(exposure, "exposure")
        if (amounts.values < 0).any():
            raise ValueError(
                "exposure has negative values; mark unknown ones with NaN."
            )
        if not isinstance(named := {} if covariates is None else covariates, Mapping):
            raise ValueError(
                "covariates must map names to tables, as in {'rain': rain}."
            )
        if new := [name for name in named if name not in self.covariates]:
            raise ValueError(f"The fit had no covariates {listing(new)}; fit again.")
        more = {k: read(x, f"The covariate {k!r}") for k, x in named.items()}
        return self._replace(exposure=amounts, covariates=self.covariates | more)

    def exposures(self, grid: Grid, cells: Cells) -> Float[Host, " n"]:
        return _values(self.exposure, grid, cells, "exposure", "exposure")

    def _columns(self, grid: Grid, cells: Cells) -> Float[Host, "n c"]:
        columns = [
            _values(panel, grid, cells, f"The covariate {name!r}", "covariates")
            for name, panel in self.covariates.items()
        ]
        return np.reshape(columns, (len(columns), cells.sum())).T

    def seen(self) -> tuple[Cells, Float[Host, " n"]]:
        """The cells that are observed, and their exposures."""
        grid, given = self.grid, np.isfinite(self.table)
        amounts, binomial = np.zeros(given.shape), self.likelihood == "binomial"
        amounts[given] = self.exposures(grid, given)
        if self.likelihood in COUNTS:
            y, cells = np.where(given, self.table, 0), np.arange(given.size)
            grid.refuse((amounts == 0) & (y > 0), "There is a count but no exposure")
            grid.refuse(binomial & (amounts % 1 != 0), "The trials are fractional")
            check_outcomes(
                Binomial(amounts.ravel()) if binomial else Poisson(),
                y.reshape(-1, 1),
                lambda bad: grid.name(np.isin(cells, bad).reshape(y.shape)),
            )
        if not (seen := amounts > 0).any():
            raise ValueError("The table has no readings, or none with any exposure.")
        return seen, amounts[seen]

    def units(self) -> Units:
        covariates, scales = NO_COVARIATES, np.ones(self.graph.num_vertices)
        if names := list(map(str, self.covariates)):
            columns = self._columns(self.grid, self.seen()[0])
            covariates = standardised(columns, names, np.arange(len(columns)))[1]
        if self.likelihood in COUNTS:
            return Units(0.0, scales, 1.0, covariates)
        table = self.table[np.argsort(self.grid.times)]
        if self.likelihood == "student":
            table = np.clip(
                table, *pd.DataFrame(table).quantile([0.05, 0.95]).to_numpy()
            )
        own, typical = scales_of(table)
        scales *= typical
        scales[self.grid.vertices] = own
        means = np.ma.masked_invalid(table).mean(axis=0)
        centre = float(np.ma.average(means, weights=(typical / own) ** 2))
        if (far := (abs(means - centre) > _FARTHEST * own).filled(False)).any():
            raise ValueError(
                f"The columns {listing(self.grid.columns[far].tolist())} vary by under "
                "1e-4 of their distance from the others, which would be lost in "
                "round-off. Fit table - table.mean(), and add the means back."
            )
        return Units(centre, scales, typical, covariates)

    def inputs(self, grid: Grid, cells: Cells, units: Units) -> Float[Host, "n d"]:
        """The vertex, the step, the covariates, and for counts an offset of zero."""
        (rows, columns), (_, centres, scales) = np.nonzero(cells), units.covariates
        vertices = grid.vertices[columns]
        # Scaled like the vertex's readings, so that all have the same coefficient.
        relative = units.typical / units.scales[vertices, None]
        covariates = (self._columns(grid, cells) - centres) / scales * relative
        offset = np.zeros((len(rows), int(self.likelihood in COUNTS)))
        return np.column_stack([vertices, grid.times[rows], covariates, offset])

    def data(self, units: Units) -> tuple[Design, gpx.Dataset]:
        """In one order, whatever that of the table."""
        (seen, amounts), kind = self.seen(), self.likelihood
        x = self.inputs(self.grid, seen, units)
        y = (self.table[seen] - units.centre) / units.scales[x[:, 0].astype(int)]
        if kind in COUNTS[:2]:
            x[:, -1] = np.log(amounts)
        order = np.lexsort(x[:, :2].T)
        level = Outcome(kind).crude_level(y, amounts) if kind in COUNTS else 0.0
        trials = amounts[order] if kind == "binomial" else None
        design = Design({}, len(self.covariates), kind, LEAST_NOISE, level, trials)
        return design, gpx.Dataset(x[order], y[order, None])


def _values(
    panel: Panel, grid: Grid, cells: Cells, name: str, argument: str
) -> Float[Host, " n"]:
    values = panel.on(grid)
    remedy = f"Give {argument}= a table that covers those times and vertices."
    grid.refuse(cells & ~np.isfinite(values), f"{name} has no value", remedy)
    return values[cells]


def scales_of(table: Float[Host, "T V"]) -> tuple[Float[Host, " V"], float]:
    """The spread of each column and of a typical one, for rows in order of time.

    In logs, each is shrunk towards the typical one as far as chance could explain it.
    """
    values = np.ma.masked_invalid(table)
    spreads, counts = values.std(axis=0).filled(0), values.count(axis=0)
    known = (counts >= 5) & (spreads > 1e-12 * np.abs(values).max(axis=0).filled(0))
    if not known.any():
        typical = float(values.std() or np.abs(values).max() or 1.0)
        return np.full(len(spreads), typical), typical
    logs, steps = (
        np.log(spreads[known]),
        np.diff(values[:, known] / spreads[known], axis=0),
    )
    kept = np.clip(1 - np.ma.filled((steps**2).mean() / 2, 1), 0, 0.999) ** 2
    # Correlated readings count for less (Bartlett, 1946), but for no less than two.
    chance = 0.5 / np.maximum((counts[known] - 1) * (1 - kept) / (1 + kept), 1)
    centre = np.average(logs, weights=1 / chance)
    real = max(np.average((logs - centre) ** 2 - chance, weights=1 / chance), 0)
    shrunk = np.full(len(spreads), centre)
    shrunk[known] += real / (real + chance) * (logs - centre)
    return np.exp(shrunk), float(np.exp(centre))
