"""Checks that work on concrete and on traced values."""

import functools
import operator
import warnings
from collections.abc import Sequence
from inspect import currentframe
from itertools import takewhile
from traceback import walk_stack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, Shaped

from gpjax_graph.typing import Array, T


class OutOfRangeError(ValueError):
    """These parameter values cannot be computed with; others may."""


def is_traced(*trees: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def same_numbers(a: object, b: object) -> bool:
    """Whether two concrete pytrees are equal."""
    (ours, shape), (theirs, other) = map(jax.tree.flatten, (a, b))
    return bool(operator.eq(shape, other)) and all(map(np.array_equal, ours, theirs))


def refuse_if(value: T, bad: Array | np.bool_ | bool, message: str) -> T:
    """Return ``value`` unless ``bad``: a ValueError now, or at run time if traced."""
    if is_traced(bad):
        return eqx.error_if(value, bad, message)
    if np.any(np.asarray(bad)):
        raise OutOfRangeError(message)
    return value


def check_option(name: str, value: object, options: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in options:
        listed = ", ".join(map(repr, options))
        raise ValueError(f"{name} must be one of {listed}; got {value!r}.")


def check_count(name: str, value: object, least: int = 1) -> int:
    number = isinstance(value, int | np.integer | float) and not isinstance(value, bool)
    whole = float(value) if number else np.nan  # type: ignore[arg-type]
    if not (whole.is_integer() and whole >= least):
        raise ValueError(
            f"{name} must be a whole number, at least {least}; got {value!r}."
        )
    return int(whole)


def check_level(level: object) -> float:
    if not isinstance(level, float | np.floating) or not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95; got {level!r}.")
    return float(level)


def listing(items: Sequence[object], most: int = 10) -> str:
    """The first few items, for a message."""
    shown = ", ".join(repr(item) for item in items[:most])
    return shown + (f" and {len(items) - most:,} more" if len(items) > most else "")


def require_x64(who: str) -> None:
    if not jax.config.jax_enable_x64:
        raise ValueError(
            f"{who} needs 64-bit mode. Call "
            "jax.config.update('jax_enable_x64', True) at the start of your program."
        )


def vertex_numbers(values: Shaped[Array, " n"], size: int) -> Int[Array, " n"]:
    """Checked vertex numbers; a NumPy array unless ``values`` is traced."""
    if not jnp.issubdtype(values.dtype, jnp.number) or jnp.iscomplexobj(values):
        raise TypeError(
            f"Vertices must be real numbers; got dtype {values.dtype}. Convert labels "
            "with Graph.index(labels), and a mask with np.flatnonzero(mask)."
        )
    if is_traced(values):
        return _traced_vertex_numbers(jax.lax.stop_gradient(values), size)
    wide = np.asarray(values).astype(float)
    if (bad := _is_not_vertex(wide, size)).any():
        found = listing(np.unique(np.asarray(values)[bad]).tolist())
        raise ValueError(_not_vertex_message(size, f"got {found}"))
    return wide.astype(np.int32)


@functools.partial(jax.jit, static_argnums=1)
def _traced_vertex_numbers(values: Array, size: int) -> Array:
    message = _not_vertex_message(size, "an input is out of range, fractional or NaN")
    bad = _is_not_vertex(values.astype(float), size)
    return eqx.error_if(values.astype(np.int32), bad, message)


def _is_not_vertex(values: Array, size: int) -> Array:
    return ~((values >= 0) & (values < size) & (values.round() == values))


def _not_vertex_message(size: int, problem: str) -> str:
    return (
        f"Each vertex must be a whole number from 0 to {size - 1}; {problem}. Convert "
        "labels with Graph.index(labels), and keep inducing vertices fixed, as "
        "GraphVariationalGaussian does."
    )


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Attributed to the line that called into this package."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe())
    )
    inside = takewhile(lambda name: name.startswith("gpjax_graph."), modules)
    warnings.warn(message, category, len(list(inside)) + 1)
