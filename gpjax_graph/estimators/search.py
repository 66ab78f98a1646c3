"""Chooses among a few model structures by evidence."""

import numpy as np

from gpjax_graph.bases import poles
from gpjax_graph.bases.domain import ALWAYS_EIGEN
from gpjax_graph.estimators.fitting import (
    RANGES,
    Fitted,
    Problem,
    Structure,
    build_model,
)
from gpjax_graph.inference import choice
from gpjax_graph.inference.trust import MOST_CONDITION
from gpjax_graph.laplacian import Laplacian
from gpjax_graph.resources import progress

# The spectral solvers are the more flexible, so they run unless they take longer.
_PATIENCE_SECONDS = 120.0


def _structures(
    problem: Problem, normalise: str, nu: float | None, solver: str
) -> list[Structure]:
    laplacian, data = problem.laplacian, problem.data
    normalisations = ["mean", "vertex"] if normalise == "auto" else [normalise]
    spectral = [Structure(name, nu, "spectral") for name in normalisations]
    wholes = list(map(float, MOST_CONDITION)) if nu is None else [nu]
    sparse = [Structure(normalisations[0], whole, "precision") for whole in wholes]
    if solver == "precision":
        return sparse
    if solver == "spectral" or laplacian.size <= ALWAYS_EIGEN:
        return spectral
    starts = {name: limits[0] for name, limits in RANGES.items()}
    probe = build_model(
        laplacian, data.in_dim, sparse[0]._replace(solver="auto"), starts
    )
    if choice.precision_obstacle(probe.prior.kernel):
        return spectral
    seconds = choice.spectral_seconds(probe.prior, probe.likelihood, data)
    if not probe.prior.kernel.domain.uses_eigen(data.n):
        # Users go on to map every vertex, which is the resolvents' weak spot.
        seconds += poles.columns_seconds(laplacian, data.n)
    first = choice.precision_seconds(laplacian, int(wholes[0]))
    return spectral if seconds < max(_PATIENCE_SECONDS, 5 * first) else sparse


def _too_slow(laplacian: Laplacian, smoothness: int) -> bool:
    """Hubs fill in the powers of a Laplacian, so a smoother model may cost far more."""
    allowed = max(_PATIENCE_SECONDS, 20 * choice.precision_seconds(laplacian, 1))
    return choice.precision_seconds(laplacian, smoothness) > allowed


def best_of(fits: list[Fitted]) -> int:
    """A tie, as on a regular graph, goes to the first and not to round-off."""
    evidence = np.nan_to_num([fit.evidence for fit in fits], nan=-np.inf)
    return int(np.argmax(evidence >= evidence.max() - 1e-3))


def search(problem: Problem, normalise: str, nu: float | None, solver: str) -> Fitted:
    """The structure and values with the highest evidence."""
    fits: list[Fitted] = []
    with progress("Fitting", unit=" evaluations") as bar:
        for structure in _structures(problem, normalise, nu, solver):
            previous = {}
            if fits and structure.solver == "precision":
                falling = best_of(fits) < len(fits) - 1
                if falling or _too_slow(
                    problem.laplacian, int(structure.smoothness or 1)
                ):
                    break
                previous = fits[-1].values
            fits.append(problem.optimise(structure, previous, bar.update))
    return fits[best_of(fits)]._replace(
        evaluations=sum(fit.evaluations for fit in fits)
    )
