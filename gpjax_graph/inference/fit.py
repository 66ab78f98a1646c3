"""``gpjax_graph.fit``."""

import equinox as eqx
import gpjax as gpx
import jax
import numpy as np
from gpjax.parameters import PositiveReal

from gpjax_graph.checks import check_count, is_traced
from gpjax_graph.inference.newton import maximise
from gpjax_graph.inference.objective import Evidence
from gpjax_graph.inference.parameters import Parameters
from gpjax_graph.inference.prior import GraphModel, checked_posterior
from gpjax_graph.inference.result import FitResult, estimates
from gpjax_graph.inference.starts import GUESSES, start_and_box
from gpjax_graph.kernels import GraphKernel
from gpjax_graph.linalg import dense
from gpjax_graph.resources import require_memory
from gpjax_graph.typing import Given, T

_MANY_ROWS = 500  # beyond this the evidence has one peak, and starts are dear


def fit(
    model: Given[GraphModel],
    data: Given[gpx.Dataset],
    *,
    max_evaluations: Given[int] = 300,
) -> FitResult:
    """Maximise the evidence of ``GraphPrior(...) * likelihood`` on ``data``.

    Frozen parameters stay, and bounded ones stay within their bounds. Those left at
    GPJax's defaults start from the data's own scales. Each step costs a factorisation,
    and a little more per trainable number; most climbs take 5 to 15 steps.
    """
    _check(model, data)
    budget = check_count("max_evaluations", max_evaluations)
    model = jax.tree.map(_rewrapped, model, is_leaf=lambda x: type(x) is GraphKernel)
    plan = checked_posterior(model, data).plan
    in_64_bit = jax.config.jax_enable_x64
    with jax.enable_x64(True), np.errstate(all="ignore"):
        parameters, (x, y) = Parameters(model), dense.plain((data.X, data.y))
        if not parameters.size:
            posterior = model.condition(data)
            value = float(posterior.log_marginal_likelihood)
            return FitResult(model, posterior, value, 1, True, {})
        require_memory(
            64.0 * parameters.size * (parameters.size + y.size),
            f"Fitting {parameters.size:,} parameters to {y.size:,} values",
            "Freeze some, or use gpx.fit.",
        )
        guesses = GUESSES if len(x) <= _MANY_ROWS else GUESSES[:1]
        starts = [
            start_and_box(parameters, model, x.astype(float), y, guess, plan.smoothness)
            for guess in guesses
        ]
        own, box = starts[0]
        points = [own, *(other.centre for _, other in starts if len(starts) > 1)]
        distinct = {point.tobytes(): point for point in points}.values()
        objective = Evidence(parameters, plan, x, y, box.reach)
        best, evaluations = maximise(objective, box, distinct, budget)
        if not np.isfinite(best.value):
            raise objective.failure or ValueError(
                "The evidence is not finite at any starting point. Check the inputs "
                "and the frozen parameters, or raise the prior's jitter."
            )
        fitted, found = parameters.wrapped(best.point), estimates(parameters, best)
    posterior = checked_posterior(fitted, data)
    if in_64_bit and objective.last and objective.last[0] is best.point:
        posterior.adopt(objective.last[1])
    return FitResult(
        fitted, posterior, best.value, evaluations, bool(best.converged), found
    )


def _rewrapped(node: T) -> T:
    """A bare smoothness trains, but to the plan it would look frozen."""
    if isinstance(node, GraphKernel) and eqx.is_array(node.smoothness):
        return eqx.tree_at(lambda k: k.smoothness, node, replace_fn=PositiveReal)
    return node


def _check(model: object, data: object) -> None:
    if not isinstance(model, GraphModel):
        raise TypeError(
            "fit needs a model built on GraphPrior, as in GraphPrior(kernel, mean) * "
            f"gpx.likelihoods.Gaussian(); got {type(model).__name__}."
        )
    if not isinstance(data, gpx.Dataset):
        raise TypeError(f"data must be a gpx.Dataset(X, y); got {type(data).__name__}.")
    if is_traced(model, data):
        raise TypeError(
            "fit cannot run inside jit, grad or vmap; there, optimise "
            "gpx.objectives.conjugate_mll with gpx.fit."
        )
