"""Any kernel, as its Gram matrix."""

import dataclasses
import functools
import operator
from collections.abc import Iterable
from typing import Literal, Self

import equinox as eqx
import gpjax as gpx
import jax
import lineax as lx
import numpy as np
from gpjax.kernels import AbstractKernel, ProductKernel, SumKernel, White
from gpjax.kernels.computations import DenseKernelComputation
from gpjax.kernels.multioutput.base import MultiOutputKernel
from jaxtyping import Float

from gpjax_graph.checks import is_traced
from gpjax_graph.kernels.base import AbstractGraphKernel
from gpjax_graph.latent.base import Solution, is_still
from gpjax_graph.latent.gram import GramField
from gpjax_graph.linalg import dense
from gpjax_graph.typing import Array, Draws, Given, Key

Other = Array | Literal["gram", "diagonal"]


class KernelGram(GramField):
    matrix: Float[Array, "n n"]
    part: bool = eqx.field(static=True)  # whether it is a term of a sum

    def lower(self) -> Float[Array, "n n"]:
        return self.matrix.copy().T

    def pull_back(self, slope: Array) -> GramField:
        return dataclasses.replace(self, matrix=dense.mirrored(slope))

    def multiply(self, vectors: Array) -> Array:
        return dense.product(self.matrix, vectors)

    def cross(self, x: Array) -> Float[Array, "k n"]:
        return covariance(self.source.kernel, x, self.source.x, self.part)

    def prior(self, x: Array, joint: bool) -> Array:
        return covariance(
            self.source.kernel, x, "gram" if joint else "diagonal", self.part
        )

    def draws(self, key: Key, count: int, features: int = 100) -> Draws:
        """Exact for a graph kernel, and otherwise GPJax's random features."""
        kernel = self.source.kernel
        if not isinstance(kernel, AbstractGraphKernel):
            prior = gpx.Prior(kernel, gpx.mean_functions.Zero())
            sample = prior.sample_approx(count, key, features)
            return lambda x: dense.plain(sample(x))
        basis = kernel.domain.eigen()
        c = kernel.coefficients(basis)
        at = basis.draws(c, key, count)

        def draws(x: Array) -> Array:
            vertices = kernel.vertices_of(x)
            if kernel.normalise == "mean":
                return at(vertices)
            return kernel.scales(basis, c, vertices)[:, None] * at(vertices)

        return draws


class GramSum(GramField):
    """Each term keeps its own numbers, so a step in one costs nothing in the others."""

    terms: tuple[GramField, ...]

    def lower(self) -> Float[Array, "n n"]:
        parts = [term.lower() for term in self.terms]
        return functools.reduce(operator.iadd, (dense.meeting(x, parts) for x in parts))

    def pull_back(self, slope: Array) -> GramField:
        slopes = slope, *(slope.T.copy().T for _ in self.terms[1:])
        terms = tuple(
            x.pull_back(own) for x, own in zip(self.terms, slopes, strict=True)
        )
        return dataclasses.replace(self, terms=terms)

    def multiply(self, vectors: Array) -> Array:
        return _total(term.multiply(vectors) for term in self.terms)

    def change(self, step: Given[Self], solution: Solution) -> Array:
        pairs = zip(self.terms, step.terms, strict=True)
        moved = (term.change(by, solution) for term, by in pairs if not is_still(by))
        return sum(moved, 0 * solution.alpha)

    def cross(self, x: Array) -> Float[Array, "k n"]:
        return _total(term.cross(x) for term in self.terms)

    def apply(self, x: Array, vectors: Array) -> Array:
        return _total(term.apply(x, vectors) for term in self.terms)

    def prior(self, x: Array, joint: bool) -> Array:
        return _total(term.prior(x, joint) for term in self.terms)

    def draws(self, key: Key, count: int) -> Draws:
        keys = jax.random.split(key, len(self.terms))
        parts = [term.draws(k, count) for term, k in zip(self.terms, keys, strict=True)]
        return lambda x: _total(part(x) for part in parts)


def _total(parts: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, parts)


def covariance(kernel: AbstractKernel, x: Array, y: Other, part: bool = False) -> Array:
    """GPJax's numbers, but a graph kernel in a sum or product sees all rows at once."""
    combine = {SumKernel: operator.add, ProductKernel: operator.mul}.get(type(kernel))
    if combine and type(kernel.compute_engine) is DenseKernelComputation:
        parts = (covariance(k, x, y, part=True) for k in kernel.kernels)
        return functools.reduce(combine, parts)
    if isinstance(kernel, AbstractGraphKernel):
        rows = kernel.vertices_of(x)
        if not isinstance(y, str):
            return kernel.covariance(rows, kernel.vertices_of(y))
        return kernel.covariance(rows) if y == "gram" else kernel.variances(rows)
    if part and type(kernel) is White:  # GPJax's would compare every column
        x, y = (z if isinstance(z, str) else kernel.slice_input(z) for z in (x, y))
    if is_traced(kernel, x, y) or isinstance(kernel, MultiOutputKernel):
        return dense.plain(_by_gpjax(kernel, x, y, part))
    # Few distinct shapes mean few compilations when a model is refitted on more rows.
    values = _compiled(kernel, _pad(x), y if isinstance(y, str) else _pad(y), part)
    values = (dense.plain(values) if dense.on_cpu() else values)[: len(x)]
    return (
        values if values.ndim == 1 else values[:, : len(x if isinstance(y, str) else y)]
    )


def _by_gpjax(kernel: AbstractKernel, x: Array, y: Other, part: bool) -> Array:
    engine = DenseKernelComputation() if part else kernel.compute_engine
    if not isinstance(y, str):
        return engine.cross_covariance(kernel, x, y)
    if y == "gram":
        return engine.gram(kernel, x).as_matrix()
    return lx.diagonal(engine.diagonal(kernel, x))


_compiled = eqx.filter_jit(_by_gpjax)


def _pad(x: Array) -> Array:
    step = 2 ** max(len(x).bit_length() - 3, 0)
    return np.asarray(x)[np.minimum(np.arange(-(-len(x) // step) * step), len(x) - 1)]
