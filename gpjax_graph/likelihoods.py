"""Likelihoods for counts that GPJax lacks, and the offset that goes with them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import numpyro.distributions as distributions
import paramax
from gpjax.distributions import GaussianDistribution
from gpjax.likelihoods import AbstractLikelihood, Gaussian
from gpjax.mean_functions import AbstractMeanFunction
from gpjax.parameters import val
from jaxtyping import Float, Num

from gpjax_graph.checks import check_count, refuse_if
from gpjax_graph.kernels.parameters import positive
from gpjax_graph.linalg import dense
from gpjax_graph.typing import Array, Given, Parameter


class Binomial(AbstractLikelihood):
    """Successes in ``trials``, one number or one per row, with log-odds f."""

    trials: Parameter

    def __init__(self, trials: Given[npt.ArrayLike]) -> None:
        super().__init__()
        counts: Array = trials if isinstance(trials, jax.Array) else np.asarray(trials)
        counts = dense.plain(counts).astype(float).reshape(-1, 1)
        bad = ~((counts >= 0) & (counts % 1 == 0))
        counts = refuse_if(counts, bad, "trials must be whole numbers, at least 0.")
        self.trials = paramax.NonTrainable(dense.exported(counts))

    def link_function(self, f: Float[Array, "..."]) -> distributions.Distribution:
        trials = val(self.trials)
        if trials.size > 1 and trials.size not in f.shape[:1] + f.shape[-2:-1]:
            raise ValueError(
                f"There are trials for {trials.size:,} rows, but f has shape "
                f"{f.shape}. For other rows make another Binomial; GPJax's variational "
                "families need one number of trials."
            )
        shape = () if trials.size == 1 else trials.shape[: f.ndim]
        return distributions.BinomialLogits(f, trials.reshape(shape))

    def predict(self, dist: Given[GaussianDistribution]) -> distributions.Distribution:
        """At nearly the mean probability (MacKay, 1992)."""
        return self.link_function(dist.mean / jnp.sqrt(1 + np.pi * dist.variance / 8))


class NegativeBinomial(AbstractLikelihood):
    """Counts with mean μ = exp(f) and variance μ + dispersion · μ²."""

    dispersion: Parameter

    def __init__(self, dispersion: Given[Parameter] = 1.0) -> None:
        super().__init__()
        self.dispersion = positive("dispersion", dispersion)

    def link_function(self, f: Float[Array, "..."]) -> distributions.Distribution:
        return distributions.NegativeBinomial2(jnp.exp(f), 1 / val(self.dispersion))

    def predict(self, dist: Given[GaussianDistribution]) -> distributions.Distribution:
        """With the mean and variance of a new count."""
        dispersion = (1 + val(self.dispersion)) * jnp.exp(dist.variance) - 1
        mean = jnp.exp(dist.mean + dist.variance / 2)
        return distributions.NegativeBinomial2(mean, 1 / dispersion)


class WeightedGaussian(Gaussian):
    """The noise variance of each training row is obs_stddev² over its weight."""

    weights: Parameter

    def __init__(
        self, obs_stddev: Given[Parameter], weights: Float[Array, " n"]
    ) -> None:
        super().__init__(obs_stddev)
        self.weights = paramax.NonTrainable(dense.exported(weights))

    def noise_vector(self, n: int) -> Float[Array, " n"]:
        stddev, weights = dense.plain((self.obs_stddev, self.weights))
        return np.ones(n) * stddev**2 / weights  # type: ignore[operator]


class Offset(AbstractMeanFunction):
    """The inputs' ``column``, as it is: for counts, the log of the exposure."""

    column: int = eqx.field(static=True)

    def __init__(self, column: Given[int]) -> None:
        self.column = check_count("column", column, least=0)

    def __call__(self, x: Num[Array, "n d"]) -> Float[Array, "n 1"]:
        if self.column >= x.shape[1]:
            raise ValueError(
                f"Offset reads column {self.column}, but the inputs have {x.shape[1]}, "
                "numbered from 0. Add the log of the exposure as a column."
            )
        return 1.0 * x[:, self.column, None]
