"""What the regressor and the classifier share: labels in, a fitted posterior out."""

import functools
import numbers
import warnings
from collections.abc import Callable
from typing import Literal, ParamSpec, TypeVar

import gpjax as gpx
import jax
import numpy as np
import numpy.typing as npt
from jaxtyping import Float, Int
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from gpjax_graph.checks import check_count, check_option, listing
from gpjax_graph.estimators import fitting
from gpjax_graph.estimators.features import feature_tables
from gpjax_graph.graph import Graph, GraphLike, as_graph
from gpjax_graph.inference import GraphModel
from gpjax_graph.inference.posterior import GraphPosterior
from gpjax_graph.laplacian import as_laplacian
from gpjax_graph.typing import Array, Given, Host, Labelled, PerVertex

P = ParamSpec("P")
R = TypeVar("R")


def in_64_bit(method: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(method)
    def scoped(*arguments: P.args, **keywords: P.kwargs) -> R:
        with jax.enable_x64(True):
            return method(*arguments, **keywords)

    return scoped


class GraphGP(BaseEstimator):
    """A Matérn graph GP whose hyperparameters maximise the evidence.

    Args:
        graph: A ``Graph``, or a networkx graph with any labels.
        features: An (N, F) table with a row per vertex. It is averaged over
            neighbours and enters through a linear kernel.
        hops: How many times the features are averaged.
        normalise: ``"mean"``, ``"vertex"``, or ``"auto"`` to choose by evidence.
        smoothness: A fixed number, or ``"auto"`` to fit it.
        solver: ``"auto"``, ``"spectral"`` or ``"precision"``.
        max_iter: The most evaluations of the evidence per candidate model.
    """

    _least_noise = 2e-3
    _normalised_laplacian = False

    def __init__(
        self,
        graph: Given[GraphLike],
        *,
        features: Given[PerVertex | None] = None,
        hops: Given[int] = 2,
        normalise: Given[Literal["auto", "mean", "vertex"]] = "auto",
        smoothness: Given[float | Literal["auto"]] = "auto",
        solver: Given[Literal["auto", "spectral", "precision"]] = "auto",
        max_iter: Given[int] = 200,
    ) -> None:
        self.graph = graph
        self.features = features
        self.hops = hops
        self.normalise = normalise
        self.smoothness = smoothness
        self.solver = solver
        self.max_iter = max_iter

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array = tags.input_tags.string = True
        tags.input_tags.two_d_array = False
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def __getstate__(self) -> dict[str, object]:
        # JAX arrays would unpickle as float32 with 64-bit mode off; they are remade.
        return {k: v for k, v in super().__getstate__().items() if k != "_posterior"}

    def _observations(
        self, vertices: Given[Labelled], y: Given[npt.ArrayLike]
    ) -> tuple[Graph, Int[Host, " n"], Host]:
        graph = as_graph(self.graph)
        positions, y = graph.positions(vertices), np.asarray(y)
        if y.ndim == 2 and y.shape[1] == 1:
            y = y[:, 0]
        if y.shape != positions.shape:
            raise ValueError(
                f"vertices has {len(positions):,} labels but y has shape {y.shape}; "
                "give one value of y per vertex."
            )
        if not len(y):
            raise ValueError("vertices and y are empty; give at least one observation.")
        return graph, positions, y

    @staticmethod
    def _refuse_missing(graph: Graph, positions: Int[Host, " missing"]) -> None:
        if len(positions):
            where = listing(graph.labels[positions].tolist())
            raise ValueError(
                f"y is missing, NaN or infinite at {where}. "
                "Leave unobserved vertices out of the data."
            )

    def _fit(
        self, graph: Graph, positions: Int[Host, " n"], targets: Float[Host, "n p"]
    ) -> None:
        """``targets`` are centred and scaled."""
        check_option("normalise", self.normalise, ("auto", "mean", "vertex"))
        check_option("solver", self.solver, ("auto", "spectral", "precision"))
        nu = self.smoothness
        if not (
            nu == "auto" or (isinstance(nu, numbers.Real) and 0 < float(nu) < np.inf)
        ):
            raise ValueError(
                f"smoothness must be 'auto' or a positive number; got {nu!r}."
            )
        max_iter = check_count("max_iter", self.max_iter)
        for name in ("_fitted", "_posterior"):
            self.__dict__.pop(name, None)
        self.graph_, self._positions, self._targets = graph, positions, targets
        self._laplacian = as_laplacian(graph.laplacian(self._normalised_laplacian))
        normalise, nu = self.normalise, None if nu == "auto" else float(nu)
        tables, fits = feature_tables(self.features, graph, self.hops), []
        for table in tables:
            self._features = table
            data = self._data()
            problem = fitting.Problem(
                self._laplacian, data, self._least_noise, max_iter
            )
            fits.append(problem.search(normalise, nu, self.solver))
            normalise = fits[0].structure.normalise
        best = fitting.best_of(fits)
        self._features, self._fitted = tables[best], fits[best]
        structure, values, _, _, trouble = fits[best]
        self.normalise_, self.lengthscale_ = structure.normalise, values["lengthscale"]
        self.smoothness_ = structure.smoothness or values["smoothness"]
        self.n_evaluations_ = sum(fit.evaluations for fit in fits)
        if trouble:
            warnings.warn(f"The fit did not converge: {trouble}", ConvergenceWarning, 4)

    def _inputs(self, positions: Int[Host, " n"]) -> Float[Array, "n columns"]:
        return np.column_stack([positions, self._features[positions]])

    def _data(self) -> gpx.Dataset:
        return gpx.Dataset(self._inputs(self._positions), self._targets)

    @in_64_bit
    def inputs(self, vertices: Given[Labelled]) -> Float[Array, "n columns"]:
        """The rows that ``model_`` takes: the vertex number, then its features."""
        check_is_fitted(self)
        return self._inputs(self.graph_.positions(vertices))

    @property
    @in_64_bit
    def model_(self) -> GraphModel:
        """The fitted GPJax model, in scaled units. It needs 64-bit mode."""
        check_is_fitted(self)
        columns, fitted = 1 + self._features.shape[1], self._fitted
        return fitting.build_model(
            self._laplacian, columns, fitted.structure, fitted.values
        )

    @property
    @in_64_bit
    def posterior_(self) -> GraphPosterior:
        """``model_`` conditioned on the scaled training data."""
        if "_posterior" not in vars(self):
            self._posterior = self.model_.condition(self._data())
        return self._posterior

    def _latent(
        self, vertices: Given[Labelled]
    ) -> tuple[Float[Host, "n p"], Float[Host, " n"]]:
        """Scaled means and variances."""
        x, columns = self.inputs(vertices), self._targets.shape[1]
        if not len(x):
            return np.empty((0, columns)), np.empty(0)
        mean, variance = self.posterior_.moments(x, joint=False)
        return np.asarray(mean), np.asarray(variance)

    def _left_out(self) -> tuple[Float[Host, "n p"], Float[Host, " n"]]:
        """Scaled leave-one-out means, and variances with noise."""
        errors, variances = self.posterior_.solved.left_out()
        return self._targets - np.asarray(errors), np.asarray(variances)
