"""The posterior, whichever solver made it."""

import functools
from typing import Literal

import gpjax as gpx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import numpy.typing as npt
from gpjax.conditioning import Posterior
from gpjax.distributions import GaussianDistribution
from gpjax.mean_functions import AbstractMeanFunction, Constant, Zero
from jaxtyping import Float

from gpjax_graph.checks import check_count, check_option, is_traced
from gpjax_graph.inference import evidence
from gpjax_graph.inference.evidence import Problem, Solved, mean_at
from gpjax_graph.inference.plan import Plan, choose
from gpjax_graph.latent.dense import KernelGram
from gpjax_graph.latent.eigen import Complement
from gpjax_graph.latent.gram import GramFactor
from gpjax_graph.linalg import dense, host
from gpjax_graph.resources import require_memory
from gpjax_graph.typing import Array, Draws, Given, Key

_STORED = "prior", "likelihood", "train_data"


class GraphPosterior(Posterior):
    """The posterior of p independent signals that share a kernel and their rows.

    As a pytree, and in a pickle, it is only the model and the data. The factor is made
    from those on first use and then kept, so no copy can hold a stale one. Results list
    all rows of the first signal, then of the next, as ``MultiOutputGaussian`` does.
    """

    prior: gpx.Prior
    likelihood: gpx.likelihoods.AbstractLikelihood
    train_data: gpx.Dataset

    def __getstate__(self) -> dict[str, object]:
        return {name: self.__dict__[name] for name in _STORED}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update({name: state[name] for name in _STORED})

    @dense.lazy
    def plan(self) -> Plan:
        one_noise = np.size(dense.plain(self.likelihood.obs_stddev)) == 1
        return choose(self.prior, dense.plain(self.train_data.X), one_noise)

    @dense.lazy
    def problem(self) -> Problem:
        x, y = dense.plain((self.train_data.X, self.train_data.y))
        return Problem(
            self.plan.field(self.prior.kernel, x),
            evidence.noise_of(self.likelihood, self.prior.jitter, len(x)),
            y - mean_at(self.prior.mean_function, x),
        )

    @dense.lazy
    def solved(self) -> Solved:
        return self.problem.solve()

    def adopt(self, solved: Solved) -> None:
        """Take this posterior's factor from a fit that has just made it."""
        self.__dict__.update(_lazy_problem=solved.problem, _lazy_solved=solved)

    @property
    def solver(self) -> str:
        """The name of the method in use."""
        return self.plan.solver

    @property
    def residual(self) -> Float[Array, "n p"]:
        return dense.exported(self.problem.residual)

    @property
    def representer_weights(self) -> Float[Array, "n p"]:
        return dense.exported(self.solved.solution.alpha)

    @property
    def cholesky_factor(self) -> Float[Array, "n n"]:
        if self.solver != "dense":
            raise AttributeError(f"The {self.solver} solver has no cholesky_factor.")
        factor = self.solved.factor
        assert isinstance(factor, GramFactor)
        return jnp.tril(factor.root)

    @property
    def log_marginal_likelihood(self) -> Float[Array, ""]:
        """The evidence, summed over the columns of y."""
        field, noise, _ = problem = self.problem
        if not is_traced(evidence.numbers_of(problem)):
            return dense.exported(self.solved.evidence())
        mean, y = self.prior.mean_function, dense.plain(self.train_data.y)
        if (
            isinstance(field, Complement)
            and type(mean) in (Constant, Zero)
            and not is_traced(y)
        ):
            level = dense.plain(mean.constant)
            return evidence.log_density(*field.terms(noise, y, level), y.shape)
        return evidence.traced_evidence(problem)

    def loo(self) -> Float[Array, " np"]:
        """Each observation's log density given all the others."""
        errors, variances = self.loo_errors()
        logs = dense.namespace(variances).log(2 * np.pi * variances)
        return dense.exported(-0.5 * (logs + errors.T**2 / variances).ravel())

    def loo_errors(self) -> tuple[Float[Array, "n p"], Float[Array, " n"]]:
        """Each observation minus its leave-one-out mean, and that error's variance."""
        _, factor, solution = self.solved
        precision = factor.inverse_diagonal()
        return solution.alpha / precision[:, None], 1 / precision

    def moments(self, x: Array, joint: bool) -> tuple[Float[Array, "k p"], Array]:
        """The means, and the covariance or variances that the signals share."""
        _, factor, solution = self.solved
        predict = functools.partial(factor.moments, solution=solution, joint=joint)
        mean, spread = dense.in_chunks(
            predict, x, len(x) if joint else factor.chunk, solution
        )
        xp, jitter = dense.namespace(spread), self.prior.jitter
        spread = (
            spread + jitter * xp.eye(len(x))
            if joint
            else xp.maximum(spread, 0) + jitter
        )
        return mean_at(self.prior.mean_function, x) + mean, spread

    def __call__(
        self,
        test_inputs: Given[npt.ArrayLike],
        *,
        covariance: Given[Literal["dense", "diagonal"]] = "dense",
    ) -> GaussianDistribution:
        """The signal, without noise, at k rows like those of the training inputs.

        ``"diagonal"`` takes memory linear in k, and ``"dense"`` quadratic.
        """
        check_option("covariance", covariance, ("dense", "diagonal"))
        x, columns = _rows(test_inputs), self.train_data.y.shape[1]
        if joint := covariance == "dense":
            require_memory(
                32.0 * (len(x) * columns) ** 2,
                f"A dense covariance over {len(x) * columns:,} values",
                "Pass covariance='diagonal', ask for fewer vertices, or draw joint "
                "samples with sample_approx.",
            )
        mean, spread = self.moments(x, joint)
        xp = dense.namespace(spread)
        if joint:
            scale = lx.MatrixLinearOperator(
                dense.exported(xp.kron(xp.eye(columns), spread))
            )
        else:
            scale = lx.DiagonalLinearOperator(dense.exported(xp.tile(spread, columns)))
        return GaussianDistribution(loc=dense.exported(mean.T.ravel()), scale=scale)

    def sample_approx(
        self, num_samples: Given[int], key: Key, num_features: int = 100
    ) -> Draws:
        """Sample functions; with a graph kernel they are exact, despite the name."""
        count = check_count("num_samples", num_samples)
        (field, noise, residual), factor, _ = self.solved
        rows, width = len(noise), residual.shape[1] * count
        work = f"{width:,} samples at {rows:,} observations"
        require_memory(48.0 * rows * width, work, "Draw fewer at a time.")
        options = (num_features,) if isinstance(field, KernelGram) else ()
        prior = field.draws(key, width, *options)
        # Matheron's rule: correct a prior draw by what it gets wrong about the data.
        errors = noise[:, None] ** 0.5 * host.white_noise(key, 1, (rows, width))
        correction = factor.solve(
            residual.repeat(count, axis=1) - prior(field.source.x) - errors
        )

        def draws(x: Array) -> Array:
            mean = functools.partial(factor.mean, solution=correction)
            return prior(x) + dense.in_chunks(mean, x, factor.chunk, correction)

        return as_samples(self.prior.mean_function, draws, count)


def _rows(inputs: Given[npt.ArrayLike]) -> Array:
    if np.ndim(inputs) != 2:
        raise ValueError(
            "Test inputs need one row each, as Graph.index gives; got shape "
            f"{np.shape(inputs)}."
        )
    return dense.plain(inputs if isinstance(inputs, jax.Array) else np.asarray(inputs))


def as_samples(mean: AbstractMeanFunction, draws: Draws, count: int) -> Draws:
    """From centred draws with ``count`` columns per signal, to what users get."""

    def sample(test_inputs: Given[npt.ArrayLike]) -> Float[Array, "kp samples"]:
        x = _rows(test_inputs)
        work = f"{count:,} samples at {len(x):,} rows"
        require_memory(32.0 * len(x) * count, work, "Ask for fewer at a time.")
        centred = draws(x)
        signals = centred.reshape(len(x), centred.shape[1] // count, count)
        values = mean_at(mean, x)[:, :, None] + signals
        return dense.exported(values.swapaxes(0, 1).reshape(-1, count))

    return sample
