"""Checking and wrapping the scalar parameters of kernels."""

import jax.numpy as jnp
import numpy as np
import paramax
from gpjax.parameters import PositiveReal, val

from gpjax_graph.checks import is_traced
from gpjax_graph.fixed import Fixed, is_frozen
from gpjax_graph.linalg import dense
from gpjax_graph.typing import Array, Given, Host, Parameter


def scalar(parameter: Parameter) -> Array:
    value: Array = dense.plain(parameter)
    return (value if is_traced(value) else np.asarray(value, float)).reshape(())


def concrete_value(parameter: Given[Parameter]) -> Host | None:
    """The value, unless it is a tracer; unwrapping under jit would always give one."""
    if isinstance(parameter, Fixed):
        return np.asarray(parameter.value)
    return None if is_traced(parameter) else np.asarray(dense.unwrapped(parameter))


def positive(
    name: str,
    given: Given[Parameter],
    wrapper: type = PositiveReal,
    zero: bool = False,
    size: int = 1,
) -> paramax.AbstractUnwrappable:
    """``given`` as a paramax wrapper. ``zero`` lets one already wrapped be zero."""
    wrapped = isinstance(given, paramax.AbstractUnwrappable)
    value = concrete_value(given)
    shape = jnp.shape(val(given)) if value is None else value.shape
    if size > 1 and shape != (size,):
        raise ValueError(f"{name} must be {size} numbers; got shape {shape}.")
    if size == 1 and shape not in ((), (1,)):
        raise ValueError(
            f"{name} must be a single number, since a vertex has no separate "
            f"dimensions; got shape {shape}."
        )
    if value is not None:
        if not jnp.issubdtype(value.dtype, jnp.number):
            raise TypeError(
                f"{name} must be a number or a paramax wrapper; got {given!r}."
            )
        if not np.all(
            np.isfinite(value) & ((value > 0) | (zero and wrapped and value == 0))
        ):
            raise ValueError(f"{name} must be positive and finite; got {value}.")
    if isinstance(given, paramax.AbstractUnwrappable):
        return given
    if value is not None and not shape:
        return wrapper(float(value))  # as GPJax's own are, so they share compilations
    return wrapper(jnp.asarray(given, dtype=float))


def frozen_whole_value(parameter: Parameter) -> int | None:
    """The whole number that a frozen or plain concrete parameter holds, if any."""
    if isinstance(parameter, paramax.AbstractUnwrappable) and not is_frozen(parameter):
        return None
    if (value := concrete_value(parameter)) is None or value.size != 1:
        return None
    # Softplus and its inverse do not return a whole number exactly.
    slack = 8 * jnp.finfo(jnp.result_type(value.dtype, float)).eps * value.item()
    whole = round(value.item())
    return whole if abs(value.item() - whole) <= slack else None


def pinned(parameter: Parameter) -> Parameter:
    """A frozen whole number as ``Fixed``, so that it stays known inside objectives."""
    if isinstance(parameter, paramax.AbstractUnwrappable) and not isinstance(
        parameter, Fixed
    ):
        whole = frozen_whole_value(parameter)
        return parameter if whole is None else Fixed(float(whole))
    return parameter
