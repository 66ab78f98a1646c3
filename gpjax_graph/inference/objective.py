"""The evidence as a function of a model's parameters, with slope and curvature."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Num

from gpjax_graph.checks import OutOfRangeError
from gpjax_graph.inference.evidence import (
    Problem,
    Solved,
    mean_at,
    noise_of,
    numbers_of,
    rebuilder,
)
from gpjax_graph.inference.newton import Slopes, Vector
from gpjax_graph.inference.parameters import Parameters
from gpjax_graph.inference.plan import Plan
from gpjax_graph.latent.base import Field
from gpjax_graph.typing import Array, Host

_STEP = 1e-5
_PARTS = "kernel", "likelihood", "mean_function"  # in the order of a Problem


class Evidence:
    """Nothing here is compiled, so a first fit is as quick as a second.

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
        self.last: tuple[Vector, Solved] | None = None
        self.failure: OutOfRangeError | None = None

    def _part(self, part: str, vector: Vector) -> Field | Array:
        model = self.parameters.plain(vector)
        if part == "kernel":
            return self.plan.field(model.prior.kernel, self.x)
        if part == "likelihood":
            return noise_of(model.likelihood, model.prior.jitter, len(self.x))
        return self.y - mean_at(model.prior.mean_function, self.x)

    def __call__(self, vector: Vector) -> tuple[float, Callable[[], Slopes]]:
        self.last = None  # so that two factors are never held at once
        try:
            solved = Problem(*(self._part(part, vector) for part in _PARTS)).solve()
        except OutOfRangeError as error:
            self.failure = error
            return -np.inf, self._slopes
        self.last = vector, solved
        return float(np.nan_to_num(solved.evidence(), nan=-np.inf)), self._slopes

    def _derivative(
        self, part: str, at: Vector, known: list[Array], k: int
    ) -> list[Array]:
        """Of the ``known`` numbers of one part of the problem, in coordinate ``k``."""
        step = self.steps[k] * (np.arange(len(at)) == k)
        try:
            moved = self._part(part, at + step)
        except OutOfRangeError:
            moved = self._part(part, at + (step := -step))
        return [
            ((a - b) / step[k])[...] if a.dtype.kind == "f" else a
            for a, b in zip(numbers_of(moved), known, strict=True)
        ]

    def _slopes(self) -> Slopes:
        """The curvature is the average information (Gilmour et al., 1995).

        With vᵢ = (∂Σ/∂θᵢ) α it is ½ vᵢᵀ Σ⁻¹ vⱼ, which takes one solve.
        """
        assert self.last is not None
        vector, solved = self.last
        (field, _, _), factor, solution = solved
        slopes = dict(zip(_PARTS, map(numbers_of, solved.slopes()), strict=True))
        known = dict(zip(_PARTS, map(numbers_of, solved.problem), strict=True))
        rebuild = rebuilder(field)
        gradient, in_mean, columns = np.zeros(len(vector)), np.zeros(len(vector)), []
        for block in self.parameters.blocks:
            for k in range(block.at.start, block.at.stop):
                step = self._derivative(block.part, vector, known[block.part], k)
                pairs = zip(step, slopes[block.part], strict=True)
                gradient[k] = sum(
                    (a * b).sum() for a, b in pairs if a.dtype.kind == "f"
                )
                if block.part == "kernel":
                    column = field.change(rebuild(step), solution)
                elif block.part == "likelihood":
                    column = step[0][:, None] * solution.alpha
                else:
                    column, in_mean[k] = 2**0.5 * step[0], 1
                columns.append(np.asarray(column))
        changes = np.stack(columns, axis=-1)
        solves = np.asarray(factor.solve(changes.reshape(len(changes), -1)).alpha)
        information = np.einsum("npi,npj->ij", changes, solves.reshape(changes.shape))
        # The mean and the covariance carry no information about each other.
        information *= in_mean[:, None] == in_mean
        return gradient, (information + information.T) / 4
