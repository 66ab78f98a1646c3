"""What the posteriors of all solvers share."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from gpjax.conditioning import Posterior
from gpjax.distributions import GaussianDistribution
from gpjax.parameters import val
from jaxtyping import Float

from gpjax_graph.checks import check_count, check_option, is_traced
from gpjax_graph.linalg.eager import Backend, host_or_jit
from gpjax_graph.resources import require_memory
from gpjax_graph.typing import Array

Draws = Callable[[Any], Array]


class GraphPosterior(Posterior):
    """The posterior of p independent signals that share a kernel and their vertices.

    ``state`` holds the factorisation. Under a trace it is left empty and made on
    use, so that an objective traces only the evidence.
    """

    prior: Any
    likelihood: Any
    train_data: Any
    state: Any = eqx.field(default=None, kw_only=True)

    @property
    @abc.abstractmethod
    def solver(self) -> str:
        """The name of the method in use."""

    @abc.abstractmethod
    def _factorise(self) -> Any:
        """A named tuple with at least ``evidence`` and ``alpha``, which is Σ⁻¹r."""

    @abc.abstractmethod
    def _inverse_diagonal(self, state: Any) -> Float[Array, " n"]:
        """The diagonal of Σ⁻¹, where Σ is the covariance of the observations."""

    @abc.abstractmethod
    def _moments(self, state: Any, x: Array, dense: bool) -> tuple[Array, Array]:
        """The centred means, (n, p), and the covariance or variances."""

    @abc.abstractmethod
    def _draws(self, state: Any, count: int, key: Any, num_features: Any) -> Draws:
        """A function from inputs to centred samples of shape (n, p, count)."""

    def _evidence(self) -> Float[Array, ""]:
        return self._factorise().evidence

    def factorised(self) -> "GraphPosterior":
        return dataclasses.replace(self, state=self._factorise())

    def _state(self) -> Any:
        return self._factorise() if self.state is None else self.state

    @property
    def residual(self) -> Float[Array, "n p"]:
        return _subtract(self.train_data.y, self.prior.mean_function(self.train_data.X))

    @property
    def _noise(self) -> Float[Array, " n"]:
        return _noise(
            val(self.likelihood.obs_stddev), self.prior.jitter, self.train_data.n
        )

    @property
    def representer_weights(self) -> Float[Array, "n p"]:
        return self._state().alpha

    @property
    def log_marginal_likelihood(self) -> Float[Array, ""]:
        """The evidence, summed over the columns of y."""
        return self._evidence() if self.state is None else self.state.evidence

    def loo(self) -> Float[Array, " np"]:
        """Leave-one-out log densities, one column of y after the other."""
        return loo_densities(*self.loo_errors())

    def loo_errors(self) -> tuple[Float[Array, "n p"], Float[Array, " n"]]:
        """Each observation minus its leave-one-out mean, and that error's variance."""
        state = self._state()
        precision = self._inverse_diagonal(state)
        return state.alpha / precision[:, None], 1 / precision

    def __call__(
        self, test_inputs: Any, *, covariance: Any = "dense"
    ) -> GaussianDistribution:
        check_option("covariance", covariance, ("dense", "diagonal"))
        if np.ndim(test_inputs) != 2:
            raise ValueError(
                f"Test inputs need one row each, as Graph.index gives; got shape "
                f"{np.shape(test_inputs)}."
            )
        dense = covariance == "dense"
        if dense:
            size = len(test_inputs) * self.train_data.y.shape[1]
            require_memory(
                32.0 * size**2,
                f"A dense covariance over {size:,} values",
                "Pass covariance='diagonal', ask for fewer vertices, or draw joint "
                "samples with sample_approx.",
            )
        mean, spread = self._moments(self._state(), test_inputs, dense)
        prior_mean = self.prior.mean_function(test_inputs)
        mean, spread = _by_column(prior_mean, mean, spread, self.prior.jitter)
        operator = lx.MatrixLinearOperator if dense else lx.DiagonalLinearOperator
        return GaussianDistribution(loc=mean, scale=operator(spread))

    def sample_approx(
        self, num_samples: Any, key: Any, num_features: Any = 100
    ) -> Draws:
        """Sample functions; with a graph kernel they are exact, despite the name."""
        count = check_count("num_samples", num_samples)
        return with_mean(
            self.prior, self._draws(self._state(), count, key, num_features)
        )


_subtract = host_or_jit(lambda _, a, b: a - b)


def with_mean(prior: Any, draws: Draws) -> Draws:
    def sample(test_inputs: Any) -> Float[Array, "np samples"]:
        values = prior.mean_function(test_inputs)[:, :, None] + draws(test_inputs)
        return jnp.swapaxes(values, 0, 1).reshape(-1, values.shape[-1])

    return sample


@jax.jit
def loo_densities(
    errors: Float[Array, "n p"], variances: Float[Array, " n"]
) -> Float[Array, " np"]:
    return -0.5 * (jnp.log(2 * jnp.pi * variances) + errors.T**2 / variances).ravel()


@host_or_jit
def _noise(on: Backend, stddev: Any, jitter: Any, count: int) -> Array:
    variance = on.np.square(stddev)
    if variance.size not in (1, count):
        raise ValueError(
            f"obs_stddev has {variance.size} values for {count} observations; give "
            "one, or one per observation."
        )
    return on.np.full(count, variance.reshape(-1) + jitter)


@host_or_jit
def _by_column(
    on: Backend, prior_mean: Array, mean: Array, spread: Array, jitter: Any
) -> tuple[Array, Array]:
    """The layout of ``MultiOutputGaussian``: all rows of one column, then the next."""
    columns, mean = mean.shape[1], (prior_mean + mean).T.ravel()
    if spread.ndim == 1:
        return mean, on.np.tile(on.np.maximum(spread, 0) + jitter, columns)
    spread = spread + jitter * on.np.eye(len(spread), dtype=spread.dtype)
    return mean, on.linalg.block_diag(*[spread] * columns)


_joined = host_or_jit(lambda on, parts, rows: on.np.concatenate(parts)[:rows])


def in_chunks(function: Callable[[Array], Any], x: Array, rows: int) -> Any:
    """``function(x)`` for a row-wise function, on at most ``rows`` rows at a time."""
    if len(x) <= rows:
        return function(x)
    count = -(-len(x) // rows)
    # Equal chunks compile once.
    padded = np.minimum(np.arange(count * -(-len(x) // count)), len(x) - 1).reshape(
        count, -1
    )
    if is_traced(x):
        parts = jax.lax.map(function, x[padded])
        return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[: len(x)], parts)
    parts = [jax.block_until_ready(function(chunk)) for chunk in np.asarray(x)[padded]]
    return jax.tree.map(lambda *a: _joined(a, len(x)), *parts)
