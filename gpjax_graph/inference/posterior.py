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
from jaxtyping import Float, Int, Num

from gpjax_graph.checks import check_count, check_option, is_traced, listing, warn
from gpjax_graph.inference import evidence
from gpjax_graph.inference.evidence import Problem, Solved, mean_at
from gpjax_graph.inference.plan import Plan, choose
from gpjax_graph.inference.propagation import (
    Sweep,
    converge,
    first_sites,
    held_still,
    problem_of,
)
from gpjax_graph.inference.sites import rule_for
from gpjax_graph.inference.terms import Terms, linear_terms
from gpjax_graph.latent import dense as any_kernel
from gpjax_graph.latent.base import Field, Solution
from gpjax_graph.latent.eigen import Complement
from gpjax_graph.latent.linear import LinearFactor, features_of
from gpjax_graph.linalg import dense, host
from gpjax_graph.resources import require_memory, waiting
from gpjax_graph.typing import Array, Draws, Given, Host, Key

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

    @property
    def is_gaussian(self) -> bool:
        return isinstance(self.likelihood, gpx.likelihoods.Gaussian)

    @dense.lazy
    def plan(self) -> Plan:
        plain = type(self.likelihood) is gpx.likelihoods.Gaussian
        one_noise = plain and np.size(dense.plain(self.likelihood.obs_stddev)) == 1
        return choose(
            self.prior,
            dense.plain(self.train_data.X),
            one_noise,
            self.train_data.y.shape[1],
        )

    @dense.lazy
    def _parts(self) -> tuple[Field, Float[Array, "n #p"], Num[Array, "n p"]]:
        x, y = dense.plain((self.train_data.X, self.train_data.y))
        return (
            self.plan.field(self.prior.kernel, x),
            mean_at(self.prior.mean_function, x),
            y,
        )

    @dense.lazy
    def sweep(self) -> Sweep:
        """The converged sites of a likelihood that is not Gaussian."""
        field, mean, y = self._parts
        rule = rule_for(self.likelihood, y)
        with waiting("Conditioning"):
            sites = first_sites(rule, mean)
            last = converge(field, mean, rule, sites, self.plan.site_tolerance)
        if not is_traced(last.changes) and len(rows := self._unsettled(last)):
            warn(
                f"The sites of rows {listing(rows.tolist())} did not converge, so this "
                "posterior is unreliable. Is the likelihood log-concave, and the "
                "prior's variance of a sensible size?",
                RuntimeWarning,
            )
        return last

    def _unsettled(self, last: Sweep) -> Int[Host, " k"]:
        return np.flatnonzero(~(np.asarray(last.changes) <= self.plan.site_tolerance))

    @property
    def unconverged(self) -> Int[Host, " k"]:
        """The rows whose sites did not converge."""
        return np.zeros(0, int) if self.is_gaussian else self._unsettled(self.sweep)

    @dense.lazy
    def problem(self) -> Problem:
        if not self.is_gaussian:
            return self.solved.problem
        field, mean, y = self._parts
        noise = evidence.noise_of(self.likelihood, self.prior.jitter, len(y))
        return Problem(field, noise, y - mean)

    @dense.lazy
    def solved(self) -> Solved:
        if self.is_gaussian:
            with waiting("Conditioning"):
                return self.problem.solve()
        if not is_traced((last := self.sweep).sites):
            return last.solved
        return problem_of(*self._parts[:2], held_still(last.sites, self, 0)).solve()

    def adopt(self, plan: Plan, found: Solved | Sweep) -> None:
        """Take this posterior's factor from a fit that has just made it."""
        self.__dict__.update(_lazy_plan=plan)
        if isinstance(found, Sweep):
            self.__dict__.update(_lazy_sweep=found)
        else:
            self.__dict__.update(_lazy_problem=found.problem, _lazy_solved=found)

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
        x, noise = self.problem.field.source.x, self.problem.noise
        gram = any_kernel.covariance(self.prior.kernel, x, "gram")
        return jnp.linalg.cholesky(gram + jnp.diag(noise))

    @property
    def coefficients(self) -> GaussianDistribution:
        """The posterior of the linear terms' coefficients.

        They come in the kernel's order: one per column of each ``Linear`` kernel, and
        one for each ``Constant``.
        """
        return _distribution(*self.linear_terms())

    def linear_terms(
        self, given: Solution | None = None
    ) -> tuple[Float[Array, "q p"], Float[Array, "q q"]]:
        """The coefficients' means, for the data or a solution, and their covariance."""
        (field, _, _), factor, solution = self.solved
        solution = given or solution
        if isinstance(factor, LinearFactor):
            return factor.coefficients(solution), factor.covariance
        kernel, x = self.prior.kernel, field.source.x
        if not (terms := Terms((), (), linear_terms(kernel, x.shape[1]))).linear:
            raise ValueError(
                "There are no coefficients: add a Linear or Constant kernel."
            )
        variances = terms.variances(kernel)
        cross = features_of(x, terms.columns) * variances
        explained = dense.product(cross.T, factor.solve(cross).alpha)
        prior = dense.namespace(variances).diag(variances)
        return dense.product(cross.T, solution.alpha), prior - explained

    @property
    def log_marginal_likelihood(self) -> Float[Array, ""]:
        """The evidence, summed over the columns of y."""
        if not self.is_gaussian:
            return self._approximate_evidence()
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
            return evidence.log_density(
                *field.logdet_and_misfit(noise, y, level), y.shape
            )
        return evidence.traced_evidence(problem, self.plan.hosted)

    @property
    def evidence_error(self) -> Float[Array, ""]:
        """The evidence's Monte Carlo standard error; 0 for an exact solver."""
        return dense.exported(self.solved.evidence_error())

    def _approximate_evidence(self) -> Float[Array, ""]:
        if not is_traced((last := self.sweep).sites):
            return dense.exported(last.evidence())
        (field, mean, y), pair = self._parts, (last.cavity, last.sites)
        cavity, sites = held_still(pair, self, 1)
        value = evidence.traced_evidence(
            problem_of(field, mean, sites), self.plan.hosted
        )
        value += rule_for(self.likelihood, y).refine(cavity, sites)[1].sum()
        return jnp.where(last.changes.max() <= self.plan.site_tolerance, value, jnp.nan)

    def loo(self) -> Float[Array, " np"]:
        """Each observation's log density given all the others."""
        if not self.is_gaussian:
            rule, last = rule_for(self.likelihood, self._parts[2]), self.sweep
            pair = held_still((last.cavity, last.sites), self, 0)
            return dense.exported(rule.predictive(*pair))
        with waiting("Leaving out"):
            errors, variances = self.solved.left_out()
        logs = dense.namespace(variances).log(2 * np.pi * variances)
        return dense.exported(-0.5 * (logs + errors.T**2 / variances).ravel())

    def means(self, x: Array) -> Float[Array, "k p"]:
        _, factor, solution = self.solved
        predict = functools.partial(factor.mean, solution=solution)
        with waiting("Predicting"):
            centred = dense.in_chunks(predict, x, factor.chunk, solution)
        return mean_at(self.prior.mean_function, x) + centred

    def moments(self, x: Array, joint: bool) -> tuple[Float[Array, "k p"], Array]:
        """The means, and the covariance or variances that the signals share."""
        _, factor, solution = self.solved
        predict = functools.partial(factor.moments, solution=solution, joint=joint)
        with waiting("Predicting"):
            rows = len(x) if joint else factor.chunk
            mean, spread = dense.in_chunks(predict, x, rows, solution)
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
        return _distribution(*self.moments(x, joint))

    def sample_approx(
        self, num_samples: Given[int], key: Key, num_features: int = 100
    ) -> Draws:
        """Sample functions; with a graph kernel they are exact, despite the name."""
        count = check_count("num_samples", num_samples)
        (field, noise, residual), factor, _ = self.solved
        rows, width = len(noise), residual.shape[1] * count
        work = f"{width:,} samples at {rows:,} observations"
        require_memory(48.0 * rows * width, work, "Draw fewer at a time.")
        options = (num_features,) if isinstance(field, any_kernel.KernelGram) else ()
        # Matheron's rule: correct a prior draw by what it gets wrong about the data.
        with waiting("Sampling"):
            prior = field.draws(key, width, *options)
            errors = noise[:, None] ** 0.5 * host.white_noise(key, 1, (rows, width))
            correction = factor.solve(
                residual.repeat(count, axis=1) - prior(field.source.x) - errors
            )

        def draws(x: Array) -> Array:
            mean = functools.partial(factor.mean, solution=correction)
            return prior(x) + dense.in_chunks(mean, x, factor.chunk, correction)

        return as_samples(self.prior.mean_function, draws, count)


def _distribution(mean: Float[Array, "k p"], spread: Array) -> GaussianDistribution:
    xp, columns = dense.namespace(spread), mean.shape[1]
    if spread.ndim == 2:
        scale = lx.MatrixLinearOperator(
            dense.exported(xp.kron(xp.eye(columns), spread))
        )
    else:
        scale = lx.DiagonalLinearOperator(dense.exported(xp.tile(spread, columns)))
    return GaussianDistribution(loc=dense.exported(mean.T.ravel()), scale=scale)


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
