"""The Gaussian evidence of a field, and its derivatives for JAX."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import gpjax as gpx
import jax
import jax.numpy as jnp
import numpy as np
from gpjax.mean_functions import AbstractMeanFunction, Constant, SumMeanFunction, Zero
from jaxtyping import Float

from gpjax_graph.checks import is_traced
from gpjax_graph.latent.base import Factor, Field, Solution, Source
from gpjax_graph.likelihoods import Offset
from gpjax_graph.linalg import dense, host
from gpjax_graph.typing import Array, Host, Scalar, T


class Problem(NamedTuple):
    """Independent columns of ``residual``, each N(0, K + diag(noise))."""

    field: Field
    noise: Float[Array, " n"]
    residual: Float[Array, "n p"]

    def solve(self) -> "Solved":
        factor = self.field.factor(self.noise)
        return Solved(self, factor, factor.solve(self.residual))


class Solved(NamedTuple):
    problem: Problem
    factor: Factor
    solution: Solution

    def evidence(self) -> Scalar:
        residual, alpha, _ = self.solution
        return log_density(self.factor.logdet, (residual * alpha).sum(), alpha.shape)

    def evidence_error(self) -> Scalar:
        return self.solution.alpha.shape[1] * self.factor.logdet_error() / 2

    def left_out(self) -> tuple[Float[Array, "n p"], Float[Array, " n"]]:
        """Each residual minus its mean given the others, and that error's variance."""
        precision = self.factor.inverse_diagonal()
        return self.solution.alpha / precision[:, None], 1 / precision

    def slopes(self) -> Problem:
        """The gradient of the evidence, in the shape of the problem."""
        alpha = self.solution.alpha
        return Problem(
            *self.factor.slopes(self.solution, self.solution, alpha.shape[1]), -alpha
        )


def log_density(logdet: Scalar, misfit: Scalar, shape: tuple[int, ...]) -> Scalar:
    rows, columns = shape
    return -0.5 * (misfit + columns * (logdet + rows * np.log(2 * np.pi)))


def noise_of(likelihood: gpx.likelihoods.Gaussian, jitter: float, rows: int) -> Array:
    if type(likelihood) is not gpx.likelihoods.Gaussian:
        return dense.plain(likelihood.noise_vector(rows)) + jitter
    stddev = dense.plain(likelihood.obs_stddev)
    if np.size(stddev) not in (1, rows):
        raise ValueError(
            f"obs_stddev has {np.size(stddev)} values for {rows} observations; give "
            "one, or one per observation."
        )
    xp = np if not is_traced(stddev) else jnp
    return xp.full(rows, xp.ravel(stddev) ** 2 + jitter)


def mean_at(mean: AbstractMeanFunction, x: Array) -> Float[Array, "n p"]:
    if type(mean) in (Constant, Zero):  # GPJax's would compile for each number of rows
        return np.ones((len(x), 1)) * dense.plain(mean.constant)
    if type(mean) is Offset:
        return mean(x)
    if type(mean) is SumMeanFunction:
        return functools.reduce(operator.add, (mean_at(m, x) for m in mean.means))
    return dense.plain(
        mean(dense.exported(x) if x.dtype.kind == "f" else jnp.asarray(x))
    )


def _is_source(node: object) -> bool:
    return isinstance(node, Source)


def numbers_of(tree: T) -> list[Array]:
    """The leaves of a problem or field that are not in a ``Source``."""
    return [x for x in jax.tree.leaves(tree, _is_source) if not _is_source(x)]


def rebuilder(tree: T) -> Callable[[Sequence[Array]], T]:
    """The way back from ``numbers_of``, to a tree whose sources are empty."""
    nodes, structure = jax.tree.flatten(tree, _is_source)
    empty = [jax.tree.map(lambda _: None, node) for node in nodes]

    def rebuild(numbers: Sequence[Array]) -> T:
        rest = iter(numbers)
        leaves = [next(rest) if node is None else node for node in empty]
        return jax.tree.unflatten(structure, leaves)

    return rebuild


def traced_evidence(problem: Problem, hosted: bool) -> Scalar:
    """If ``hosted``, on a CPU, the value and gradient are one call to the host.

    That leaves XLA almost nothing to compile. Higher derivatives trace the same code.
    """
    leaves, rebuild = numbers_of(problem), rebuilder(problem)
    traced = [k for k, leaf in enumerate(leaves) if is_traced(leaf)]
    moving = [k for k in traced if eqx.is_inexact_array(leaves[k])]
    known = [None if k in traced else leaf for k, leaf in enumerate(leaves)]
    shapes = [(), *(leaves[k].shape for k in moving)]

    def evaluate(gradient: bool, *values: Array) -> list[Scalar]:
        given = dict(zip(traced, values, strict=True))
        solved = rebuild([given.get(k, leaf) for k, leaf in enumerate(known)]).solve()
        slopes = numbers_of(solved.slopes()) if gradient else []
        return [solved.evidence(), *(slopes[k] for k in moving if gradient)]

    def on_host(gradient: bool, *values: Array) -> list[Array]:
        if not (hosted and dense.on_cpu()):
            return evaluate(gradient, *values)
        wanted = shapes if gradient else shapes[:1]

        @host.remember_last
        def run(*values: Host) -> list[Scalar]:
            if not all(np.isfinite(value).all() for value in values):
                return [np.full(shape, np.nan) for shape in wanted]
            with np.errstate(all="ignore"):
                return evaluate(gradient, *values)

        return host.call(run, wanted, *values)

    def with_slopes(*values: Array) -> list[Array]:
        return host.with_rule(
            lambda *values: on_host(True, *values),
            lambda *pair: jax.jvp(lambda *v: evaluate(True, *v), *pair),
            *values,
        )

    def rule(at: tuple[Array, ...], step: tuple[Array, ...]) -> tuple[Array, Array]:
        value, *slopes = map(dense.exported, with_slopes(*at))
        steps = (step[traced.index(k)] for k in moving)
        return value, sum(map(jnp.vdot, slopes, steps), jnp.zeros(()))

    values = (leaves[k] for k in traced)
    return host.with_rule(
        lambda *v: dense.exported(on_host(False, *v)[0]), rule, *values
    )
