"""Maximises a function by Newton steps in a trust region, within bounds."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.linalg import norm

from gpjax_graph.resources import progress
from gpjax_graph.typing import Host

TOLERANCE = 1e-3  # a predicted gain below this ends a climb
_WIDEST = 4.0

Vector = Float[Host, " k"]
Slopes = tuple[Vector, Float[Host, "k k"]]  # the gradient, and a PSD curvature
# The value, and a way to get its slopes, which a rejected step does not need.
Objective = Callable[[Vector], tuple[float, Callable[[], Slopes]]]


class Box(NamedTuple):
    low: Vector
    high: Vector
    centre: Vector  # far from here, a coordinate may be on a plateau
    reach: Vector  # a step moves each coordinate by at most the radius times this


class Effort(NamedTuple):
    evaluations: int
    restart: bool = True
    tolerance: float = TOLERANCE
    floor: float = -np.inf  # a climb that will end below this is not worth finishing
    polish: bool = True  # whether rough solves are repeated exactly at the end


def whitened(curvature: Float[Host, "k k"], reach: Vector) -> tuple[Host, Host, Host]:
    """Scales that give it a unit diagonal, and then its eigenpairs, kept positive."""
    unit = (np.abs(curvature.diagonal()) + 1e-14 / reach**2) ** -0.5
    values, axes = np.linalg.eigh(unit[:, None] * curvature * unit)
    return unit, np.maximum(values, 1e-10), axes


class Climb:
    """From one start. The constructor and ``advance`` each cost one evaluation."""

    def __init__(
        self, objective: Objective, box: Box, start: Vector, effort: Effort
    ) -> None:
        self.objective, self.box, self.effort, self.radius = objective, box, effort, 2.0
        self.point, self.value = np.clip(start, box.low, box.high), -np.inf
        self.gradient, self.converged = np.zeros(len(start)), False
        self.information, self.correction = np.zeros((2, len(start), len(start)))
        moved = self._move(self.point, *objective(self.point))
        self.done = self.converged or not moved

    def _move(self, point: Vector, value: float, slopes: Callable[[], Slopes]) -> bool:
        if not value > self.value - 1e-6 - 1e-11 * abs(value):
            return False
        gradient, information = slopes()
        if not np.isfinite(gradient.sum() + information.sum()):
            return False
        if value - self.value < 1:
            step, mean = point - self.point, (self.information + information) / 2
            self._correct(step, self.gradient - gradient - mean @ step)
        else:  # far from the peak, it changes too fast to be learned
            self.correction *= 0
        self.point, self.value = point, value
        self.gradient, self.information = gradient, information
        ahead, self.promise = self._step(_WIDEST)
        # In logs, the slope on a plateau is tiny, but its ratio to its spread is not.
        inward = np.sign(self.box.centre - point)
        steep = inward * gradient > 0.3 * np.abs(information.diagonal()) ** 0.5
        escaping = steep & (inward * ahead > self.box.reach)
        self.converged = self.promise < self.effort.tolerance and not escaping.any()
        # Far from its peak a climb can gain many times its promise, so it goes on.
        near = self.promise < max(30, 0.01 * abs(value))
        hopeless = near and value + 5 * self.promise + 3 < self.effort.floor
        self.done = self.converged or hopeless
        return True

    def _correct(self, step: Vector, fall: Vector) -> None:
        """Learn what the curvature misses, by a symmetric rank-one update."""
        miss, reach = fall - self.correction @ step, self.box.reach
        if abs(miss @ step) > 0.01 * norm(miss * reach) * norm(step / reach):
            self.correction += np.outer(miss, miss) / (miss @ step)

    def drift(self) -> Vector:
        """Where the information alone points, which at a peak is nowhere."""
        return self._step(_WIDEST, self.information)[0]

    def _step(
        self, radius: float, curvature: Host | None = None
    ) -> tuple[Vector, float]:
        """The best step under the quadratic model, and the gain that it predicts."""
        box, gradient, step = self.box, self.gradient, np.zeros(len(self.point))
        low, high = box.low - self.point, box.high - self.point
        curvature = (
            self.information + self.correction if curvature is None else curvature
        )
        free = low < high
        while free.any():
            pull = (gradient - curvature[:, ~free] @ step[~free])[free]
            step[free] = _damped(
                curvature[np.ix_(free, free)], pull, box.reach[free], radius
            )
            if not (outside := (step < low) | (step > high)).any():
                break
            step, free = np.clip(step, low, high), free & ~outside
        return step, float(step @ gradient - step @ curvature @ step / 2)

    def advance(self) -> None:
        (step, predicted), before = self._step(self.radius), self.value
        point, length = self.point + step, norm(step / self.box.reach)
        moved = self._move(point, *self.objective(point))
        ratio = (self.value - before + 1e-6) / (predicted + 1e-6) if moved else 0
        if ratio < 0.25:
            self.radius = min(self.radius, length or 1.0) / 3
        elif ratio > 0.7:
            self.radius = min(max(self.radius, 2 * length), _WIDEST)
        if ratio < 0.25 and (self.radius < 1e-4 or predicted < self.effort.tolerance):
            # Round-off, or values that cannot be computed, leave nowhere to go.
            self.done, self.converged = True, self.radius > 1e-4 or self.promise < 0.1

    def is_beaten_by(self, other: "Climb") -> bool:
        """Whether this is heading for the other's peak, or for a lower one."""
        if other.value < self.value:
            return False
        apart = other.point - self.point
        near = max(apart @ climb.information @ apart for climb in (self, other)) < 2
        return bool(near) or self.promise < min(0.1, (other.value - self.value) / 10)


def _damped(curvature: Host, gradient: Vector, reach: Vector, radius: float) -> Vector:
    """Newton's step, with the least damping that keeps it within the radius."""
    values, axes = np.linalg.eigh(reach[:, None] * curvature * reach)
    pull = axes.T @ (reach * gradient)
    damping = np.geomspace(1e-12, 1, 200) * (norm(pull) / radius + 1e-300)
    steps = pull / (np.maximum(values, 0) + damping[:, None])
    lengths = norm(steps, axis=1)
    return reach * (axes @ steps[np.argmax(lengths <= 1.001 * radius)])


def maximise(
    objective: Objective, box: Box, starts: Iterable[Vector], effort: Effort
) -> tuple[Climb, int]:
    """The highest climb from any of the starts, and the number of evaluations."""
    best, count, budget = None, 0, effort.evaluations
    with progress("Fitting", unit=" evaluations") as bar:
        for start in starts:
            if count >= budget:
                break
            climb, count = Climb(objective, box, start, effort), count + 1
            while not (
                climb.done or count >= budget or (best and climb.is_beaten_by(best))
            ):
                bar.set_postfix_str(f"evidence {climb.value:,.2f}", refresh=False)
                bar.update(count - bar.n)
                climb.advance()
                count += 1
            # A tie goes to the earlier start, and not to round-off.
            if best is None or climb.value > best.value + TOLERANCE:
                best = climb
    assert best is not None
    return best, count
