"""What the regressor and the classifier share: labels in, a fitted posterior out."""

import copy
import functools
import numbers
from collections.abc import Callable
from typing import Concatenate, Literal, ParamSpec, TypeVar

import gpjax as gpx
import jax
import numpy as np
from jaxtyping import Float, Int
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from gpjax_graph import rules
from gpjax_graph.checks import check_count, check_option, warn
from gpjax_graph.estimators.features import (
    covariate_columns,
    feature_groups,
)
from gpjax_graph.estimators.fitting import COUNTS, Design, build_model, in_units
from gpjax_graph.estimators.migrations import upgraded
from gpjax_graph.estimators.search import Choices, Search
from gpjax_graph.graph import Graph, GraphLike
from gpjax_graph.inference.parameters import Model
from gpjax_graph.inference.plan import SOLVERS, SPARSE, Solver
from gpjax_graph.inference.posterior import GraphPosterior
from gpjax_graph.inference.prior import condition
from gpjax_graph.inference.result import Estimate, table
from gpjax_graph.laplacian import as_laplacian
from gpjax_graph.typing import Given, Host, Labelled, PerVertex

P = ParamSpec("P")
R = TypeVar("R")
E = TypeVar("E", bound="Estimator")


def in_64_bit(method: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(method)
    def scoped(*arguments: P.args, **keywords: P.kwargs) -> R:
        with jax.enable_x64(True):
            return method(*arguments, **keywords)

    return scoped


def whole_or_not_at_all(
    fit: Callable[Concatenate[E, P], E],
) -> Callable[Concatenate[E, P], E]:
    """Fits a copy, so that an error or an interrupt leaves the old model intact."""

    @functools.wraps(fit)
    def replacing(self: E, /, *arguments: P.args, **keywords: P.kwargs) -> E:
        with jax.enable_x64(True):
            fresh = fit(self.__sklearn_clone__(), *arguments, **keywords)
        for name in [k for k in vars(self) if k.endswith("_") or k == "_posterior"]:
            delattr(self, name)
        for name, value in vars(fresh).items():
            setattr(self, name, value)
        return self

    return replacing


class Summary(str):
    """Text that shows as itself at a prompt."""

    __repr__ = str.__str__


class Estimator(BaseEstimator):
    """One that holds a graph, and keeps its posterior out of pickles."""

    def __sklearn_clone__(self: E) -> E:
        """Graphs and tables are only read, so clones share them."""
        twin = type(self)(**self.get_params(deep=False))
        if hasattr(self, "_metadata_request"):
            twin._metadata_request = copy.deepcopy(self._metadata_request)
        return twin

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def __getstate__(self) -> dict[str, object]:
        # JAX arrays would unpickle as float32 with 64-bit mode off; they are remade.
        return {k: v for k, v in super().__getstate__().items() if k != "_posterior"}


class GraphGP(Estimator):
    """A graph GP whose hyperparameters maximise the evidence.

    Args:
        graph: A ``Graph``, or a networkx graph with any labels.
        features: A table with a row per vertex, to predict from. The evidence weighs a
            vertex's own values, their mean over each hop, and a nonlinear kernel.
        covariates: A table with a row per vertex that enters linearly, as it is.
        hops: How many times the features are averaged over neighbours.
        kernel: ``"matern"``, ``"learned"``, or ``"auto"`` to choose by evidence.
        normalise: ``"mean"``, ``"vertex"``, or ``"auto"`` likewise.
        smoothness: A fixed number, or ``"auto"`` to fit it.
        solver: ``"auto"``, ``"spectral"``, ``"precision"`` or ``"iterative"``.
        max_iter: The most evaluations of the evidence per candidate model.
    """

    _normalised_laplacian = False

    def __init__(
        self,
        graph: Given[GraphLike],
        *,
        features: Given[PerVertex | None] = None,
        covariates: Given[PerVertex | None] = None,
        hops: Given[int] = 2,
        kernel: Given[Literal["auto", "matern", "learned"]] = "auto",
        normalise: Given[Literal["auto", "mean", "vertex"]] = "auto",
        smoothness: Given[float | Literal["auto"]] = "auto",
        solver: Given[Solver] = "auto",
        max_iter: Given[int] = 200,
    ) -> None:
        self.graph = graph
        self.features = features
        self.covariates = covariates
        self.hops = hops
        self.kernel = kernel
        self.normalise = normalise
        self.smoothness = smoothness
        self.solver = solver
        self.max_iter = max_iter

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array = tags.input_tags.string = True
        tags.input_tags.categorical = True
        return tags

    def __setstate__(self, state: dict[str, object]) -> None:
        defaults = vars(type(self)(None))
        super().__setstate__(defaults | upgraded(state))

    def _choices(self) -> Choices:
        check_option("kernel", self.kernel, ("auto", "matern", "learned"))
        check_option("normalise", self.normalise, ("auto", "mean", "vertex"))
        check_option("solver", self.solver, SOLVERS)
        nu = None if isinstance(self.smoothness, str) else self.smoothness
        if self.smoothness != "auto" and not (
            isinstance(nu, numbers.Real) and 0 < nu < np.inf
        ):
            raise ValueError(
                "smoothness must be 'auto' or a positive number; got "
                f"{self.smoothness!r}."
            )
        if self.kernel == "learned" and (nu or self.solver in SPARSE):
            raise ValueError(
                "kernel='learned' has no smoothness and no precision matrix; leave "
                "smoothness and solver at 'auto'."
            )
        most = check_count("max_iter", self.max_iter)
        return Choices(self.kernel, self.normalise, nu and float(nu), self.solver, most)

    def _fit(
        self,
        graph: Graph,
        positions: Int[Host, " n"],
        targets: Float[Host, "n p"],
        design: Design,
        varies: bool,
    ) -> None:
        """Gaussian and Student ``targets`` are centred and scaled."""
        choices = self._choices()
        if not len(positions):
            raise ValueError("There is nothing to fit; give at least one observation.")
        most = 512 if len(positions) <= rules.MOST_FOR_NONLINEAR else 32
        groups = feature_groups(self.features, graph, self.hops, most)
        columns, self._covariates = covariate_columns(self.covariates, graph, positions)
        self._features = np.hstack([*groups.values(), columns])
        widths = {name: group.shape[1] for name, group in groups.items()}
        self._design = design._replace(groups=widths, covariates=columns.shape[1])
        self.graph_, self._positions, self._targets = graph, positions, targets
        laplacian = as_laplacian(graph.laplacian(self._normalised_laplacian))
        search = Search(graph, laplacian, self._design, self._data(), choices)
        self._fitted = found = search.best() if varies else search.unfitted()
        self._laplacian = search.laplacian_of(found.structure)
        self.kernel_ = "learned" if found.structure.learned else "matern"
        self.normalise_ = found.structure.normalise
        self.lengthscale_ = found.values.get("lengthscale", np.nan)
        self.smoothness_ = found.structure.smoothness or found.values.get(
            "smoothness", np.nan
        )
        self.n_iter_ = self.n_evaluations_ = found.evaluations
        self._posterior = condition(self.model_, self._data())
        if found.problem:
            message = f"The fit did not converge: {found.problem}"
            warn(message, ConvergenceWarning)

    def _inputs(self, positions: Int[Host, " n"]) -> Float[Host, "n columns"]:
        offset = np.zeros((len(positions), int(self._design.likelihood in COUNTS)))
        return np.column_stack([positions, self._features[positions], offset])

    def _data(self) -> gpx.Dataset:
        x, design = self._inputs(self._positions), self._design
        if design.amounts is not None and design.likelihood in COUNTS[:2]:
            x[:, -1] = np.log(design.amounts)
        return gpx.Dataset(x, self._targets)

    def inputs(self, vertices: Given[Labelled]) -> Float[Host, "n columns"]:
        """The rows that ``model_`` takes; for counts, at unit exposure."""
        check_is_fitted(self)
        return self._inputs(self.graph_.positions(vertices))

    @property
    @in_64_bit
    def model_(self) -> Model:
        """The fitted GPJax model, in scaled units. It needs 64-bit mode."""
        check_is_fitted(self)
        return build_model(self._laplacian, self._design, *self._fitted[:2])[0]

    @property
    @in_64_bit
    def posterior_(self) -> GraphPosterior:
        """``model_`` conditioned on the scaled training data."""
        if "_posterior" not in vars(self):
            self._posterior = condition(self.model_, self._data())
        return self._posterior

    def _means(self, vertices: Given[Labelled]) -> Float[Host, "n p"]:
        if not len(x := self.inputs(vertices)):
            return np.empty((0, self._targets.shape[1]))
        return np.asarray(self.posterior_.means(x))

    def _left_out(self) -> tuple[Float[Host, "n p"], Float[Host, " n"]]:
        """Scaled leave-one-out means, and variances with noise."""
        errors, variances = map(np.asarray, self.posterior_.solved.left_out())
        return self._targets - errors, variances

    @in_64_bit
    def _coefficients(self) -> tuple[Float[Host, "p c"], Float[Host, " c"]]:
        """Scaled means and deviations: per unit of each covariate, then the intercept.

        A smooth field could take any share of the level, so as in INLA it is held to
        average zero, here over the observed rows.
        """
        check_is_fitted(self)
        (_, centres, scales), posterior = self._covariates, self.posterior_
        (_, noise, residual), factor, solution = posterior.solved
        pull = factor.solve(noise[:, None] / len(noise))
        level = self._fitted.values.get("constant", self._design.level)
        fitted = np.asarray(residual - noise[:, None] * solution.alpha)
        mean = np.zeros((len(scales) + 1, fitted.shape[1]))
        spread = np.eye(len(scales) + 1)
        mean[-1] = level + fitted.mean(axis=0)
        spread[-1, -1] = np.mean(noise * (1 / len(noise) - pull.alpha[:, 0]))
        if len(scales):
            ours = slice(-len(mean), -1)
            slopes, covariance = posterior.linear_terms()
            mean[:-1], spread[:-1, :-1] = slopes[ours], covariance[ours, ours]
            spread[-1, :-1] = spread[:-1, -1] = posterior.linear_terms(pull)[0][ours, 0]
        to_units = np.diag(np.r_[1 / scales, 1])
        to_units[-1, :-1] = -centres / scales
        return (to_units @ mean).T, np.sqrt(np.diag(to_units @ spread @ to_units.T))

    def _summary(self, scale: float, coefficients: dict[str, Estimate]) -> Summary:
        fitted, rows = self._fitted, in_units(self._fitted, scale, self._noise_unit())
        kernel = "Learned" if fitted.structure.learned else "Matérn"
        fixed = f", smoothness {self.smoothness_:g}" * bool(fitted.structure.smoothness)
        head = (
            f"{kernel} kernel{fixed}, normalise='{self.normalise_}', "
            f"{self._design.likelihood} likelihood, {len(self._positions):,} rows"
        )
        listed = [table(coefficients, "coefficient")] if coefficients else []
        return Summary("\n".join([head, table(rows), *listed]))

    def _noise_unit(self) -> float:
        return 1.0
