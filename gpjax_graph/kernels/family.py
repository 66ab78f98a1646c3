"""The graph kernels. All take the keywords that ``GraphKernel`` describes."""

from collections.abc import Callable
from typing import ClassVar, Literal, Unpack

import equinox as eqx
import gpjax as gpx
import jax
import jax.numpy as jnp
import numpy.typing as npt
import paramax
from gpjax.kernels.computations import AbstractKernelComputation
from gpjax.kernels.stationary.base import StationaryKernel
from gpjax.parameters import PositiveReal, val
from jaxtyping import Float

from gpjax_graph.checks import check_count, refuse_if
from gpjax_graph.fixed import is_frozen
from gpjax_graph.kernels import filters
from gpjax_graph.kernels.base import DEFAULT_ENGINE, AbstractGraphKernel, Options
from gpjax_graph.kernels.parameters import concrete_value, pinned, positive
from gpjax_graph.laplacian import LaplacianLike, normalised
from gpjax_graph.typing import Array, Columns, Filter, Given, Host, Parameter, T


class GraphKernel(AbstractGraphKernel, StationaryKernel):
    """The Matérn graph kernel, with filter (2ν/ℓ² + λ)^(-ν).

    Constructing it decomposes nothing.

    Args:
        laplacian: A ``Graph``, a networkx graph on nodes 0..N-1, or any symmetric
            positive semi-definite matrix, dense or sparse. It is not trainable.
        active_dims: The column of the inputs that holds the vertex number.
        lengthscale: ℓ, a number or a paramax wrapper.
        variance: σ², likewise.
        smoothness: ν, likewise. As ``Fixed`` 1, 2 or 3, it allows the precision solver.
        normalise: ``"mean"`` makes σ² the mean prior variance, ``"vertex"`` that of
            every vertex.
        num_eigenpairs: Keep only the lowest eigenpairs; more if the last one repeats.
        basis: ``"auto"``, ``"eigen"`` or ``"resolvent"``.
        vertices: Vertex numbers that the resolvent basis should solve for in advance.
    """

    smoothness: Parameter
    name: ClassVar[str] = "Graph Matérn"

    def __init__(
        self,
        laplacian: Given[LaplacianLike],
        active_dims: Given[Columns] = None,
        lengthscale: Given[Parameter] = 1.0,
        variance: Given[Parameter] = 1.0,
        smoothness: Given[Parameter] = 1.0,
        n_dims: Given[int | None] = None,
        compute_engine: AbstractKernelComputation = DEFAULT_ENGINE,
        *,
        normalise: Given[Literal["mean", "vertex"]] = "mean",
        num_eigenpairs: Given[int | None] = None,
        basis: Given[Literal["auto", "eigen", "resolvent"]] = "auto",
        vertices: Given[npt.ArrayLike | None] = None,
    ) -> None:
        self.lengthscale = positive("lengthscale", lengthscale)
        self.smoothness = pinned(positive("smoothness", smoothness))
        super().__init__(
            laplacian,
            active_dims,
            variance,
            n_dims,
            compute_engine,
            normalise=normalise,
            num_eigenpairs=num_eigenpairs,
            basis=basis,
            vertices=vertices,
        )

    def spectral_filter(self) -> filters.Matern:
        return filters.Matern(self.lengthscale, self.smoothness)


def with_smoothness(tree: T, change: Callable[[Parameter], Parameter]) -> T:
    """With ``change`` applied to the smoothness of every Matérn graph kernel in it."""

    def changed(node: object) -> object:
        if isinstance(node, GraphKernel):
            return eqx.tree_at(lambda k: k.smoothness, node, replace_fn=change)
        return node

    return jax.tree.map(changed, tree, is_leaf=lambda x: isinstance(x, GraphKernel))


gpx.cite.register(GraphKernel, gpx.cite.dispatch(gpx.kernels.GraphKernel))


class DiffusionKernel(AbstractGraphKernel, StationaryKernel):
    """The filter exp(-ℓ²λ/2), which the Matérn one tends to as smoothness grows."""

    name: ClassVar[str] = "Graph diffusion"

    def __init__(
        self,
        laplacian: Given[LaplacianLike],
        active_dims: Given[Columns] = None,
        lengthscale: Given[Parameter] = 1.0,
        variance: Given[Parameter] = 1.0,
        **options: Unpack[Options],
    ) -> None:
        self.lengthscale = positive("lengthscale", lengthscale)
        super().__init__(laplacian, active_dims, variance, **options)

    def spectral_filter(self) -> filters.Diffusion:
        return filters.Diffusion(self.lengthscale)


class RandomWalkKernel(AbstractGraphKernel):
    """The p-step filter (a - λ)^p: vertices more than p edges apart are independent.

    ``p`` is fixed. ``a`` starts at twice the largest eigenvalue unless given, and
    trains as ``margin``, its distance above that eigenvalue.
    """

    margin: Parameter
    p: int = eqx.field(static=True)
    name: ClassVar[str] = "Graph random walk"

    def __init__(
        self,
        laplacian: Given[LaplacianLike],
        active_dims: Given[Columns] = None,
        p: Given[int] = 2,
        a: Given[Parameter | None] = None,
        variance: Given[Parameter] = 1.0,
        **options: Unpack[Options],
    ) -> None:
        self.p, self.margin = check_count("p", p), None
        super().__init__(laplacian, active_dims, variance, **options)
        largest = self.domain.largest_eigenvalue()
        if a is None:
            self.margin = PositiveReal(
                jnp.where(largest > 0, largest, 1.0).astype(float)
            )
            return
        frozen = isinstance(a, paramax.AbstractUnwrappable) and is_frozen(a)
        value = concrete_value(checked := positive("a", a))
        value = val(checked) if value is None else value
        slack = 8 * jnp.finfo(value.dtype).eps * value
        known = f", {largest:.8g}" if isinstance(largest, float) else ""
        value = refuse_if(
            value,
            value + slack + 1e-10 * value < largest,
            f"a must be at least the Laplacian's largest eigenvalue{known}, or the "
            "kernel would not be positive semi-definite. Raise it, or leave it out.",
        )
        margin = PositiveReal(jnp.maximum(value - largest, slack).reshape(()))
        self.margin = paramax.non_trainable(margin) if frozen else margin

    @property
    def a(self) -> Float[Array, ""]:
        return self.domain.largest_eigenvalue() + val(self.margin)

    def spectral_filter(self) -> filters.RandomWalk:
        return filters.RandomWalk(self.domain.largest_eigenvalue(), self.margin, self.p)


class LearnedKernel(AbstractGraphKernel):
    """A flexible filter on the normalised Laplacian, which need not fall with λ.

    It suits networks whose neighbours are not alike. The filter is piecewise linear,
    with a positive weight at each of ``knots``. It needs eigenpairs.
    """

    weights: Parameter
    knots: ClassVar[Host] = filters.KNOTS
    name: ClassVar[str] = "Graph learned"

    def __init__(
        self,
        graph: Given[LaplacianLike],
        active_dims: Given[Columns] = None,
        weights: Given[Parameter | None] = None,
        variance: Given[Parameter] = 1.0,
        **options: Unpack[Options],
    ) -> None:
        if options.get("basis") == "resolvent":
            raise ValueError("LearnedKernel needs eigenpairs; drop basis='resolvent'.")
        weights = 0.3 / (self.knots + 0.1) if weights is None else weights
        self.weights = positive("weights", weights, size=len(self.knots))
        options["basis"] = "eigen"
        super().__init__(normalised(graph), active_dims, variance, **options)

    def spectral_filter(self) -> filters.Hats:
        return filters.Hats(self.weights)


class SpectralKernel(AbstractGraphKernel):
    """Your own filter: an Equinox module from eigenvalues to non-negative weights.

    Its paramax wrappers are unwrapped before it is called, and its arrays train.
    """

    filter: Filter
    name: ClassVar[str] = "Graph spectral"

    def __init__(
        self,
        graph: Given[LaplacianLike],
        filter: Given[Filter],
        active_dims: Given[Columns] = None,
        variance: Given[Parameter] = 1.0,
        **options: Unpack[Options],
    ) -> None:
        if not callable(filter) or isinstance(filter, type):
            raise TypeError(
                "filter must be a module instance or a function that maps a vector of "
                f"eigenvalues to weights; got {filter!r}."
            )
        self.filter = filter if isinstance(filter, eqx.Module) else _Function(filter)
        super().__init__(graph, active_dims, variance, **options)

    def spectral_filter(self) -> Filter:
        return self.filter


class _Function(eqx.Module):
    """Keeps a plain function out of the leaves, where ``gpx.fit`` needs arrays."""

    function: Filter = eqx.field(static=True)

    def __call__(self, eigenvalues: Float[Array, " m"]) -> Given[Array]:
        return self.function(eigenvalues)
