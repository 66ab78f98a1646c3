"""The evidence as a function of a model's parameters, with slope and curvature."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg
from gpjax.kernels.multioutput.base import MultiOutputKernel
from jaxtyping import Float, Num

from gpjax_graph.checks import OutOfRangeError
from gpjax_graph.inference import propagation
from gpjax_graph.inference.evidence import (
    Problem,
    Solved,
    mean_at,
    noise_of,
    numbers_of,
    rebuilder,
)
from gpjax_graph.inference.newton import TOLERANCE, Slopes, Vector
from gpjax_graph.inference.parameters import Parameters
from gpjax_graph.inference.plan import Plan
from gpjax_graph.inference.propagation import Sweep
from gpjax_graph.inference.sites import Normal, Rule, rule_for
from gpjax_graph.latent.base import Factor, Field, is_still
from gpjax_graph.linalg import dense
from gpjax_graph.typing import Array, Host

_STEP = 1e-5


def _difference(new: Array, old: Array, step: float) -> Array:
    if new.dtype.kind != "f":
        return new
    if new is old:
        return np.broadcast_to(0.0, new.shape)
    change = np.asarray(new - old)
    change /= step
    return change


def _overlap(step: Array, slope: Array) -> float:
    if is_still(step):
        return 0.0
    axes = "abcdef"[: step.ndim]
    return float(dense.namespace(step, slope).einsum(f"{axes},{axes}", step, slope))


def _information(
    factor: Factor, changes: Float[Host, "n p k"], rough: bool
) -> Float[Host, "k k"]:
    """vᵢᵀ Σ⁻¹ vⱼ. Rough solves would lose the differences between alike columns."""
    flat, mixing = changes.reshape(-1, changes.shape[2]), np.eye(changes.shape[2])
    if rough:
        flat, mixing = scipy.linalg.qr(flat, mode="economic", check_finite=False)
    solves = np.asarray(factor.solve(flat.reshape(len(changes), -1)).alpha)
    return mixing.T @ np.einsum("ni,nj->ij", flat, solves.reshape(flat.shape)) @ mixing


def _solved(last: Solved | Sweep) -> Solved:
    return last.solved if isinstance(last, Sweep) else last


class _Top(NamedTuple):
    """The highest point so far."""

    at: Vector
    value: float
    gradient: Vector | None = None  # these two only where the evidence is an estimate
    error: float = 0.0


class Evidence:
    """Under Gaussian noise. Nothing is compiled, so a first fit is as quick as any.

    A field gives the exact gradient in its own numbers. Those are cheap and smooth
    functions of the parameters, which finite differences follow closely.
    """

    def __init__(
        self,
        parameters: Parameters,
        plan: Plan,
        x: Num[Host, "n d"],
        y: Num[Host, "n p"],
        reach: Vector,
    ) -> None:
        self.parameters, self.plan, self.x, self.y = parameters, plan, x, y
        self.steps = _STEP * reach
        self.at: Vector | None = None
        self.last: Solved | Sweep | None = None
        self.failure: OutOfRangeError | None = None
        self.top: _Top | None = None

    def _field(self, at: Vector, near: Field | None = None) -> Field:
        return self.plan.field(self.parameters.plain(at).prior.kernel, self.x, near)

    def _mean(self, at: Vector) -> Array:
        prior = self.parameters.plain(at).prior
        mean = mean_at(prior.mean_function, self.x) + np.zeros(self.y.shape)
        # Such a kernel stacks the columns into one.
        stacked = isinstance(prior.kernel, MultiOutputKernel)
        return mean.T.reshape(-1, 1) if stacked else mean

    def _noise(self, at: Vector) -> Array:
        model = self.parameters.plain(at)
        return noise_of(model.likelihood, model.prior.jitter, len(self.x))

    def _solve(self, at: Vector) -> Solved | Sweep:
        mean = self._mean(at)
        y = self.y if mean.shape == self.y.shape else self.y.T.reshape(-1, 1)
        return Problem(self._field(at), self._noise(at), y - mean).solve()

    def __call__(self, at: Vector) -> tuple[float, Callable[[], Slopes]]:
        self.at = self.last = None  # so that two factors are never held at once
        try:
            self.at, self.last = at, self._solve(at)
            found, slopes = self._height(at, self.last)
            if found.value > (self.top.value if self.top else -np.inf):
                self._keep(found, slopes)
        except OutOfRangeError as error:
            if self.failure and self.plan.is_estimated:  # each failure is slow
                raise
            self.failure = error
            return -np.inf, self._slopes
        return found.value, slopes

    def _height(
        self, at: Vector, last: Solved | Sweep
    ) -> tuple[_Top, Callable[[], Slopes]]:
        """Over a short step an estimate is too noisy, so the slopes are integrated."""
        top, slopes = self.top, functools.cache(self._slopes)
        if top and top.gradient is not None and self._expected(at) < 10 * top.error:
            gain = (top.gradient + slopes()[0]) @ (at - top.at) / 2
            return top._replace(at=at, value=top.value + float(gain)), slopes
        value = float(np.nan_to_num(last.evidence(), nan=-np.inf))
        error = _solved(last).evidence_error()
        return _Top(at, value, None, float(error)), slopes

    def _expected(self, at: Vector) -> float:
        """About how far the evidence is from its highest so far."""
        assert self.top and self.top.gradient is not None
        return abs(float(self.top.gradient @ (at - self.top.at))) / 2

    def _keep(self, top: _Top, slopes: Callable[[], Slopes]) -> None:
        self.top = top._replace(gradient=slopes()[0]) if self.plan.is_estimated else top

    def finished(self, at: Vector) -> Solved | Sweep | None:
        """The factor at the point where the fit ended, if that is at hand."""
        if not self.plan.rough:
            return self.last if self.at is at else None
        self.plan, self.last = self.plan._replace(rough=False), None
        return self._solve(at)

    def _in_likelihood(
        self, moved: Vector, step: float, slopes: Problem
    ) -> tuple[float, Array, float]:
        """The slope, the change in the noise, and a floor for the curvature."""
        assert isinstance(self.last, Solved)
        change = (self._noise(moved) - self.last.problem.noise) / step
        return _overlap(change, slopes.noise), change, 0.0

    def _slopes(self) -> Slopes:
        """The curvature is the average information (Gilmour et al., 1995).

        With vᵢ = (∂Σ/∂θᵢ) α it is ½ vᵢᵀ Σ⁻¹ vⱼ, which takes one solve.
        """
        assert self.at is not None and self.last is not None
        at, last = self.at, self.last
        solved = _solved(last)
        (field, _, _), factor, solution = solved
        slopes, rebuild = solved.slopes(), rebuilder(field)
        (gradient, floor, in_mean), columns = np.zeros((3, len(at))), []
        for block in self.parameters.blocks:
            for k in range(block.at.start, block.at.stop):
                step = self.steps[k]
                moved = at + step * (np.arange(len(at)) == k)
                if block.part == "kernel":
                    change = self._in_field(at, moved, step, field)
                    gradient[k] = sum(map(_overlap, change, numbers_of(slopes.field)))
                    column = field.change(rebuild(change), solution)
                elif block.part == "likelihood":
                    gradient[k], noise, floor[k] = self._in_likelihood(
                        moved, step, slopes
                    )
                    column = noise[:, None] * solution.alpha
                else:
                    column = (self._mean(moved) - self._mean(at)) / step
                    gradient[k], in_mean[k] = _overlap(column, solution.alpha), 1
                    column = 2**0.5 * column
                columns.append(np.asarray(column))
        information = _information(factor, np.stack(columns, axis=-1), self.plan.rough)
        # The mean and the covariance carry no information about each other.
        information = (information + information.T) / 4 * (in_mean[:, None] == in_mean)
        np.fill_diagonal(information, np.maximum(information.diagonal(), floor))
        return gradient, information

    def _in_field(
        self, at: Vector, moved: Vector, step: float, field: Field
    ) -> list[Array]:
        try:
            other = self._field(moved, field)
        except OutOfRangeError:
            other, step = self._field(2 * at - moved, field), -step
        pairs = zip(numbers_of(other), numbers_of(field), strict=True)
        return [_difference(new, old, step) for new, old in pairs]


class ApproximateEvidence(Evidence):
    """Under any other likelihood. Each point starts from the sites of the best so far.

    Far from the peak, rough sites will do, so they converge along with the parameters.
    """

    _sites: Normal | None = None

    def _rule(self, at: Vector) -> Rule:
        return rule_for(self.parameters.plain(at).likelihood, self.y)

    def _solve(self, at: Vector) -> Sweep:
        parts = self._field(at), self._mean(at), self._rule(at)
        sites = self._sites or propagation.first_sites(parts[2], parts[1])

        def slack(last: Sweep) -> float:
            gap = 0.01 * len(self.y)
            if self.top and self.plan.is_estimated:
                gap = self._expected(at)
            elif self.top:
                gap = abs(float(last.evidence()) - self.top.value)
            return max(0.03 * gap, TOLERANCE / 10)

        return propagation.converge(*parts, sites, self.plan.site_tolerance, slack)

    def _keep(self, top: _Top, slopes: Callable[[], Slopes]) -> None:
        assert isinstance(self.last, Sweep)
        super()._keep(top, slopes)
        self._sites = self.last.better

    def finished(self, at: Vector) -> Sweep:
        self.plan, self.last = self.plan._replace(rough=False), None
        parts = self._field(at), self._mean(at), self._rule(at)
        assert self._sites is not None
        return propagation.converge(*parts, self._sites, self.plan.site_tolerance)

    def _in_likelihood(
        self, moved: Vector, step: float, slopes: Problem
    ) -> tuple[float, Array, float]:
        last = self.last
        assert isinstance(last, Sweep)
        better, terms = self._rule(moved).refine(last.cavity, last.sites)
        scores = (terms - last.terms) / step
        # Relative to the sites in use, which differ from the better ones while rough.
        change = (
            last.sites.variance * (better.variance / last.better.variance - 1) / step
        )
        return float(scores.sum()), change, float(scores @ scores)
