"""GraphPrior and its model, which plug the solvers into GPJax."""

from typing import Literal

import equinox as eqx
import gpjax as gpx
import numpy as np
from gpjax.kernels import AbstractKernel
from gpjax.likelihoods import AbstractLikelihood, Gaussian
from gpjax.mean_functions import AbstractMeanFunction

from gpjax_graph.bases.domain import StaticDomain
from gpjax_graph.bases.resolvent import require_eigenpairs
from gpjax_graph.checks import check_count, check_option, is_traced
from gpjax_graph.inference import plan
from gpjax_graph.inference.noise import without_plateau
from gpjax_graph.inference.posterior import GraphPosterior, as_samples
from gpjax_graph.kernels import AbstractGraphKernel, GraphKernel
from gpjax_graph.kernels.parameters import pinned
from gpjax_graph.latent.base import Source
from gpjax_graph.latent.dense import KernelGram
from gpjax_graph.typing import Draws, Given, Key


class GraphPrior(gpx.Prior):
    """A ``gpx.Prior`` that uses the graph's structure under a Gaussian likelihood.

    ``solver`` is ``"auto"`` to choose by size, ``"spectral"`` for eigenpairs or
    resolvents, or ``"precision"`` for the sparse precision matrix. Other kernels and
    likelihoods give GPJax's results.
    """

    solver: str = eqx.field(static=True, default="auto")

    def __init__(
        self,
        kernel: AbstractKernel,
        mean_function: AbstractMeanFunction,
        jitter: Given[float] = 1e-6,
        solver: Given[Literal["auto", "spectral", "precision"]] = "auto",
    ) -> None:
        check_option("solver", solver, ("auto", "spectral", "precision"))
        if isinstance(kernel, GraphKernel):
            # It may have been frozen since the kernel was built.
            kernel = eqx.tree_at(lambda k: k.smoothness, kernel, replace_fn=pinned)
        if solver == "precision" and (obstacle := plan.precision_obstacle(kernel)):
            raise ValueError(f"solver='precision' needs {obstacle}")
        super().__init__(
            kernel=kernel, mean_function=mean_function, jitter=float(jitter)
        )
        self.solver = solver

    def __mul__(self, other: AbstractLikelihood) -> gpx.gps.JointModel:
        model = super().__mul__(other)
        if type(other) is Gaussian:
            return GraphModel(prior=self, likelihood=without_plateau(other))
        if self.solver == "precision":
            raise ValueError(
                "solver='precision' needs Gaussian noise: write prior * "
                "gpx.likelihoods.Gaussian(), or leave solver at 'auto'."
            )
        return model

    def sample_approx(
        self, num_samples: Given[int], key: Key, num_features: int = 100
    ) -> Draws:
        """Sample functions; with a graph kernel they are exact, despite the name."""
        kernel, nowhere = self.kernel, np.zeros(0, int)
        if not isinstance(kernel, AbstractGraphKernel):
            return super().sample_approx(num_samples, key, num_features)
        count = check_count("num_samples", num_samples)
        if smoothness := plan.precision_smoothness(self):
            field = plan.Plan("precision", smoothness).field(kernel, nowhere)
        else:
            if (
                isinstance(kernel.domain, StaticDomain)
                and kernel.domain.uses_resolvents()
            ):
                require_eigenpairs(kernel.domain.laplacian)
            field = KernelGram(Source(kernel, nowhere), np.zeros((0, 0)))
        return as_samples(self.mean_function, field.draws(key, count), count)


class GraphModel(gpx.ConjugateModel):
    """What ``GraphPrior(...) * Gaussian()`` gives."""

    def condition(self, train_data: gpx.Dataset) -> GraphPosterior:
        """The posterior; its ``solver`` attribute names the method chosen."""
        posterior = checked_posterior(self, train_data)
        if not is_traced(self, train_data) and not is_traced(posterior.problem):
            posterior.solved  # noqa: B018 (so that errors and the cost arise here)
        return posterior


def checked_posterior(model: GraphModel, data: gpx.Dataset) -> GraphPosterior:
    if data.X is None or data.y is None or not len(data.y):
        raise ValueError("The data set needs X and y, with at least one row.")
    if not is_traced(data.y) and not np.isfinite(np.asarray(data.y)).all():
        raise ValueError("y has NaN or infinite values. Leave unobserved vertices out.")
    return GraphPosterior(model.prior, model.likelihood, data)
