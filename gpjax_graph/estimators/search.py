"""Maximises the evidence over hyperparameters and over a few model structures."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import gpjax as gpx
import jax.numpy as jnp
import numpy as np
from gpjax.parameters import NonNegativeReal
from jaxtyping import Float
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning

from gpjax_graph.bases.domain import ALWAYS_EIGEN
from gpjax_graph.fixed import Fixed
from gpjax_graph.inference import GraphPrior, choice
from gpjax_graph.inference.trust import MOST_CONDITION, trusted_region
from gpjax_graph.kernels import GraphKernel
from gpjax_graph.kernels.base import graph_kernels_in
from gpjax_graph.laplacian import Laplacian
from gpjax_graph.resources import progress
from gpjax_graph.typing import Array, Host

# Start, lowest and highest, for targets of unit variance and edges of unit weight.
_RANGES = {
    "lengthscale": (3.0, 0.05, 1e4),
    "variance": (1.0, 1e-4, 1e3),
    "noise": (0.4, 2e-3, 10.0),
    "smoothness": (1.5, 0.3, 30.0),
    "feature_variance": (0.3, 1e-5, 1e3),
}
# The spectral solvers are the more flexible, so they run unless they take longer.
_PATIENCE_SECONDS = 60.0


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
        variance = NonNegativeReal(values["feature_variance"])
        kernel += gpx.kernels.Linear(slice(1, columns), variance=variance)
    prior = GraphPrior(
        kernel, gpx.mean_functions.Zero(), jitter=1e-9, solver=structure.solver
    )
    return prior * gpx.likelihoods.Gaussian(values["noise"])


def plan(model: Any, data: gpx.Dataset) -> Any:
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


def _ranges(
    laplacian: Laplacian, columns: int, structure: Structure
) -> dict[str, Host]:
    ranges = {name: np.array(limits) for name, limits in _RANGES.items()}
    ranges["lengthscale"] /= np.sqrt(_typical_weight(laplacian))
    if structure.solver == "precision" and structure.smoothness in MOST_CONDITION:
        longest = trusted_region(
            laplacian, int(structure.smoothness)
        ).longest_lengthscale
        ranges["lengthscale"] = np.minimum(
            ranges["lengthscale"], longest * np.r_[0.5, 0.1, 0.999]
        )
    if structure.smoothness is not None:
        del ranges["smoothness"]
    if columns == 1:
        del ranges["feature_variance"]
    return ranges


def _optimise(
    laplacian: Laplacian,
    data: gpx.Dataset,
    structure: Structure,
    previous: dict[str, float],
    max_iter: int,
    tick: Callable[[], Any],
) -> Fitted:
    ranges = _ranges(laplacian, data.in_dim, structure)
    names, (start, low, high) = tuple(ranges), np.log(list(ranges.values())).T
    start = np.clip(
        np.log([previous.get(name, ranges[name][0]) for name in names]), low, high
    )

    def values(logs: Host) -> dict[str, float]:
        return dict(zip(names, np.exp(logs).tolist(), strict=True))

    posterior = plan(
        build_model(laplacian, data.in_dim, structure, values(start)), data
    )
    # Per observation, so that the first step and the tolerances suit any size.
    size = data.y.size

    def loss(logs: Host) -> tuple[float, Host]:
        value, gradient = _loss(jnp.asarray(logs), posterior, names)
        tick()
        return float(value) / size, np.asarray(gradient) / size

    if not np.any(np.asarray(data.y)):  # constant targets say nothing about these
        return Fitted(structure, values(start), -size * loss(start)[0], 1, None)
    options = {
        "maxiter": max_iter,
        "ftol": 1e-9,
        "gtol": min(1e-4, 0.3 / np.sqrt(size) ** 1.5),
    }
    bounds = list(zip(low, high, strict=True))
    result = minimize(
        loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    slope = np.abs(np.clip(result.x - result.jac, low, high) - result.x)
    problem = None
    if not (result.success or slope.max() < 1e-3):
        problem = (
            f"{names[int(np.argmax(slope))]} was still moving after {result.nit} "
            f"iterations ({result.message}). Raise max_iter."
        )
    elif (
        structure.solver == "precision"
        and result.x[0] >= high[0]
        and structure.smoothness > 1
    ):
        problem = (
            "lengthscale stopped at the edge of the precision solver's trusted region. "
            "Remove a trend from y, or set smoothness=1."
        )
    return Fitted(
        structure, values(result.x), -size * float(result.fun), result.nfev, problem
    )


def _structures(
    laplacian: Laplacian,
    data: gpx.Dataset,
    normalise: str,
    smoothness: Any,
    solver: str,
) -> list[Structure]:
    nu = None if smoothness == "auto" else smoothness
    normalisations = ["mean", "vertex"] if normalise == "auto" else [normalise]
    spectral = [Structure(name, nu, "spectral") for name in normalisations]
    wholes = list(MOST_CONDITION) if nu is None else [nu]
    sparse = [Structure(normalisations[0], whole, "precision") for whole in wholes]
    if solver == "spectral" or (solver == "auto" and laplacian.size <= ALWAYS_EIGEN):
        return spectral
    starts = {name: limits[0] for name, limits in _RANGES.items()}
    probe = build_model(
        laplacian, data.in_dim, sparse[0]._replace(solver="spectral"), starts
    )
    if choice.precision_obstacle(probe.prior.kernel):
        return (
            spectral if solver == "auto" else sparse
        )  # the prior explains the obstacle
    first = choice.precision_seconds(laplacian, int(wholes[0]))
    if solver == "auto":
        seconds = choice.spectral_seconds(probe.prior, probe.likelihood, data)
        if seconds < max(_PATIENCE_SECONDS, 10 * first):
            return spectral
    return sparse


def search(
    laplacian: Laplacian,
    data: gpx.Dataset,
    normalise: str,
    smoothness: Any,
    solver: str,
    max_iter: int,
) -> Fitted:
    """The structure and values with the highest evidence."""
    fits: list[Fitted] = []
    with progress("Fitting", unit=" evaluations") as bar:
        for structure in _structures(laplacian, data, normalise, smoothness, solver):
            previous = {}
            if fits and structure.solver == "precision":
                falling = len(fits) > 1 and fits[-1].evidence < fits[-2].evidence
                if falling or _too_slow(laplacian, int(structure.smoothness or 1)):
                    break
                previous = fits[-1].values
            fits.append(
                _optimise(laplacian, data, structure, previous, max_iter, bar.update)
            )
    # A tie, as on a regular graph, goes to the first and not to round-off.
    best = max(
        fits, key=lambda fit: np.round(np.nan_to_num(fit.evidence, nan=-np.inf), 4)
    )
    if best.problem:
        warnings.warn(
            f"The fit did not converge: {best.problem}", ConvergenceWarning, 4
        )
    return best._replace(evaluations=sum(fit.evaluations for fit in fits))


def _too_slow(laplacian: Laplacian, smoothness: int) -> bool:
    """Hubs fill in the powers of a Laplacian, so a smoother model may cost far more."""
    allowed = max(2 * _PATIENCE_SECONDS, 20 * choice.precision_seconds(laplacian, 1))
    return choice.precision_seconds(laplacian, smoothness) > allowed
