"""Iterates the sites of any likelihood to their fixed point, on top of any factor."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from gpjax_graph.checks import is_traced
from gpjax_graph.inference.evidence import Problem, Solved
from gpjax_graph.inference.sites import Normal, Rule
from gpjax_graph.latent.base import Field
from gpjax_graph.linalg import dense, host
from gpjax_graph.typing import Array, Scalar, T

MOST_SWEEPS = 300


class Sweep(NamedTuple):
    """The field conditioned on some sites, and what should replace them."""

    solved: Solved
    sites: Normal
    cavity: Normal
    better: Normal
    terms: Float[Array, " n"]
    changes: Float[Array, " n"]

    def evidence(self) -> Scalar:
        return self.solved.evidence() + self.terms.sum()


def problem_of(field: Field, mean: Float[Array, "n 1"], sites: Normal) -> Problem:
    return Problem(field, sites.variance, sites.mean[:, None] - mean)


def sweep(field: Field, mean: Float[Array, "n 1"], rule: Rule, sites: Normal) -> Sweep:
    solved = problem_of(field, mean, sites).solve()
    errors, spread = solved.left_out()
    variance = dense.namespace(spread).maximum(spread - sites.variance, 1e-14 * spread)
    cavity = Normal(sites.mean - errors[:, 0], variance)
    better, terms = rule.refine(cavity, sites)
    old, new = cavity.times(sites), cavity.times(better)
    changes = abs(new.mean - old.mean) / old.variance**0.5
    changes += abs(new.variance / old.variance - 1) / 2
    return Sweep(solved, sites, cavity, better, terms, changes)


def first_sites(rule: Rule, mean: Float[Array, "n 1"], spread: Scalar = 2.0) -> Normal:
    """As if each row stood alone, within ``spread`` of its mean."""
    cavity = Normal(mean[:, 0], spread + 0 * mean[:, 0])
    return rule.refine(cavity, Normal(cavity.mean, cavity.variance))[0]


class _Pace(NamedTuple):
    sites: Normal
    step: Scalar
    error: Scalar
    pull: Float[Array, " n"]


def _advance(last: Sweep, pace: _Pace) -> _Pace:
    """All sites move at once, so correlated rows can overshoot; then take less."""
    xp, old, new = dense.namespace(last.changes), last.sites, last.better
    pull = last.cavity.times(new).mean - last.cavity.times(old).mean
    turn = (pull * pace.pull).sum() / ((pace.pull**2).sum() + 1e-300)
    step = xp.clip(pace.step / xp.maximum(1 - turn, 0.5), 0.05, 1.0)
    precision = (1 - step) / old.variance + step / new.variance
    weighted = (1 - step) * old.mean / old.variance + step * new.mean / new.variance
    return _Pace(
        Normal(weighted / precision, 1 / precision), step, last.changes.max(), pull
    )


def converge(
    field: Field,
    mean: Array,
    rule: Rule,
    sites: Normal,
    tolerance: float,
    slack: Callable[[Sweep], float] | None = None,
) -> Sweep:
    """The last sweep. It may also stop once the evidence is within about ``slack``."""
    pace = _Pace(sites, 1.0, np.inf, 0 * sites.mean)
    if is_traced(field, mean, rule, sites):
        field, mean, rule = jax.tree.map(dense.held, (field, mean, rule))
        pace = dense.repeat(
            lambda pace: _advance(sweep(field, mean, rule, pace.sites), pace),
            jax.tree.map(lambda a: dense.exported(dense.constant(a)), pace),
            lambda pace: pace.error > tolerance,
            MOST_SWEEPS,
        )
        return sweep(field, mean, rule, pace.sites)
    for _ in range(MOST_SWEEPS):
        last = None  # so that two factors are never held at once
        last = sweep(field, mean, rule, pace.sites)
        if not last.changes.max() > tolerance:
            break
        if slack and (last.changes**2).sum() < slack(last):
            break
        pace = _advance(last, pace)
    assert last is not None
    return last


def held_still(value: T, inputs: object, orders: int) -> T:
    """``value`` as a constant, for ``orders`` derivatives in ``inputs``; then an error.

    The evidence is stationary in the sites, so its gradient may hold them still.
    """
    moving = [x for x in jax.tree.leaves(inputs) if is_traced(x)]

    def rule(at: tuple[T, list[Array]], step: tuple[T, object]) -> tuple[T, T]:
        if not orders:
            raise NotImplementedError(
                "Under a likelihood other than Gaussian, only log_marginal_likelihood "
                "has a derivative, and only a first one."
            )
        return held_still(*at, orders - 1), step[0]

    return (
        host.with_rule(lambda value, _: value, rule, value, moving) if moving else value
    )
