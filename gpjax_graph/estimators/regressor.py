"""Regression on the vertices of a graph."""

from typing import Literal, NamedTuple

import jax
import numpy as np
import numpy.typing as npt
from gpjax.likelihoods import Poisson
from jaxtyping import Float
from scipy.special import ndtr
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from gpjax_graph.checks import check_count, check_level, check_option
from gpjax_graph.estimators import readings
from gpjax_graph.estimators.base import GraphGP, Summary, in_64_bit, whole_or_not_at_all
from gpjax_graph.estimators.fitting import COUNTS, LEAST_NOISE, Design, Likelihood
from gpjax_graph.estimators.outcomes import Outcome
from gpjax_graph.estimators.readings import Numbers, Rows
from gpjax_graph.graph import GraphLike, as_graph
from gpjax_graph.inference.plan import Solver
from gpjax_graph.inference.result import Estimate
from gpjax_graph.inference.sites import check_outcomes
from gpjax_graph.likelihoods import Binomial
from gpjax_graph.resources import require_memory
from gpjax_graph.typing import Given, Host, Labelled, PerVertex


class LeaveOneOut(NamedTuple):
    """Each training value predicted from all the others, noise included."""

    mean: Float[Host, " n"]
    std: Float[Host, " n"]
    log_density: Float[Host, " n"]


class GraphGPRegressor(RegressorMixin, GraphGP):
    """GP regression from vertex labels to numbers; ``GraphGP`` lists the arguments.

    ``likelihood`` is ``"gaussian"``, ``"student"`` for outliers, or for counts
    ``"poisson"``, ``"negative_binomial"`` or ``"binomial"``. The *signal* is then the
    rate per unit of exposure, or the probability.

    ``model_`` describes ``(y - y_mean_) / y_scale_``. Everything else, ``noise_std_``
    and ``log_marginal_likelihood_`` included, is in the units of ``y``.
    """

    def __init__(
        self,
        graph: Given[GraphLike],
        *,
        likelihood: Given[Likelihood] = "gaussian",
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
        self.likelihood = likelihood

    @whole_or_not_at_all
    def fit(
        self,
        vertices: Given[Labelled],
        y: Numbers,
        exposure: Numbers = None,
        sample_weight: Numbers = None,
    ) -> "GraphGPRegressor":
        """``exposure`` holds the populations, expected counts or trials of counts.

        With Gaussian noise, a row's variance is ``noise_std_``² over its weight. Rows
        of zero weight or exposure are unobserved.
        """
        check_option("likelihood", self.likelihood, ("gaussian", "student", *COUNTS))
        rows = Rows.of(as_graph(self.graph), vertices)
        counts = self.likelihood in COUNTS
        values = rows.numbers(y, "y", "For classes use GraphGPClassifier.")
        if exposure is not None and not counts:
            raise ValueError(
                "exposure is for counts; set likelihood=, or use sample_weight."
            )
        if sample_weight is not None and self.likelihood != "gaussian":
            raise ValueError(
                "sample_weight needs likelihood='gaussian'; counts take exposure."
            )
        name = "exposure" if counts else "sample_weight"
        amounts = rows.amounts(exposure if counts else sample_weight, name)
        if counts:
            self._check_counts(rows, values, amounts)
        source = np.where(amounts > 0, np.arange(len(values)), -1)
        if not counts and len(used := np.flatnonzero(amounts)):
            source[used] = used[readings.originals(rows.positions[used], values[used])]
        if not len(kept := np.unique(source[source >= 0])):
            raise ValueError(
                f"There is nothing to fit: no rows, or every {name} is zero."
            )
        self._rows = np.where(source < 0, -1, np.searchsorted(kept, source))
        self._exposed = exposure is not None
        fit = self._fit_counts if counts else self._fit_numbers
        fit(rows._replace(positions=rows.positions[kept]), values[kept], amounts[kept])
        self._widest = self._widest_on_islands()
        stretch = len(kept) * np.log(self.y_scale_)
        self.log_marginal_likelihood_ = self._fitted.evidence - stretch
        return self

    def _check_counts(self, rows: Rows, y: Host, exposure: Host) -> None:
        rows.refuse((exposure == 0) & (y > 0), "There is a count but no exposure")
        if self.likelihood == "binomial":
            rows.refuse(exposure % 1 != 0, "The number of trials is fractional")
        likelihood = Binomial(exposure) if self.likelihood == "binomial" else Poisson()
        check_outcomes(likelihood, y[:, None], rows.name)

    def _fit_counts(self, rows: Rows, y: Host, exposure: Host) -> None:
        binomial, self.y_mean_, self.y_scale_ = self.likelihood == "binomial", 0.0, 1.0
        level = Outcome(self.likelihood).crude_level(y, exposure)
        design = Design({}, likelihood=self.likelihood, level=level, amounts=exposure)
        varies = len(y) > 1 and y.any() and not (binomial and (y == exposure).all())
        self._fit(rows.graph, rows.positions, y[:, None], design, bool(varies))
        if self.likelihood == "negative_binomial":
            self.dispersion_ = self._outcome.noise

    def _fit_numbers(self, rows: Rows, y: Host, weights: Host) -> None:
        varies, self._weight = bool(np.ptp(y) > 0), float(weights.mean())
        centre = np.average(y, weights=weights) if varies else y[0]
        spread = np.sqrt(np.average((y - centre) ** 2, weights=weights))
        scale = spread or abs(y[0]) or 1.0
        if self.likelihood == "student" and varies:
            low, centre, high = np.quantile(y, [0.1, 0.5, 0.9])
            scale = (high - low) / 2.56 or scale
        self.y_mean_, self.y_scale_ = float(centre), float(scale)
        relative = weights / self._weight if np.ptp(weights) else None
        design = Design({}, 0, self.likelihood, LEAST_NOISE, amounts=relative)
        targets = (y[:, None] - centre) / scale
        self._fit(rows.graph, rows.positions, targets, design, varies)
        self.noise_std_ = self._fitted.values["noise"] * self._noise_unit() * scale
        far = np.flatnonzero(readings.far_out(y))
        if self.likelihood == "gaussian" and len(far):
            missed = np.abs(targets - self._left_out()[0])[far, 0] * scale
            alone = missed > np.abs(y[far] - np.median(y)) / 2
            readings.warn_of_outliers(rows, far[alone], y)

    def _widest_on_islands(self) -> Float[Host, " N"] | None:
        """Data hardly limit the variance of a component that they do not reach.

        Nothing observed depends on it, so it gets at most the spread seen elsewhere.
        """
        parts = self._laplacian.components
        reached = np.isin(parts, parts[self._positions])
        if reached.all() or not self._fitted.estimates:
            return None
        (_, noise, residual), factor, solution = self.posterior_.solved
        mean = residual[:, 0] - noise * solution.alpha[:, 0]
        if self.posterior_.plan.is_estimated:  # these draws serve predictions too
            variance = factor.moments(self._data().X, solution, False)[1]
        else:
            variance = noise * np.maximum(1 - noise * factor.inverse_diagonal(), 0)
        return np.where(reached, np.inf, float(mean.var() + variance.mean()))

    def _narrowing(self, x: Host, variance: Float[Host, " n"]) -> Float[Host, " n"]:
        widest = np.inf if self._widest is None else self._widest[x[:, 0].astype(int)]
        return np.sqrt(np.minimum(widest / variance, 1))

    def _noise_unit(self) -> float:
        return self._weight**0.5 if self._design.likelihood not in COUNTS else 1.0

    @property
    def _outcome(self) -> Outcome:
        check_is_fitted(self)
        found = Outcome.fitted(self._design.likelihood, self._fitted.values)
        return found._replace(noise=self.noise_std_) if found.is_continuous else found

    def _latent(
        self, vertices: Given[Labelled], joint: bool = False
    ) -> tuple[Host, Host]:
        """The mean, and the variances or covariance, on the link's scale."""
        if not len(x := self.inputs(vertices)):
            return np.empty(0), np.empty((0,) * (1 + joint))
        work = f"A covariance of {len(x):,} vertices"
        require_memory(40.0 * joint * len(x) ** 2, work, "Ask for fewer.")
        mean, spread = map(np.asarray, self.posterior_.moments(x, joint))
        scales = self.y_scale_ * self._narrowing(
            x, spread.diagonal() if joint else spread
        )
        spread = (scales[:, None] if joint else scales) * spread * scales
        return self.y_mean_ + self.y_scale_ * mean[:, 0], spread

    @in_64_bit
    def predict(
        self,
        vertices: Given[Labelled],
        return_std: bool = False,
        return_cov: bool = False,
    ) -> Host | tuple[Host, Host]:
        """The signal's posterior mean and, if asked, its deviation or covariance."""
        if return_std and return_cov:
            raise ValueError("Ask for at most one of return_std and return_cov.")
        if self._outcome.is_continuous and not (return_std or return_cov):
            return self.y_mean_ + self.y_scale_ * self._means(vertices)[:, 0]
        mean, spread = self._outcome.moments(*self._latent(vertices, return_cov))
        if return_cov:
            return mean, spread
        return (mean, np.sqrt(spread)) if return_std else mean

    def _exposures(self, rows: Rows, exposure: Numbers) -> Float[Host, " n"]:
        if self._outcome.is_continuous and exposure is not None:
            raise ValueError("exposure is for counts; this model has none.")
        if exposure is not None or self._outcome.is_continuous or not self._exposed:
            return rows.amounts(exposure, "exposure")
        own = np.zeros(self.graph_.num_vertices)
        own[self._positions] = self._design.amounts
        unclear = np.bincount(self._positions, minlength=len(own)) != 1
        rows.refuse(
            unclear[rows.positions], "The fit had no single exposure", "Pass exposure=."
        )
        return own[rows.positions]

    @in_64_bit
    def predict_interval(
        self,
        vertices: Given[Labelled],
        level: Given[float] = 0.95,
        exposure: Numbers = None,
    ) -> tuple[Host, Host]:
        """The ends of a central interval for a new reading or count.

        ``exposure`` defaults to the one that each vertex was fitted with.
        """
        tail, latent = (1 - check_level(level)) / 2, self._latent(vertices)
        amounts = self._exposures(Rows.of(self.graph_, vertices), exposure)
        quantile = self._outcome.quantile
        return quantile(tail, *latent, amounts), quantile(1 - tail, *latent, amounts)

    @in_64_bit
    def exceedance(
        self, vertices: Given[Labelled], threshold: Given[npt.ArrayLike]
    ) -> Float[Host, " n"]:
        """The probability that the signal is above one threshold, or one per vertex."""
        mean, variance = self._latent(vertices)
        bar = Rows.of(self.graph_, vertices).each(threshold, "threshold")
        return ndtr((mean - self._outcome.link(bar)) / np.sqrt(variance))

    @in_64_bit
    def sample_y(
        self,
        vertices: Given[Labelled],
        n_samples: Given[int] = 1,
        random_state: Given[int | np.random.RandomState | None] = 0,
    ) -> Float[Host, "n samples"]:
        """Joint samples of the signal without noise, one per column."""
        count = check_count("n_samples", n_samples)
        random = check_random_state(random_state)
        if self.posterior_.solver in ("dense", "resolvent"):
            mean, covariance = self._latent(vertices, joint=True)
            sizes, axes = np.linalg.eigh(covariance)
            root = axes * np.sqrt(np.maximum(sizes, 0)) @ axes.T
            draws = mean[:, None] + root @ random.standard_normal((len(mean), count))
        else:
            key = jax.random.key(random.randint(2**31 - 1))
            x = self.inputs(vertices)
            draws = np.asarray(self.posterior_.sample_approx(count, key)(x))
            if self._widest is not None:
                mean, variance = map(np.asarray, self.posterior_.moments(x, False))
                draws = mean + (draws - mean) * self._narrowing(x, variance)[:, None]
            draws = self.y_mean_ + self.y_scale_ * draws
        return self._outcome.rate(draws)

    def score(
        self,
        vertices: Given[Labelled],
        y: Numbers,
        sample_weight: Numbers = None,
        exposure: Numbers = None,
    ) -> float:
        """R², or for counts the share of the deviance of one common rate explained."""
        rate, rows = np.asarray(self.predict(vertices)), Rows.of(self.graph_, vertices)
        values, amounts = rows.numbers(y, "y"), self._exposures(rows, exposure)
        weights = rows.amounts(sample_weight, "sample_weight")
        if self._outcome.is_continuous:
            return float(r2_score(values, rate, sample_weight=weights))
        self._check_counts(rows, values, amounts)
        common = weights @ values / (weights @ amounts)
        ours, null = (
            weights @ self._outcome.deviance(values, x, amounts) for x in (rate, common)
        )
        return float(1 - ours / null) if null > 0 else float(ours == 0)

    @in_64_bit
    def leave_one_out(self) -> LeaveOneOut:
        """In the order of the training rows, at the fitted hyperparameters.

        A copied row is left out with its original. Unobserved rows get NaN.
        """
        posterior, amounts = self.posterior_, self._design.amounts
        if posterior.is_gaussian:
            means, variance = self._left_out()
            mean = self.y_mean_ + self.y_scale_ * means[:, 0]
            variance = self.y_scale_**2 * variance
        else:
            mean, variance = map(np.asarray, posterior.sweep.cavity)
            if not self._outcome.is_continuous:
                mean = mean - self._data().X[:, -1]
            latent = self.y_mean_ + self.y_scale_ * mean, self.y_scale_**2 * variance
            amounts = np.ones(1) if amounts is None else amounts
            mean, variance = self._outcome.reading(*latent, amounts)
        density = np.asarray(posterior.loo()) - np.log(self.y_scale_)
        parts = mean, np.sqrt(variance), density
        return LeaveOneOut(*(np.append(x, np.nan)[self._rows] for x in parts))

    @property
    def coef_(self) -> Float[Host, " covariates"]:
        """Per unit of each covariate; for counts, on the log or log-odds scale."""
        return self._coefficients()[0][0, :-1] * self.y_scale_

    @property
    def coef_std_(self) -> Float[Host, " covariates"]:
        return self._coefficients()[1][:-1] * self.y_scale_

    @property
    def intercept_(self) -> float:
        """The level where every covariate is zero."""
        return float(self._coefficients()[0][0, -1] * self.y_scale_ + self.y_mean_)

    def summary(self) -> Summary:
        """The fitted parameters and coefficients, with 95% intervals, as a table."""
        stds = self._coefficients()[1] * self.y_scale_
        names = *self._covariates.names, "intercept"
        rows = zip(names, [*self.coef_, self.intercept_], stds, strict=True)
        listed = {name: Estimate.normal(x, std) for name, x, std in rows if std > 0}
        return self._summary(self.y_scale_, listed)
