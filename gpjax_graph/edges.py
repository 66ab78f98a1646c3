"""From listed edges to one symmetric matrix of weights."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np
import numpy.typing as npt
import scipy.sparse as sp
from jaxtyping import Float, Int

from gpjax_graph.checks import check_option
from gpjax_graph.labels import Labels
from gpjax_graph.matrices import EPSILON, resolution_of
from gpjax_graph.tables import as_floats
from gpjax_graph.typing import Given, Host, Sparse

Symmetrise: TypeAlias = Literal["mean", "max", "sum"] | None


def _checked_weights(
    weight: Given[npt.ArrayLike | None], count: int, name_edge: Callable[[np.intp], str]
) -> Float[Host, " edges"]:
    if weight is None:
        return np.ones(count)
    remedy = "Convert them, or pass weight=None to weigh every edge 1."
    weights = as_floats(weight, "Edge weights", remedy)
    if weights.shape != (count,):
        raise ValueError(
            f"weight has shape {weights.shape}; it needs one number for each of the "
            f"{count:,} edges."
        )
    if not (finite := np.isfinite(weights)).all():
        raise ValueError(
            f"The weight of edge {name_edge(np.argmin(finite))} is missing or not "
            "finite. Give every edge a weight, or pass weight=None to weigh each 1."
        )
    if (weights < 0).any():
        raise ValueError(
            f"The weight of edge {name_edge(np.argmin(weights))} is negative. Weights "
            "are similarities: drop such edges or use a non-negative transform. If "
            "this matrix is a Laplacian, pass it straight to the kernel."
        )
    return weights


def undirected(
    ends: Int[Host, "2 edges"],
    weight: Given[npt.ArrayLike | None],
    labels: Labels,
    symmetrise: Given[Symmetrise],
    one_way: bool = False,
    resolution: float = 0.0,
) -> Sparse:
    """``one_way`` lets an edge that is listed in one direction stand for both."""

    def name(*pair: np.integer) -> str:
        return str(tuple(labels.values[list(pair)].tolist()))

    if symmetrise is not None:
        check_option("symmetrise", symmetrise, ("mean", "max", "sum"))
    weights = _checked_weights(weight, ends.shape[1], lambda k: name(*ends[:, k]))
    shape, places = (len(labels.values),) * 2, np.c_[ends, ends[::-1]].astype(np.int32)

    def totals(values: Float[Host, " edges"]) -> Sparse:
        """Each direction's total, as the real and the imaginary part."""
        return sp.csr_array((np.r_[values, 1j * values], tuple(places)), shape=shape)

    both = totals(weights)
    forward, backward = both.data.real, both.data.imag
    merged = np.maximum(forward, backward)
    rows = np.repeat(np.arange(shape[0]), np.diff(both.indptr))
    if symmetrise in ("mean", "sum"):
        once = (symmetrise == "mean") | (rows == both.indices)
        merged = (forward + backward) / (1 + once)
    elif symmetrise is None:
        # A kernel of distances magnifies their round-off, and may underflow.
        resolution = max(resolution, resolution_of(getattr(weight, "dtype", float)))
        slack = max(resolution**0.5, 1e-7) * merged + EPSILON**2 * merged.max(initial=0)
        unequal = np.abs(forward - backward) > slack
        if one_way:
            # A listed weight of zero differs from a direction that is not listed.
            listed = both.data if weights.all() else totals(np.ones(len(weights))).data
            unequal &= (listed.real > 0) & (listed.imag > 0)
        if unequal.any():
            pair = rows[k := np.argmax(unequal)], both.indices[k]
            raise ValueError(
                f"The edges are not symmetric: {name(*pair)} weighs {forward[k]:.9g} "
                f"in total but {name(*pair[::-1])} weighs {backward[k]:.9g}. Say how "
                "to merge the two directions, with symmetrise='mean', 'max' or 'sum'."
            )
    return sp.csr_array((merged, both.indices, both.indptr), shape=shape)
