"""``gpjax_graph.fit``."""

import math

import equinox as eqx
import gpjax as gpx
import jax
import numpy as np
from gpjax.parameters import PositiveReal

from gpjax_graph import rules
from gpjax_graph.checks import check_count, is_traced
from gpjax_graph.inference import starts
from gpjax_graph.inference.newton import Effort, maximise
from gpjax_graph.inference.objective import ApproximateEvidence, Evidence
from gpjax_graph.inference.parameters import Model, Parameters
from gpjax_graph.inference.posterior import GraphPosterior
from gpjax_graph.inference.prior import checked_posterior, condition
from gpjax_graph.inference.result import FitResult, estimates
from gpjax_graph.inference.terms import core_of
from gpjax_graph.kernels.family import with_smoothness
from gpjax_graph.linalg import dense
from gpjax_graph.linalg.iterative.columns import WIDTH
from gpjax_graph.linalg.threads import one_thread
from gpjax_graph.resources import require_memory
from gpjax_graph.typing import Given

_ESTIMATED = 0.02  # nats: a fifth of a standard error, below what simulation adds


def fit(
    model: Given[Model],
    data: Given[gpx.Dataset],
    *,
    max_evaluations: Given[int] = 300,
) -> FitResult:
    """Maximise the evidence of ``GraphPrior(...) * likelihood`` on ``data``.

    Frozen parameters stay, and bounded ones stay within their bounds. Those left at
    GPJax's defaults start from the data's own scales. Each step costs a factorisation,
    and a little more per trainable number; most climbs take 5 to 15 steps.
    """
    effort = Effort(check_count("max_evaluations", max_evaluations))
    return fit_with(model, data, effort)[0]


def fit_with(
    model: Given[Model], data: Given[gpx.Dataset], effort: Effort
) -> tuple[FitResult, float]:
    """Also the evidence's standard error as the climb saw it, which costs no solve."""
    if is_traced(model, data):
        raise TypeError(
            "fit cannot run inside jit, grad or vmap; there, optimise the "
            "log_marginal_likelihood of gpjax_graph.condition with gpx.fit."
        )
    # A bare smoothness trains, but to the plan it would look frozen.
    model = with_smoothness(model, lambda x: PositiveReal(x) if eqx.is_array(x) else x)
    first, in_64_bit = checked_posterior(model, data), jax.config.jax_enable_x64
    plan = first.plan
    with (
        jax.enable_x64(True),
        np.errstate(all="ignore"),
        one_thread(plan.smoothness > 0),
    ):
        parameters, (x, y) = Parameters(model), dense.plain((data.X, data.y))
        if not parameters.size:
            posterior = condition(model, data)
            value = float(posterior.log_marginal_likelihood)
            return FitResult(model, posterior, value, 1, True, {}), 0.0
        require_memory(
            64.0 * parameters.size * (parameters.size + y.size),
            f"Fitting {parameters.size:,} parameters to {y.size:,} values",
            "Freeze some, or use gpx.fit.",
        )
        scales = starts.scales_of(model, x, y)
        size = core_of(model.prior.kernel)[0].num_vertex if plan.smoothness else 0
        restart = effort.restart and rules.affords_restarts(len(x), size)
        working, noise = plan._replace(brief=not restart), 0.0
        guesses = starts.GUESSES[: None if restart else 1]
        if plan.is_estimated:
            effort = effort._replace(tolerance=max(effort.tolerance, _ESTIMATED))
            # Simulation need not be far more exact than the climb.
            blocks = min(plan.blocks, math.ceil(0.05 * plan.blocks / effort.tolerance))
            working = plan._replace(rough=True, blocks=blocks)
            guesses, noise = (starts.SHORT,), y.shape[1] / (WIDTH * blocks)
        (own, box), *others = (
            starts.start_and_box(parameters, model, 1.0 * x, scales, guess, plan)
            for guess in guesses
        )
        points = [own, *([box.centre] * bool(others)), *(b.centre for _, b in others)]
        kind = Evidence if first.is_gaussian else ApproximateEvidence
        objective = kind(parameters, working, x, y, box.reach)
        distinct = {point.tobytes(): point for point in points}.values()
        best, evaluations = maximise(objective, box, distinct, effort)
        if not np.isfinite(best.value):
            raise objective.failure or ValueError(
                "The evidence is not finite at any starting point. Check the inputs "
                "and the frozen parameters, or raise the prior's jitter."
            )
        fitted, table = (
            parameters.wrapped(best.point),
            estimates(parameters, best, noise),
        )
        wanted = effort.polish or not (working.rough and first.is_gaussian)
        found = objective.finished(best.point) if wanted else None
    posterior = checked_posterior(fitted, data)
    if getattr(model.prior.kernel, "num_outputs", 1) > 1:
        posterior = fitted.condition(data)
    elif in_64_bit and found:
        posterior.adopt(plan, found)
    settled = not (isinstance(posterior, GraphPosterior) and len(posterior.unconverged))
    value = float(found.evidence()) if found else best.value
    converged = bool(best.converged and settled)
    result = FitResult(fitted, posterior, value, evaluations, converged, table)
    return result, objective.top.error if objective.top else 0.0
