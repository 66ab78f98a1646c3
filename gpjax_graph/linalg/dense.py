"""Dense algebra for code that is written once, for NumPy and JAX arrays.

Concrete values on a CPU stay in NumPy, where the work is over before XLA could have
compiled it. Traced values, and matrices on an accelerator, are JAX's. Products go
through SciPy's BLAS, because NumPy brings its own, and their threads would fight.

A "lower" matrix is symmetric, but only its lower triangle may be read.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import paramax
import scipy.linalg
import scipy.sparse as sp
from jaxtyping import Float, Inexact, Int
from scipy.linalg import blas, lapack

from gpjax_graph.checks import is_traced
from gpjax_graph.resources import progress
from gpjax_graph.typing import Array, Host, Scalar, T

Owner = TypeVar("Owner")
Pair = tuple[Array, Array]


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def namespace(*arrays: object) -> ModuleType:
    in_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arrays))
    return jnp if in_jax else np


def on_host(*arrays: object) -> bool:
    """Whether a matrix made from these should be NumPy's."""
    return on_cpu() and not is_traced(arrays)


def unwrapped(tree: T) -> T:
    """``paramax.unwrap``, except that what is concrete stays so under a trace."""
    if is_traced(tree):
        return paramax.unwrap(tree)
    with jax.ensure_compile_time_eval():
        return paramax.unwrap(tree)


def plain(tree: T) -> T:
    """Unwrapped, with concrete numbers in NumPy and in double precision."""

    def lowered(leaf: object) -> object:
        if is_traced(leaf) or not isinstance(leaf, jax.Array | np.ndarray):
            return leaf
        return np.asarray(leaf, None if leaf.dtype.kind in "biu" else float)

    wrapped = paramax.contains_unwrappables(tree)
    return jax.tree.map(lowered, unwrapped(tree) if wrapped else tree)


def exported(array: Scalar) -> Array:
    """As users get results: in JAX, at its current precision."""
    if isinstance(array, jax.Array):
        return array
    return jax.device_put(np.asarray(array, jnp.result_type(float)))


def constant(array: Scalar) -> Array:
    return jax.lax.stop_gradient(array) if is_traced(array) else np.asarray(array)


def held(leaf: T) -> T:
    return jax.lax.stop_gradient(leaf) if is_traced(leaf) else leaf


def repeat(
    step: Callable[[T], T],
    state: T,
    again: Callable[[T], Array | np.bool_ | bool],
    most: int,
) -> T:
    """Apply ``step`` while ``again`` holds, at most ``most`` times."""
    if is_traced(state):
        return jax.lax.while_loop(
            lambda pair: (pair[0] < most) & again(pair[1]),
            lambda pair: (pair[0] + 1, step(pair[1])),
            (0, state),
        )[1]
    for done in range(most):
        if not again(state):
            break
        if is_traced(state := step(state)):
            return repeat(step, state, again, most - done - 1)
    return state


def lazy(method: Callable[[Owner], T]) -> T:
    """A cached property that never keeps a tracer, which would outlive its trace."""

    @functools.wraps(method)
    def get(self: Owner) -> T:
        if (name := f"_lazy_{method.__name__}") in vars(self):
            return vars(self)[name]
        if not is_traced(value := method(self)):
            vars(self)[name] = value
        return value

    return cast(T, property(get))


def product(a: Float[Array, "n m"], b: Float[Array, "m k"]) -> Float[Array, "n k"]:
    if namespace(a, b) is jnp:
        return jnp.matmul(a, b, precision="highest")
    if not (a.size and b.size):
        return a @ b
    (a, flip_a), (b, flip_b) = (
        (x, 0) if x.flags.f_contiguous else (x.T, 1) for x in (a, b)
    )
    if b.shape[1 - flip_b] == 1:
        return blas.dgemv(1.0, a, b.ravel(), trans=flip_a)[:, None]
    return blas.dgemm(1.0, b, a, trans_a=1 - flip_b, trans_b=1 - flip_a).T


def outer(
    rows: Float[Array, "n m"],
    sign: float = 1.0,
    base: Float[Array, "n n"] | None = None,
    times: float = 1.0,
    other: Float[Array, "n m"] | None = None,
) -> Float[Array, "n n"]:
    """sign · rows otherᵀ + times · base, lower. It may overwrite ``base``."""
    other = rows if other is None else other
    if namespace(rows, other, base) is jnp or not rows.size:
        return sign * product(rows, other.T) + (
            0 if base is None else times * mirrored(base)
        )
    if other is not rows:
        return blas.dsyr2k(sign / 2, rows, other, times, base, lower=1, overwrite_c=1)
    rows, flip = (rows, 0) if rows.flags.f_contiguous else (rows.T, 1)
    return blas.dsyrk(sign, rows, times, base, trans=flip, lower=1, overwrite_c=1)


def mirrored(lower: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The whole matrix; it overwrites ``lower``."""
    if namespace(lower) is jnp:
        return lower
    for low in range(0, len(lower), 128):  # in strips, which stay in the cache
        part = slice(low, low + 128)
        lower[:low, part] = lower[part, :low].T
        lower[part, part] = (
            np.tril(lower[part, part]) + np.tril(lower[part, part], -1).T
        )
    return lower.T


def meeting(lower: Float[Array, "n n"], *others: object) -> Float[Array, "n n"]:
    """Whole if any of the others is JAX's, whose matrices always are."""
    return mirrored(lower) if namespace(others) is jnp else lower


def cholesky(lower: Float[Array, "n n"], diagonal: Scalar = 0.0) -> Float[Array, "n n"]:
    """Of the matrix plus ``diagonal``, in its lower triangle; NaN if that fails."""
    if namespace(lower, diagonal) is jnp:
        added = jnp.diag(jnp.full(len(lower), diagonal))
        return jnp.linalg.cholesky(mirrored(lower) + added)
    np.einsum("ii->i", lower)[:] += diagonal
    root, failed = lapack.dpotrf(lower, lower=1, clean=0, overwrite_a=1)
    return np.full_like(root, np.nan) if failed else root


def logdet(root: Float[Array, "n n"]) -> Scalar:
    return 2 * namespace(root).log(root.diagonal()).sum()


def whiten(
    root: Float[Array, "n n"], rhs: Float[Array, "n k"], transposed: bool = False
) -> Float[Array, "n k"]:
    """root⁻¹ rhs, or root⁻ᵀ rhs."""
    if namespace(root, rhs) is jnp:
        solve = jax.scipy.linalg.solve_triangular
        return solve(root, rhs, int(transposed), lower=True)
    if not rhs.size or rhs.flags.f_contiguous:
        solve = functools.partial(scipy.linalg.solve_triangular, check_finite=False)
        return solve(root, rhs, int(transposed), lower=True)
    return blas.dtrsm(1.0, root, rhs.T, side=1, lower=1, trans_a=not transposed).T


def solve(root: Float[Array, "n n"], rhs: Float[Array, "n k"]) -> Float[Array, "n k"]:
    return whiten(root, whiten(root, rhs), transposed=True)


def inverse(root: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Of root rootᵀ, lower."""
    if namespace(root) is jnp:
        return solve(root, jnp.eye(len(root), dtype=root.dtype))
    return lapack.dpotri(root, lower=1)[0]


@jax.custom_jvp
def logdet_and_solve(matrix: Float[Array, "n n"], rhs: Array) -> Pair:
    """Its derivative needs one inverse, a third of differentiating the Cholesky."""
    root = jnp.linalg.cholesky(matrix)
    return logdet(root), solve(root, rhs)


@logdet_and_solve.defjvp
def _(at: Pair, step: Pair) -> tuple[Pair, Pair]:
    root = jnp.linalg.cholesky(at[0])
    solution = solve(root, at[1])
    change = jnp.sum(inverse(root) * step[0]), solve(root, step[1] - step[0] @ solution)
    return (logdet(root), solution), change


def general_inverse(matrix: Float[Array, "n n"]) -> Float[Array, "n n"]:
    if namespace(matrix) is jnp:
        return jnp.linalg.inv(matrix)
    return lapack.dgetri(*lapack.dgetrf(matrix)[:2])[0]


def signed_logdet(matrix: Float[Array, "n n"]) -> Scalar:
    """NaN unless the determinant is positive."""
    if namespace(matrix) is jnp:
        sign, logs = jnp.linalg.slogdet(matrix)
        return logs + jnp.log(sign)
    lu, order, _ = lapack.dgetrf(matrix)
    flips = np.sum(order != np.arange(len(order))) + np.sum(lu.diagonal() < 0)
    return np.nan if flips % 2 else np.log(np.abs(lu.diagonal())).sum()


def orthonormal(columns: Float[Array, "n k"]) -> Float[Array, "n k"]:
    if namespace(columns) is jnp:
        return jnp.linalg.qr(columns)[0]
    return scipy.linalg.qr(columns, mode="economic", check_finite=False)[0]


def dots(a: Float[Array, "n m"], b: Float[Array, "n m"]) -> Float[Array, " n"]:
    return namespace(a, b).einsum("nm,nm->n", a, b)


def squares(rows: Float[Array, "n m"]) -> Float[Array, " n"]:
    return dots(rows, rows)


def spread(rows: Float[Array, "n m"], joint: bool) -> Array:
    """rows rowsᵀ, or only its diagonal."""
    return mirrored(outer(rows)) if joint else squares(rows)


def root_of(weights: Float[Array, "*m"]) -> Float[Array, "*m"]:
    """A square root whose derivative stays finite where a weight underflows."""
    xp = namespace(weights)
    positive = weights > xp.finfo(weights.dtype).tiny ** 0.5
    return xp.where(positive, xp.sqrt(xp.where(positive, weights, 1)), 0)


def take(table: Array, rows: Int[Array, " n"]) -> Array:
    """Rows of either kind of array, at indices of either kind."""
    return namespace(table, rows).take(table, rows, axis=0, mode="clip")


def totals(
    values: Inexact[Array, "n ..."], groups: Int[Array, " n"], size: int
) -> Array:
    """The sum of the rows in each of ``size`` groups."""
    if is_traced(values, groups) or not (on_cpu() or namespace(values) is np):
        return jax.ops.segment_sum(values, groups, size)
    parts: tuple[Host, ...] = np.ones(len(groups)), groups, np.arange(len(groups) + 1)
    return sp.csc_array(parts, (size, len(groups))) @ np.asarray(values)


def in_chunks(function: Callable[[Array], T], x: Array, rows: int, uses: object) -> T:
    """``function(x)``, at most ``rows`` rows at a time; it closes over ``uses``."""
    if len(x) <= rows:
        return function(x)
    count = -(-len(x) // rows)
    if is_traced(x, uses):
        even = np.arange(count * -(-len(x) // count)).reshape(count, -1)
        parts = jax.lax.map(function, jnp.take(x, even, axis=0, mode="clip"))
        return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[: len(x)], parts)
    with progress("Predicting", iterable=np.array_split(x, count), unit="part") as bar:
        results = list(map(function, bar))
    return jax.tree.map(lambda *a: namespace(a).concatenate(a), *results)
