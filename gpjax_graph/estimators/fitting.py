"""Builds one candidate model, and maximises its evidence."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import gpjax as gpx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.optimize import minimize

from gpjax_graph.fixed import Fixed
from gpjax_graph.inference import GraphPrior, choice
from gpjax_graph.inference.trust import MOST_CONDITION, trusted_region
from gpjax_graph.kernels import GraphKernel
from gpjax_graph.kernels.base import graph_kernels_in
from gpjax_graph.laplacian import Laplacian
from gpjax_graph.typing import Array, Host

# Start, lowest and highest, for targets of unit variance and edges of unit weight.
RANGES = {
    "lengthscale": (3.0, 0.05, 1e4),
    "variance": (1.0, 1e-4, 1e3),
    "noise": (0.4, 2e-3, 10.0),
    "smoothness": (1.5, 0.3, 30.0),
    "feature_variance": (0.3, 1e-5, 1e3),
}


class Structure(NamedTuple):
    normalise: str
    smoothness: float | None  # None to fit it
    solver: str


class Fitted(NamedTuple):
    """Plain numbers, which unpickle the same with 64-bit mode on or off."""

    structure: Structure
    values: dict[str, float]
    evidence: float
    evaluations: int
    problem: str | None


def build_model(
    laplacian: Laplacian, columns: int, structure: Structure, values: dict[str, float]
) -> Any:
    """For inputs whose first column is the vertex and whose others are features."""
    nu = structure.smoothness
    kernel: Any = GraphKernel(
        laplacian,
        active_dims=[0] if columns > 1 else None,
        lengthscale=values["lengthscale"],
        variance=values["variance"],
        smoothness=values["smoothness"] if nu is None else Fixed(float(nu)),
        normalise=structure.normalise,
    )
    if columns > 1:
        kernel += gpx.kernels.Linear(slice(1, columns), values["feature_variance"])
    prior = GraphPrior(kernel, gpx.mean_functions.Zero(), 1e-9, structure.solver)
    return prior * gpx.likelihoods.Gaussian(values["noise"])


def plan(model: Any, data: gpx.Dataset) -> Any:
    """The posterior, not yet factorised, with any resolvents solved for the data."""
    posterior = choice.plan(model.prior, model.likelihood, data)
    if posterior.solver in ("resolvent", "dense"):
        kernel = graph_kernels_in(model)[0]
        kernel.domain.basis_for(kernel.vertices_of(data.X))
    return posterior


def _parameter(kernel: Any, likelihood: Any, name: str) -> Any:
    if name == "noise":
        return likelihood.obs_stddev
    parts = getattr(kernel, "kernels", [kernel])
    return parts[1].variance if name == "feature_variance" else getattr(parts[0], name)


@eqx.filter_jit
@eqx.filter_value_and_grad
def _loss(logs: Float[Array, " k"], posterior: Any, names: tuple[str, ...]) -> Array:
    """Compiled once per graph and shape, so that refitting costs no compilation."""

    def where(tree: Any) -> list[Any]:
        return [_parameter(tree[0].kernel, tree[1], name) for name in names]

    parts = posterior.prior, posterior.likelihood
    prior, likelihood = eqx.tree_at(where, parts, list(jnp.exp(logs)))
    moved = dataclasses.replace(posterior, prior=prior, likelihood=likelihood)
    return -moved.log_marginal_likelihood


def _typical_weight(laplacian: Laplacian) -> float:
    weights = -laplacian.matrix.data[laplacian.matrix.data < 0]
    return float(np.exp(np.mean(np.log(weights)))) if len(weights) else 1.0


class Problem(NamedTuple):
    laplacian: Laplacian
    data: Any
    least_noise: float
    max_iter: int

    def ranges(self, structure: Structure) -> dict[str, Host]:
        ranges = {name: np.array(limits) for name, limits in RANGES.items()}
        ranges["lengthscale"] /= np.sqrt(_typical_weight(self.laplacian))
        ranges["noise"] = np.maximum(ranges["noise"], self.least_noise)
        if structure.solver == "precision" and structure.smoothness in MOST_CONDITION:
            region = trusted_region(self.laplacian, int(structure.smoothness or 0))
            caps = region.longest_lengthscale * np.array([0.5, 0.1, 0.999])
            ranges["lengthscale"] = np.minimum(ranges["lengthscale"], caps)
        if structure.smoothness is not None:
            del ranges["smoothness"]
        if self.data.in_dim == 1:
            del ranges["feature_variance"]
        return ranges

    def optimise(
        self, structure: Structure, previous: dict[str, float], tick: Callable[[], Any]
    ) -> Fitted:
        """L-BFGS-B on the log parameters, from ``previous`` where it has them."""
        ranges, data = self.ranges(structure), self.data
        names, (_, low, high) = tuple(ranges), np.log(list(ranges.values())).T
        start = np.log([previous.get(name, ranges[name][0]) for name in names])
        start = np.clip(start, low, high)

        def values(logs: Host) -> dict[str, float]:
            return dict(zip(names, np.exp(logs).tolist(), strict=True))

        model = build_model(self.laplacian, data.in_dim, structure, values(start))
        posterior, size = plan(model, data), data.y.size

        def loss(logs: Host) -> tuple[float, Host]:
            """Per observation, so that the first step suits any size."""
            value, gradient = _loss(jnp.asarray(logs), posterior, names)
            tick()
            return float(value) / size, np.asarray(gradient) / size

        if not np.any(np.asarray(data.y)):  # constant targets leave nothing to learn
            return Fitted(structure, values(start), -size * loss(start)[0], 1, None)
        # A slope of this size is a small fraction of a standard error from the optimum.
        flat = min(1e-4, 0.3 / size**0.75)
        options = {"maxiter": self.max_iter, "ftol": 1e-9, "gtol": flat}
        bounds = list(zip(low, high, strict=True))
        result = minimize(loss, start, jac=True, bounds=bounds, options=options)
        slope = np.abs(np.clip(result.x - result.jac, low, high) - result.x)
        problem = None
        if not (result.success or slope.max() < 10 * flat):
            problem = (
                f"{names[int(np.argmax(slope))]} was still moving after {result.nit} "
                f"iterations ({result.message}). Raise max_iter."
            )
        elif structure.solver == "precision" and result.x[0] >= high[0]:
            problem = (
                "lengthscale stopped at the edge of the precision solver's trusted "
                "region. Remove a trend from y, or lower the smoothness."
            )
        evidence = -size * float(result.fun)
        return Fitted(structure, values(result.x), evidence, result.nfev, problem)
