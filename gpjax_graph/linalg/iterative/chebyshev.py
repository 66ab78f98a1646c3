"""A smooth function of a Laplacian times vectors, by a Chebyshev series."""

from collections.abc import Callable

import jax
import numpy as np
import scipy.fft
from jaxtyping import Float

from gpjax_graph.linalg.iterative import columns
from gpjax_graph.linalg.iterative.matrix import Padded
from gpjax_graph.typing import Array, Host

_MOST_TERMS = 2048


def series(
    function: Callable[[Host], Host], top: float, tolerance: float
) -> Float[Host, " terms"] | None:
    """Within ``tolerance`` on [0, top]; None if that takes too many terms."""
    count = 4 * _MOST_TERMS
    points = top * (1 + np.cos(np.pi * (np.arange(count) + 0.5) / count)) / 2
    terms = scipy.fft.dct(function(points)) / count
    terms[0] /= 2
    needed = np.sum(np.cumsum(abs(terms[::-1])) > tolerance)
    at_zero = abs(terms @ (-1.0) ** np.arange(count) - function(np.zeros(1))[0])
    return (
        terms[: max(needed, 1)]
        if needed <= _MOST_TERMS and at_zero < tolerance
        else None
    )


@columns.compiled
def _clenshaw(shared: tuple[Padded, Array, Array, Array], x: Array) -> Array:
    matrix, top, terms, count = shared

    def step(k: Array, last: Array, before: Array) -> Array:
        mapped = 2 / top * (matrix @ last) - last
        return terms[k] * x + (1 + (k > 0)) * mapped - before

    def two_steps(k: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        """So that neither array has to be copied into the other's place."""
        odd = step(2 * (pairs - k) - 1, *pair)
        return step(2 * (pairs - k) - 2, odd, pair[0]), odd

    pairs = (count + 1) // 2
    return jax.lax.fori_loop(0, pairs, two_steps, (0 * x, 0 * x))[0]


def apply(
    matrix: Padded, top: float, terms: Float[Host, " terms"], x: Float[Array, "N k"]
) -> Float[Array, "N k"]:
    shared = matrix, top, np.pad(terms, (0, _MOST_TERMS - len(terms))), len(terms)
    return columns.in_blocks(lambda block: _clenshaw(shared, block), x, ())
