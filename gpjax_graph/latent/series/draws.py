"""Prior samples of a term: a path in time per vertex, mixed by a root of the space."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from gpjax_graph.kernels.base import AbstractGraphKernel
from gpjax_graph.latent.series import processes
from gpjax_graph.latent.series.processes import Markov, Paths, Process, Times
from gpjax_graph.latent.series.terms import Term, Vertices
from gpjax_graph.linalg import dense
from gpjax_graph.resources import require_memory
from gpjax_graph.typing import Array, Key

Tables = Callable[[Vertices, Times], Array]  # to times by vertices by samples


def _root(kernel: AbstractGraphKernel, vertices: Vertices) -> Float[Array, "V N"]:
    """The symmetric one, which no choice of eigenvectors can change."""
    basis = kernel.domain.eigen()
    c = kernel.coefficients(basis)
    root = basis.entries(dense.root_of(c), vertices, np.arange(kernel.num_vertex))
    if kernel.normalise == "mean":
        return root
    return kernel.scales(basis, c, vertices)[:, None] * root


def term_draws(
    term: Term, process: Process, key: Key, count: int, size: int, width: int
) -> Tables:
    """On a graph of ``size`` vertices, for inputs of ``width`` columns."""
    graphs, white, constant = term.space

    def paths(key: Key, sources: int) -> Paths:
        if isinstance(process, Markov):
            return process.paths(key, sources * count)
        return processes.random_features(term.time, width, key, sources * count)

    def require(times: int, sources: int) -> None:
        work = f"{count:,} samples on {sources:,} vertices at {times:,} times"
        require_memory(160.0 * times * sources * count, work, "Draw fewer at a time.")

    sources = size * (len(graphs) + bool(white)) + bool(constant)
    require(1, sources)
    independent = paths(key, sources)

    def draws(vertices: Vertices, times: Times) -> Array:
        require(len(times), sources)
        total = np.zeros((len(vertices), 1))
        values = independent(times).reshape(len(times), sources, count)
        for k, (factor, kernel) in enumerate(graphs):
            own = values[:, k * size : (k + 1) * size]
            total = total + factor**0.5 * _root(kernel, vertices) @ own
        if white:
            own = dense.take(values.swapaxes(0, 1), len(graphs) * size + vertices)
            total = total + sum(white) ** 0.5 * own.swapaxes(0, 1)
        return total + sum(constant) ** 0.5 * values[:, -1:]

    return draws
