"""Classification of the vertices of a graph."""

import math
import numbers
from collections.abc import Hashable
from typing import Literal

import numpy as np
import numpy.typing as npt
from jaxtyping import Float, Int
from scipy.optimize import OptimizeResult, minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from gpjax_graph.estimators import readings
from gpjax_graph.estimators.base import GraphGP, Summary, in_64_bit, whole_or_not_at_all
from gpjax_graph.estimators.fitting import Design
from gpjax_graph.estimators.readings import Rows
from gpjax_graph.graph import GraphLike, as_graph
from gpjax_graph.inference.plan import Solver
from gpjax_graph.inference.result import Estimate
from gpjax_graph.labels import distinct
from gpjax_graph.typing import Given, Host, Labelled, PerVertex

# A class is a random draw, never a noiseless reading. Without a floor, a few neighbours
# that agree exactly can pull the evidence to zero noise.
_LEAST_NOISE = 0.6
_FAINT = 0.2  # a total shift in the indicators below which the frequencies take over
_HELD_OUT = 800  # rows, which fit two numbers well
_GAINS = 1.0, 1.5, 2.0, 3.0, 5.0, 10.0


class GraphGPClassifier(ClassifierMixin, GraphGP):
    """GP classification from vertex labels to classes; ``GraphGP`` lists the arguments.

    Rows whose class is ``unlabelled`` are left out. By default none are, but -1 beside
    classes 0, 1, ... is an error, since it could be either.

    It regresses on one indicator per class, which every solver can do in one pass.
    Probabilities are a softmax of the square roots of the predicted indicators, with a
    sharpness fitted to predictions of training rows that are left out.
    """

    _normalised_laplacian = True

    def __init__(
        self,
        graph: Given[GraphLike],
        *,
        unlabelled: Given[Hashable] = "auto",
        features: Given[PerVertex | None] = None,
        covariates: Given[PerVertex | None] = None,
        hops: Given[int] = 2,
        kernel: Given[Literal["auto", "matern", "learned"]] = "auto",
        normalise: Given[Literal["auto", "mean", "vertex"]] = "auto",
        smoothness: Given[float | Literal["auto"]] = "auto",
        solver: Given[Solver] = "auto",
        max_iter: Given[int] = 200,
    ) -> None:
        super().__init__(
            graph,
            features=features,
            covariates=covariates,
            hops=hops,
            kernel=kernel,
            normalise=normalise,
            smoothness=smoothness,
            solver=solver,
            max_iter=max_iter,
        )
        self.unlabelled = unlabelled

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__({"_gain": 1.0} | state)

    def _labelled(
        self, rows: Rows, y: Given[npt.ArrayLike], weights: Given[npt.ArrayLike | None]
    ) -> tuple[Host, Host]:
        """The classes, and weights that are zero where there is none."""
        if isinstance(y, list | tuple) and (
            len(set(map(type, y))) > 1 or any(isinstance(k, tuple) for k in y[:1])
        ):
            y = np.fromiter(y, object)  # NumPy would turn these into text or columns
        y = rows.column(y, "y")
        amounts = rows.amounts(weights, "sample_weight")
        if self.unlabelled not in ("auto", None):
            amounts = amounts * [label != self.unlabelled for label in y.tolist()]
        return y, amounts

    @whole_or_not_at_all
    def fit(
        self,
        vertices: Given[Labelled],
        y: Given[npt.ArrayLike],
        sample_weight: Given[npt.ArrayLike | None] = None,
    ) -> "GraphGPClassifier":
        """A row's noise variance is inversely proportional to its weight."""
        rows = Rows.of(as_graph(self.graph), vertices)
        y, weights = self._labelled(rows, y, sample_weight)
        positions, y, weights = (a[weights > 0] for a in (rows.positions, y, weights))
        if not len(y):
            raise ValueError(
                "There is nothing to fit: every row is unlabelled or has zero weight."
            )
        if y.dtype.kind == "f" and (y != y.round()).any() and len(set(y)) > len(y) / 2:
            raise ValueError(
                "y looks continuous, not like classes; use GraphGPRegressor."
            )
        classes = distinct(labels := y.astype(object))
        whole = [k for k in classes if isinstance(k, numbers.Real) and k % 1 == 0]
        unclear = len(whole) == len(classes) > 2 and whole[0] == -1
        if unclear and self.unlabelled == "auto":
            raise ValueError(
                "y has -1 beside non-negative classes. Pass unlabelled=-1 if it marks "
                "rows without a class, or unlabelled=None if it is a class."
            )
        self.classes_, indicators = classes.astype(y.dtype), labels[:, None] == classes
        kept = np.unique(readings.originals(positions, indicators.argmax(axis=1)))
        indicators, weights = 1.0 * indicators[kept], weights[kept]
        weights = weights / weights.mean()
        self._frequencies = shares = weights @ indicators / len(weights)
        self._scale = float(np.mean(shares * (1 - shares)) ** 0.5) or 1.0
        relative = weights if np.ptp(weights) else None
        design = Design({}, least_noise=_LEAST_NOISE, amounts=relative)
        targets = (indicators - self._frequencies) / self._scale
        self._fit(rows.graph, positions[kept], targets, design, len(classes) > 1)
        held, means = self._held_out()
        self._calibrate(means, indicators[held], weights[held])
        return self

    def _held_out(self) -> tuple[Int[Host, " k"], Float[Host, "k p"]]:
        """Some training rows, and their means when they are left out.

        For the iterative solver, leaving out fifths is far cheaper than single rows.
        """
        posterior, rows = self.posterior_, np.arange(len(self._positions))
        if not posterior.plan.is_estimated:
            return rows, self._left_out()[0]
        (_, noise, residual), x = posterior.problem, self._inputs(self._positions)
        field = posterior.plan._replace(rough=True).field(posterior.prior.kernel, x)
        shuffled = np.random.default_rng(0).permutation(np.unique(self._positions))
        held, means = [], []
        for fold in np.array_split(shuffled, 5)[: math.ceil(5 * _HELD_OUT / len(rows))]:
            out = np.isin(self._positions, fold)
            factor = field.factor(np.where(out, 1e12, noise))
            held.append(rows[out])
            means.append(np.asarray(factor.mean(x[out], factor.solve(residual))))
        return np.concatenate(held), np.concatenate(means)

    def _scores(
        self, mean: Float[Host, "n p"], sharpness: float, offsets: Host
    ) -> Host:
        shifts = self._scale * mean
        roots = np.sqrt(np.maximum(shifts + self._frequencies, 0))
        silence = np.exp(-np.abs(shifts).sum(axis=1, keepdims=True) / _FAINT)
        return sharpness * roots + silence * offsets

    def _calibrate(self, left_out: Host, indicators: Host, weights: Host) -> None:
        # One imagined observation, split over the classes, keeps the sharpness finite
        # when no prediction is wrong.
        count, classes = indicators.shape
        targets = weights[:, None] * (count * indicators + 1 / classes) / (count + 1)

        def offsets(sharpness: float) -> Host:
            """Where the data say nothing, these give each class its frequency."""
            return np.log(self._frequencies) - sharpness * np.sqrt(self._frequencies)

        def loss(log_sharpness: float, gain: float) -> float:
            sharpness = np.exp(log_sharpness)
            scores = self._scores(gain * left_out, sharpness, offsets(sharpness))
            return -np.sum(targets * log_softmax(scores, axis=1))

        def best(gain: float) -> OptimizeResult:
            return minimize_scalar(loss, bounds=(-8, 4), args=(gain,), method="bounded")

        # With the iterative solver, a bounded lengthscale shrinks the means.
        gains = _GAINS if self.posterior_.plan.is_estimated else _GAINS[:1]
        found = {gain: best(gain) for gain in gains}
        self._gain = min(gains, key=lambda gain: found[gain].fun)
        self._sharpness = float(np.exp(found[self._gain].x))
        self._offsets = offsets(self._sharpness)

    @in_64_bit
    def predict_proba(self, vertices: Given[Labelled]) -> Float[Host, "n classes"]:
        """One column per entry of ``classes_``."""
        means = self._means(vertices) * self._gain
        return softmax(self._scores(means, self._sharpness, self._offsets), axis=1)

    def predict(self, vertices: Given[Labelled]) -> Host:
        best = self.predict_proba(vertices).argmax(axis=1)
        return self.classes_[best]

    def score(
        self,
        vertices: Given[Labelled],
        y: Given[npt.ArrayLike],
        sample_weight: Given[npt.ArrayLike | None] = None,
    ) -> float:
        """The accuracy on the labelled rows."""
        predicted = self.predict(vertices).astype(object)
        y, weights = self._labelled(Rows.of(self.graph_, vertices), y, sample_weight)
        return float(np.average(predicted == y.astype(object), weights=weights))

    @property
    def coef_(self) -> Float[Host, "classes covariates"]:
        """The change in each class's indicator per unit of each covariate."""
        return self._coefficients()[0][:, :-1] * self._scale

    @property
    def coef_std_(self) -> Float[Host, "classes covariates"]:
        return self._coefficients()[1][:-1] * self._scale + 0 * self.coef_

    @property
    def intercept_(self) -> Float[Host, " classes"]:
        return self._coefficients()[0][:, -1] * self._scale + self._frequencies

    def summary(self) -> Summary:
        """The fitted parameters and coefficients, with 95% intervals, as a table."""
        check_is_fitted(self)
        listed = {
            f"{name} ({label})": Estimate.normal(x, std)
            for label, *row in zip(
                self.classes_, self.coef_, self.coef_std_, strict=True
            )
            for name, x, std in zip(self._covariates.names, *row, strict=True)
        }
        return self._summary(self._scale, listed)
