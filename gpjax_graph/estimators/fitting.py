"""An estimator's GPJax model, as plain numbers and built from them.

Plain numbers unpickle the same with 64-bit mode on or off, and on any GPJax.
"""

import re
from typing import Literal, NamedTuple

import equinox as eqx
import gpjax as gpx
import numpy as np
from gpjax.kernels.base import Constant
from gpjax.parameters import SigmoidBounded
from jaxtyping import Float

from gpjax_graph import rules
from gpjax_graph.fixed import Fixed
from gpjax_graph.inference import GraphPrior
from gpjax_graph.inference.fit import fit_with
from gpjax_graph.inference.newton import Effort
from gpjax_graph.inference.parameters import Model
from gpjax_graph.inference.plan import Solver
from gpjax_graph.inference.posterior import GraphPosterior
from gpjax_graph.inference.result import Estimate
from gpjax_graph.kernels import GraphKernel, LearnedKernel
from gpjax_graph.laplacian import Laplacian
from gpjax_graph.likelihoods import Binomial, NegativeBinomial, Offset, WeightedGaussian
from gpjax_graph.typing import Host, Parameter

Normalise = Literal["mean", "vertex"]
Likelihood = Literal["gaussian", "student", "poisson", "negative_binomial", "binomial"]
COUNTS = "poisson", "negative_binomial", "binomial"
Values = dict[str, float]
LEAST_NOISE = 2e-3  # of continuous readings, in units of their spread
# Heavier tails would discard real readings, and follow the mode in place of the mean.
_FEWEST_DEGREES = 4.0


class Structure(NamedTuple):
    normalise: Normalise
    smoothness: float | None  # None to fit it
    solver: Solver
    learned: bool = False
    independent: bool = False  # an effect per vertex
    nonlinear: bool = False  # a kernel on the own features


class Fitted(NamedTuple):
    structure: Structure
    values: Values
    evidence: float
    evaluations: int
    problem: str | None
    estimates: dict[str, Estimate] | None = None
    error: float = 0.0  # of the evidence, where it is an estimate


class Design(NamedTuple):
    """What every candidate shares. Input columns are the vertex, then each group of
    features, then the covariates, then the log exposure.
    """

    groups: dict[str, int]  # the number of columns in each
    covariates: int = 0
    likelihood: Likelihood = "gaussian"
    least_noise: float = 0.0
    level: float = 0.0  # of counts, on the link scale
    amounts: Float[Host, " n"] | None = None  # weights, exposures or trials
    reach: float = np.inf  # the most that ℓ² / 2ν may be


def variance_of(start: float, design: Design) -> Parameter:
    if design.likelihood not in COUNTS:
        return start
    # Separated classes would send it to infinity.
    return SigmoidBounded(min(start, 100 - 1e-9), low=0.0, high=100.0)


def build_model(
    laplacian: Laplacian, design: Design, structure: Structure, values: Values
) -> tuple[Model, list[str]]:
    """The model, and the name of each term of its kernel; absent values are 1."""

    def get(name: str) -> float:
        return values.get(name, 1.0)

    def variance(name: str) -> Parameter:
        return variance_of(get(name), design)

    counts, nu = design.likelihood in COUNTS, structure.smoothness
    size, normalise = variance("variance"), structure.normalise
    if structure.learned:
        weights = np.array([x for k, x in values.items() if k.startswith("weights")])
        start = weights if len(weights) else None
        terms = {"": LearnedKernel(laplacian, [0], start, size, normalise=normalise)}
    else:
        length = get("lengthscale")
        if (most := (2 * (nu or 1) * design.reach) ** 0.5) < np.inf:
            length = SigmoidBounded(min(length, 0.999 * most), low=0.0, high=most)
        shape = length, size, get("smoothness") if nu is None else Fixed(nu)
        terms = {"": GraphKernel(laplacian, [0], *shape, normalise=normalise)}
    first = 1
    for name, width in design.groups.items():
        columns = slice(first, first := first + width)
        terms[name] = gpx.kernels.Linear(columns, variance(f"{name} variance"))
        if name == "own" and structure.nonlinear:
            parts = get("nonlinear lengthscale"), variance("nonlinear variance")
            terms["nonlinear"] = gpx.kernels.RBF(columns, *parts)
    if structure.independent:
        terms["independent"] = gpx.kernels.White([0], variance("independent variance"))
    # Priors wide enough to be flat; on a link scale, only as wide as is plausible.
    if design.covariates:
        columns = slice(first, first := first + design.covariates)
        wide = Fixed(25.0 if counts else 1e6)
        terms["covariates"] = gpx.kernels.Linear(columns, wide)
    if design.covariates or counts:
        terms["intercept"] = Constant(constant=Fixed(1.0 if counts else 1e6))
    mean = gpx.mean_functions.Zero()
    if counts:
        mean = gpx.mean_functions.Constant(values.get("constant", design.level))
        mean += Offset(first)
    kernel = (
        gpx.kernels.SumKernel(list(terms.values())) if len(terms) > 1 else terms[""]
    )
    prior = GraphPrior(kernel, mean, 1e-9, _solver_for(laplacian, structure))
    return with_likelihood(prior, design, values), list(terms)


def _solver_for(laplacian: Laplacian, structure: Structure) -> Solver:
    """The search names the iterative solver when it wants it; its "auto" is exact."""
    normalise, nu, solver, *_ = structure
    if (
        solver == "auto"
        and nu in (1, 2, 3)
        and rules.uses_iterative(laplacian, int(nu), normalise)
    ):
        return "precision" if rules.uses_precision(laplacian, int(nu)) else "spectral"
    return solver


def with_likelihood(prior: GraphPrior, design: Design, values: Values) -> Model:
    likelihoods, noise = gpx.likelihoods, values.get("noise", 0.3)
    match design.likelihood:
        case "poisson":
            return prior * likelihoods.Poisson()
        case "binomial" if design.amounts is not None:
            return prior * Binomial(design.amounts)
        case "negative_binomial":
            return prior * NegativeBinomial(values.get("dispersion", 1.0))
        case "student":
            freedom = max(values.get("degrees_of_freedom", 5.0), _FEWEST_DEGREES + 1e-9)
            freedom = SigmoidBounded(min(freedom, 999.0), low=_FEWEST_DEGREES, high=1e3)
            student = likelihoods.StudentT(scale=noise)  # GPJax 1.0 takes no wrappers
            return prior * eqx.tree_at(lambda x: x.degrees_of_freedom, student, freedom)
    if design.amounts is None:
        return prior * likelihoods.Gaussian(noise)
    return prior * WeightedGaussian(noise, design.amounts)


def optimised(
    model: Model,
    terms: list[str],
    design: Design,
    structure: Structure,
    start: Values,
    data: gpx.Dataset,
    effort: Effort,
) -> tuple[Fitted, GraphPosterior]:
    """``model`` was built from ``start``, and ``terms`` names its kernel's parts."""
    if design.likelihood == "gaussian":
        # With a bounded lengthscale the noise ends at its floor, so it may start there.
        margin = 1.2 if design.reach == np.inf else 1.001
        noise = max(start.get("noise", 0.3), margin * design.least_noise)
        bounded = SigmoidBounded(min(noise, 50.0), low=design.least_noise, high=100.0)
        model = eqx.tree_at(lambda m: m.likelihood.obs_stddev, model, bounded)
    result, error = fit_with(model, data, effort._replace(restart=not start))
    estimates = {_renamed(x.path, terms): x for x in result.estimates.values()}
    values, problem = {name: x.value for name, x in estimates.items()}, None
    if len(rows := result.posterior.unconverged):
        problem = f"the sites of {len(rows):,} rows did not settle."
    elif not result.converged:
        problem = (
            f"it was still moving after {result.evaluations} steps. Raise max_iter."
        )
    found = values, result.evidence, result.evaluations, problem, estimates, error
    return Fitted(structure, *found), result.posterior


def _renamed(path: str, terms: list[str]) -> str:
    owner, _, name = path.rpartition(".")
    if not (places := [int(k) for k in re.findall(r"kernels\[(\d+)]", owner)]):
        return "noise" if name in ("obs_stddev", "scale") else name
    name = "time scale" if places[1:] == [1] else name.replace("constant", "variance")
    return f"{terms[places[0]]} {name}".strip()


def in_units(fitted: Fitted, scale: float, noise: float = 1.0) -> dict[str, Estimate]:
    """The parameters to show, for values that were divided by ``scale``."""
    rows = {}
    known = fitted.estimates or {
        k: Estimate(v, np.nan, np.nan) for k, v in fitted.values.items()
    }
    for name, (value, low, high, limit, _) in known.items():
        if name != "constant" and not name.startswith("weights"):
            unit = (
                scale * noise
                if name == "noise"
                else scale ** (2 * name.endswith("variance"))
            )
            limit = limit.partition(":")[0] if name.endswith("time scale") else limit
            rows[name] = Estimate(unit * value, unit * low, unit * high, limit)
    return rows
