"""GraphPrior and its model, which plug the solvers into GPJax."""

from typing import Any

import equinox as eqx
import gpjax as gpx
import numpy as np
from gpjax.likelihoods import Gaussian

from gpjax_graph.bases import spectrum
from gpjax_graph.bases.domain import ALWAYS_EIGEN
from gpjax_graph.checks import check_count, check_option, is_traced
from gpjax_graph.inference import choice, precision, spectral
from gpjax_graph.inference.dense import GPJaxPosterior
from gpjax_graph.inference.noise import without_plateau
from gpjax_graph.inference.posterior import with_mean
from gpjax_graph.kernels import AbstractGraphKernel, GraphKernel
from gpjax_graph.kernels.base import graph_kernels_in
from gpjax_graph.kernels.parameters import pinned


class GraphPrior(gpx.Prior):
    """A ``gpx.Prior`` that uses the graph's structure under a Gaussian likelihood.

    ``solver`` is ``"auto"`` for the cheapest method, ``"spectral"`` for eigenpairs or
    resolvents, or ``"precision"`` for the sparse precision matrix. Other kernels and
    likelihoods behave as in GPJax.
    """

    solver: str = eqx.field(static=True, default="auto")

    def __init__(
        self, kernel: Any, mean_function: Any, jitter: Any = 1e-6, solver: Any = "auto"
    ) -> None:
        check_option("solver", solver, ("auto", "spectral", "precision"))
        if isinstance(kernel, GraphKernel):
            # It may have been frozen since the kernel was built.
            kernel = eqx.tree_at(lambda k: k.smoothness, kernel, replace_fn=pinned)
        if solver == "precision" and (obstacle := choice.precision_obstacle(kernel)):
            raise ValueError(f"solver='precision' needs {obstacle}")
        super().__init__(kernel=kernel, mean_function=mean_function, jitter=jitter)
        self.solver = solver

    def __mul__(self, other: Any) -> Any:
        model = super().__mul__(other)
        if type(other) is Gaussian:
            # Smaller graphs keep GPJax's parameters, and so follow its fits exactly.
            if (
                not choice.precision_obstacle(self.kernel)
                and self.kernel.num_vertex > ALWAYS_EIGEN
            ):
                other = without_plateau(other)
            return GraphModel(prior=self, likelihood=other)
        if self.solver == "precision":
            raise ValueError(
                "solver='precision' needs Gaussian noise: write prior * "
                "gpx.likelihoods.Gaussian(), or leave solver at 'auto'."
            )
        return model

    def sample_approx(self, num_samples: Any, key: Any, num_features: Any = 100) -> Any:
        """Sample functions; with a graph kernel they are exact, despite the name."""
        kernel: Any = self.kernel
        if not isinstance(self.kernel, AbstractGraphKernel):
            return super().sample_approx(num_samples, key, num_features)
        count = check_count("num_samples", num_samples)
        smoothness = choice.precision_smoothness(self, self._decomposition_seconds)
        if (
            smoothness is not None
            and self.solver == "auto"
            and kernel.domain.can_decompose()
        ):
            excess = precision.judge(kernel, smoothness, np.inf)[3]
            smoothness = None if is_traced(excess) or excess > 0 else smoothness
        if smoothness is not None:
            return with_mean(
                self, precision.prior_draws(kernel, smoothness, count, key)
            )
        choice.require_eigenpairs(kernel)
        return with_mean(self, spectral.prior_draws(kernel, count, key))

    def _decomposition_seconds(self) -> float:
        domain = self.kernel.domain
        fits = domain.can_decompose()
        return spectrum.decomposition_seconds(domain.laplacian) if fits else np.inf


class GraphModel(gpx.ConjugateModel):
    """What ``GraphPrior(...) * Gaussian()`` gives."""

    def condition(self, train_data: Any) -> Any:
        """The posterior; its ``solver`` attribute names the method chosen."""
        kernel, y = self.prior.kernel, train_data.y
        if not isinstance(kernel, AbstractGraphKernel):
            for part in graph_kernels_in(kernel):
                # Inside a sum a kernel sees one row at a time; show it the whole set.
                part.domain.basis_for(part.vertices_of(train_data.X))
            if y.shape[1] == 1 and self.prior.solver != "precision":
                return GPJaxPosterior(self.prior, self.likelihood, train_data)
        if not is_traced(y) and not np.isfinite(np.asarray(y)).all():
            raise ValueError(
                "y has NaN or infinite values. Leave unobserved vertices out."
            )
        posterior = choice.plan(self.prior, self.likelihood, train_data)
        return posterior if is_traced(self, train_data) else posterior.factorised()
