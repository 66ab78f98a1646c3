"""One array function, run by NumPy when its inputs are concrete and by XLA otherwise.

A posterior is usually conditioned and queried once per shape, and on a CPU the
arithmetic is then over before XLA could have compiled it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from gpjax_graph.checks import is_traced


class Backend(NamedTuple):
    np: Any
    linalg: Any


class _HostLinalg:
    """SciPy with JAX's conventions: NaN goes through, and failure gives NaN."""

    block_diag = staticmethod(scipy.linalg.block_diag)
    cho_solve = staticmethod(
        functools.partial(scipy.linalg.cho_solve, check_finite=False)
    )

    @staticmethod
    def solve_triangular(a: Any, b: Any, lower: bool) -> Any:
        return scipy.linalg.solve_triangular(a, b, lower=lower, check_finite=False)

    @staticmethod
    def cholesky(a: Any, lower: bool) -> Any:
        try:
            return scipy.linalg.cholesky(a, lower=lower, check_finite=False)
        except np.linalg.LinAlgError:
            return np.full_like(a, np.nan)


_HOST, _XLA = Backend(np, _HostLinalg), Backend(jnp, jax.scipy.linalg)


def host_or_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Supplies ``function``'s first argument. Its results must be float arrays."""

    @eqx.filter_jit
    def compiled(*arguments: Any) -> Any:
        return function(_XLA, *arguments)

    def run(*arguments: Any) -> Any:
        if jax.default_backend() != "cpu" or is_traced(arguments):
            return compiled(*arguments)
        arrays = jax.tree.map(
            lambda a: np.asarray(a) if eqx.is_array(a) else a, arguments
        )
        with np.errstate(all="ignore"):
            results = function(_HOST, *arrays)
        dtype = jnp.result_type(float)
        return jax.tree.map(lambda a: jax.device_put(np.asarray(a, dtype)), results)

    return run
