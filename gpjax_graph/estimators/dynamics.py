"""The forecaster's model: its terms, and how it is fitted."""

from typing import NamedTuple

import gpjax as gpx
import numpy as np
from gpjax.kernels import AbstractKernel, Matern12, Matern32, Periodic, White
from gpjax.kernels.base import Constant
from gpjax.parameters import SigmoidBounded
from jaxtyping import Bool

from gpjax_graph import rules
from gpjax_graph.estimators.fitting import (
    COUNTS,
    Design,
    Fitted,
    Normalise,
    Structure,
    Values,
    optimised,
    variance_of,
    with_likelihood,
)
from gpjax_graph.fixed import Fixed
from gpjax_graph.inference import GraphPrior
from gpjax_graph.inference.newton import Effort
from gpjax_graph.inference.parameters import Model
from gpjax_graph.inference.plan import choose
from gpjax_graph.inference.posterior import GraphPosterior
from gpjax_graph.kernels import GraphKernel
from gpjax_graph.laplacian import Laplacian
from gpjax_graph.latent.series.processes import harmonics_at
from gpjax_graph.likelihoods import Offset
from gpjax_graph.typing import Host, Parameter

_SMOOTHNESS = 2.0
_SHARPEST_SEASON, _BLUNT_SEASON = 0.15, 0.6  # lengthscales: 24 harmonics, and 6
_STRETCHES = 12


class Dynamics(NamedTuple):
    """Input columns are the vertex, the time, the covariates and the log exposure."""

    normalise: Normalise
    period: float | None
    own_season: float | None  # its shortest lengthscale, if each vertex has one

    @classmethod
    def of(
        cls, seen: Bool[Host, "T V"], size: int, gaussian: bool, period: float | None
    ) -> "Dynamics":
        times, vertices = int(seen.any(axis=1).sum()), int(seen.any(axis=0).sum())
        complete = gaussian and int(seen.sum()) == times * size
        own = _SHARPEST_SEASON if complete else _BLUNT_SEASON
        depth = 4 + 2 * harmonics_at(own)
        afforded = period and rules.affords_own_seasons(
            times, vertices, depth, complete
        )
        return cls("mean" if complete else "vertex", period, own if afforded else None)

    def model(
        self, laplacian: Laplacian, design: Design, values: Values
    ) -> tuple[Model, list[str]]:
        """The model, and the name of each term of its kernel."""

        def size(term: str) -> Parameter:
            return variance_of(values.get(f"{term} variance", 1.0), design)

        def space(term: str) -> AbstractKernel:
            shape = values[f"{term} lengthscale"], size(term), Fixed(_SMOOTHNESS)
            return GraphKernel(laplacian, [0], *shape, normalise=self.normalise)

        def time(kind: type[AbstractKernel], term: str) -> AbstractKernel:
            return kind([1], values[f"{term} time scale"], Fixed(1.0))

        def season(term: str, shortest: float) -> AbstractKernel:
            start = np.clip(values[f"{term} time scale"], shortest + 1e-9, 9.99)
            width = SigmoidBounded(float(start), low=shortest, high=10.0)
            return Periodic([1], width, Fixed(1.0), Fixed(self.period or 1))

        terms = {
            "level": space("level"),
            "own level": White([0], size("own level")),
            "common": Constant(constant=size("common")) * time(Matern32, "common"),
            "regional": space("regional") * time(Matern12, "regional"),
            "local": space("local") * time(Matern12, "local"),
        }
        if self.period:
            shape = season("season", _SHARPEST_SEASON)
            terms["season"] = Constant(constant=size("season")) * shape
        if self.own_season:
            terms["own season"] = space("own season") * season(
                "own season", self.own_season
            )
        counts, last = design.likelihood in COUNTS, 2 + design.covariates
        if design.covariates:
            wide = Fixed(25.0 if counts else 1e6)
            terms["covariates"] = gpx.kernels.Linear(slice(2, last), wide)
        mean = gpx.mean_functions.Zero()
        if counts:
            mean = gpx.mean_functions.Constant(values.get("constant", design.level))
            mean += Offset(last)
        prior = GraphPrior(gpx.kernels.SumKernel(list(terms.values())), mean, 1e-9)
        return with_likelihood(prior, design, values), list(terms)

    def fit(
        self, laplacian: Laplacian, design: Design, data: gpx.Dataset, most: int
    ) -> tuple[Fitted, GraphPosterior]:
        """A dear series starts from the peak for a few stretches of it."""

        def climb(
            start: Values, rows: Host | slice, tolerance: float
        ) -> tuple[Fitted, GraphPosterior]:
            part = gpx.Dataset(data.X[rows], data.y[rows])
            amounts = None if design.amounts is None else design.amounts[rows]
            own = design._replace(amounts=amounts)
            telling = np.count_nonzero(part.y)  # a count of zero says little
            effort = Effort(most, False, max(tolerance * telling, 0.2))
            model, terms = self.model(laplacian, own, start)
            structure = Structure(self.normalise, _SMOOTHNESS, "auto")
            return optimised(model, terms, own, structure, start, part, effort)

        times, step = np.unique(data.X[:, 1], return_inverse=True)
        start = _start(laplacian, float(np.ptp(times)) or 1.0)
        vertices = len(np.unique(data.X[:, 0]))
        if self.normalise == "mean" or not rules.is_dear_series(len(times), vertices):
            return climb(start, slice(None), 1e-5)
        # What is too large as a whole is refused before any part of it is fitted.
        choose(self.model(laplacian, design, start)[0].prior, data.X, False)
        length = max(len(times) // (16 * _STRETCHES), 12)
        # Multiples of the golden ratio fall at all phases of any season.
        places = np.arange(_STRETCHES) * (5**0.5 - 1) / 2 % 1 * (len(times) - length)
        rows = np.isin(step, places.astype(int)[:, None] + np.arange(length))
        return climb(climb(start, rows, 5e-4)[0].values, slice(None), 0.02)


def _start(laplacian: Laplacian, span: float) -> Values:
    degrees = laplacian.matrix.diagonal()
    edge = float(np.median(degrees[degrees > 0]) ** -0.5) if degrees.any() else 1.0
    reaches = {"level": 4, "regional": 5, "local": 2.5, "own season": 4}
    sizes = {"common": 0.3, "regional": 0.3, "local": 0.15}
    sizes |= {"season": 0.3, "own season": 0.05}
    times = {"common": min(12, span / 2), "regional": min(60, 2 * span)}
    times |= {"local": min(3, span / 5), "season": 0.5, "own season": 0.7}
    return {
        "noise": 0.15,
        "dispersion": 0.1,
        **{f"{term} lengthscale": edge * x for term, x in reaches.items()},
        **{f"{term} variance": x for term, x in sizes.items()},
        **{f"{term} time scale": 1.0 * x for term, x in times.items()},
    }
