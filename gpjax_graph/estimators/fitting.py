"""Builds the candidate models, and chooses among them by evidence."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import equinox as eqx
import gpjax as gpx
import numpy as np
from gpjax.parameters import SigmoidBounded

from gpjax_graph import rules
from gpjax_graph.fixed import Fixed
from gpjax_graph.inference import GraphModel, GraphPrior
from gpjax_graph.inference.fit import fit
from gpjax_graph.kernels import GraphKernel
from gpjax_graph.laplacian import Laplacian

_NORMALISATIONS: tuple[Literal["mean", "vertex"], ...] = "mean", "vertex"
_NAMES = {
    "obs_stddev": "noise",
    "kernels[0].variance": "variance",
    "kernels[1].variance": "feature_variance",
}


class Structure(NamedTuple):
    normalise: Literal["mean", "vertex"]
    smoothness: float | None  # None to fit it
    solver: Literal["spectral", "precision"]


class Fitted(NamedTuple):
    """Plain numbers, which unpickle the same with 64-bit mode on or off."""

    structure: Structure
    values: dict[str, float]
    evidence: float
    evaluations: int
    problem: str | None


def build_model(
    laplacian: Laplacian, columns: int, structure: Structure, values: dict[str, float]
) -> GraphModel:
    """For inputs whose first column is the vertex and whose others are features."""
    nu = structure.smoothness
    kernel = GraphKernel(
        laplacian,
        active_dims=[0] if columns > 1 else None,
        lengthscale=values.get("lengthscale", 1.0),
        variance=values.get("variance", 1.0),
        smoothness=values.get("smoothness", 1.0) if nu is None else Fixed(nu),
        normalise=structure.normalise,
    )
    if columns > 1:
        kernel += gpx.kernels.Linear(
            slice(1, columns), values.get("feature_variance", 1.0)
        )
    prior = GraphPrior(kernel, gpx.mean_functions.Zero(), 1e-9, structure.solver)
    return prior * gpx.likelihoods.Gaussian(values.get("noise", 1.0))


def best_of(fits: list[Fitted]) -> int:
    """A tie, as on a regular graph, goes to the first and not to round-off."""
    evidence = np.array([fit.evidence for fit in fits])
    return int(np.argmax(evidence >= evidence.max() - 1e-2))


class Problem(NamedTuple):
    laplacian: Laplacian
    data: gpx.Dataset
    least_noise: float
    max_iter: int

    def _optimise(self, structure: Structure, start: dict[str, float]) -> Fitted:
        model = build_model(self.laplacian, self.data.in_dim, structure, start)
        if not np.any(self.data.y):  # constant targets leave nothing to learn
            evidence = float(model.condition(self.data).log_marginal_likelihood)
            values = {"lengthscale": 1.0, "smoothness": 1.0, "noise": 1.0}
            return Fitted(structure, values, evidence, 1, None)
        noise = max(start.get("noise", 0.3), 1.2 * self.least_noise)
        bounded = SigmoidBounded(noise, low=self.least_noise, high=10.0)
        model = eqx.tree_at(lambda m: m.likelihood.obs_stddev, model, bounded)
        result = fit(model, self.data, max_evaluations=self.max_iter)
        values = {_NAMES.get(k, k): v.value for k, v in result.estimates.items()}
        problem = None if result.converged else "it was still moving. Raise max_iter."
        return Fitted(structure, values, result.evidence, result.evaluations, problem)

    def search(self, normalise: str, nu: float | None, solver: str) -> Fitted:
        """The structure and values with the highest evidence."""
        normalisations = [n for n in _NORMALISATIONS if normalise in (n, "auto")]
        wholes: Sequence[float] = [1, 2, 3] if solver == "precision" else []
        if solver == "auto" and self.data.in_dim == 1 and normalise != "vertex":
            wholes = rules.whole_smoothnesses(self.laplacian, self.data.n)
        if nu is not None:
            wholes = [nu] if solver == "precision" or nu in wholes else []
        fits: list[Fitted] = []
        for whole in wholes:
            if fits and best_of(fits) < len(fits) - 1:
                break
            structure = Structure(normalisations[0], float(whole), "precision")
            fits.append(self._optimise(structure, fits[-1].values if fits else {}))
        fits = fits or [
            self._optimise(Structure(name, nu, "spectral"), {})
            for name in normalisations
        ]
        return fits[best_of(fits)]._replace(
            evaluations=sum(f.evaluations for f in fits)
        )
