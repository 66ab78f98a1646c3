"""The evidence as a function of a model's parameters, with slope and curvature."""

from collections.abc import Callable

import numpy as np
from gpjax.kernels.multioutput.base import MultiOutputKernel
from jaxtyping import Num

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
from gpjax_graph.latent.base import Field, is_still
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
        except OutOfRangeError as error:
            self.failure = error
            return -np.inf, self._slopes
        return float(np.nan_to_num(self.last.evidence(), nan=-np.inf)), self._slopes

    def finished(self, at: Vector) -> Solved | Sweep | None:
        """The factor at the point where the fit ended, if that is at hand."""
        return self.last if self.at is at else None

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
        solved = last.solved if isinstance(last, Sweep) else last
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
        changes = np.stack(columns, axis=-1)
        solves = np.asarray(factor.solve(changes.reshape(len(changes), -1)).alpha)
        information = np.einsum("npi,npj->ij", changes, solves.reshape(changes.shape))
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
    _best = -np.inf

    def _rule(self, at: Vector) -> Rule:
        return rule_for(self.parameters.plain(at).likelihood, self.y)

    def _solve(self, at: Vector) -> Sweep:
        parts = self._field(at), self._mean(at), self._rule(at)
        sites = self._sites or propagation.first_sites(parts[2], parts[1])

        def slack(last: Sweep) -> float:
            gap = (
                abs(float(last.evidence()) - self._best)
                if self._sites
                else 0.01 * len(self.y)
            )
            return max(0.03 * float(gap), TOLERANCE / 10)

        last = propagation.converge(*parts, sites, slack)
        if last.evidence() > self._best:
            self._sites, self._best = last.better, float(last.evidence())
        return last

    def finished(self, at: Vector) -> Sweep:
        parts, self.last = (self._field(at), self._mean(at), self._rule(at)), None
        assert self._sites is not None
        return propagation.converge(*parts, self._sites)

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
