"""Regression on the vertices of a graph."""

from typing import NamedTuple

import jax
import numpy as np
import numpy.typing as npt
from jaxtyping import Float
from scipy.stats import norm
from sklearn.base import RegressorMixin
from sklearn.utils import check_random_state

from gpjax_graph.checks import check_count
from gpjax_graph.estimators.base import GraphGP, in_64_bit
from gpjax_graph.labels import is_missing
from gpjax_graph.typing import Given, Host, Labelled


class LeaveOneOut(NamedTuple):
    """Each training value predicted from all the others, noise included."""

    mean: Float[Host, " n"]
    std: Float[Host, " n"]
    log_density: Float[Host, " n"]


class GraphGPRegressor(RegressorMixin, GraphGP):
    """GP regression from vertex labels to numbers; ``GraphGP`` lists the arguments.

    ``model_`` describes ``(y - y_mean_) / y_scale_``. Everything else, ``noise_std_``
    and ``log_marginal_likelihood_`` included, is in the units of ``y``.
    """

    @in_64_bit
    def fit(
        self, vertices: Given[Labelled], y: Given[npt.ArrayLike]
    ) -> "GraphGPRegressor":
        graph, positions, y = self._observations(vertices, y)
        if y.dtype == object:
            self._refuse_missing(graph, positions[list(map(is_missing, y))])
        try:
            y = y.astype(float)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"y must be numbers ({error}); for classes use GraphGPClassifier."
            ) from None
        self._refuse_missing(graph, positions[~np.isfinite(y)])
        varies = np.ptp(y) > 0
        self.y_mean_ = float(y.mean() if varies else y[0])
        self.y_scale_ = float(y.std() if varies else abs(y[0]) or 1.0)
        self._fit(graph, positions, (y[:, None] - self.y_mean_) / self.y_scale_)
        self.noise_std_ = self._fitted.values["noise"] * self.y_scale_
        self.log_marginal_likelihood_ = self._fitted.evidence - len(y) * np.log(
            self.y_scale_
        )
        return self

    @in_64_bit
    def predict(
        self, vertices: Given[Labelled], return_std: bool = False
    ) -> Host | tuple[Host, Host]:
        """The posterior mean and, if asked, the standard deviation without noise."""
        mean, variance = self._latent(vertices)
        mean = self.y_mean_ + self.y_scale_ * mean[:, 0]
        return (mean, self.y_scale_ * np.sqrt(variance)) if return_std else mean

    @in_64_bit
    def sample_y(
        self,
        vertices: Given[Labelled],
        n_samples: Given[int] = 1,
        random_state: Given[int | np.random.RandomState | None] = 0,
    ) -> Float[Host, "n samples"]:
        """Joint samples of the signal without noise, one per column."""
        count, x, posterior = (
            check_count("n_samples", n_samples),
            self.inputs(vertices),
            self.posterior_,
        )
        key = jax.random.key(check_random_state(random_state).randint(2**31 - 1))
        if posterior.solver in ("dense", "resolvent"):
            draws = posterior(x).sample(key, (count,)).T
        else:
            draws = posterior.sample_approx(count, key)(x)
        return self.y_mean_ + self.y_scale_ * np.asarray(draws)

    @in_64_bit
    def leave_one_out(self) -> LeaveOneOut:
        """In the order of the training rows, at the fitted hyperparameters."""
        mean, variance = self._left_out()
        mean, std = self.y_scale_ * mean[:, 0], self.y_scale_ * np.sqrt(variance)
        density = norm.logpdf(self.y_scale_ * self._targets[:, 0], mean, std)
        return LeaveOneOut(self.y_mean_ + mean, std, density)
