"""GraphPrior and its model, which plug the solvers into GPJax."""

import equinox as eqx
import gpjax as gpx
import numpy as np
from gpjax.conditioning import Posterior
from gpjax.kernels import AbstractKernel
from gpjax.kernels.multioutput.base import MultiOutputKernel
from gpjax.likelihoods import AbstractLikelihood, Gaussian
from gpjax.mean_functions import AbstractMeanFunction

from gpjax_graph.bases.resolvent import require_eigenpairs
from gpjax_graph.checks import check_count, check_option, is_traced
from gpjax_graph.inference import plan
from gpjax_graph.inference.noise import without_plateau
from gpjax_graph.inference.posterior import GraphPosterior, as_samples
from gpjax_graph.inference.separable import recognise
from gpjax_graph.inference.sites import check_outcomes
from gpjax_graph.inference.terms import core_of, is_graph_kernel, split
from gpjax_graph.kernels.base import AbstractGraphKernel, graph_kernels_in
from gpjax_graph.kernels.family import with_smoothness
from gpjax_graph.kernels.parameters import pinned
from gpjax_graph.labels import unmasked
from gpjax_graph.likelihoods import WeightedGaussian
from gpjax_graph.linalg import dense
from gpjax_graph.resources import require_draws, waiting
from gpjax_graph.typing import Array, Draws, Given, Host, Key


class GraphPrior(gpx.Prior):
    """A ``gpx.Prior`` that uses the graph's structure in ``fit`` and ``condition``.

    ``solver`` is ``"auto"`` to choose by size, ``"spectral"`` for eigenpairs or
    resolvents, ``"precision"`` to factorise the sparse precision matrix, or
    ``"iterative"`` to only multiply by it. With Gaussian noise, GPJax's own objectives
    and fitters use it too.
    """

    solver: str = eqx.field(static=True, default="auto")

    def __init__(
        self,
        kernel: AbstractKernel,
        mean_function: AbstractMeanFunction,
        jitter: Given[float] = 1e-6,
        solver: Given[plan.Solver] = "auto",
    ) -> None:
        check_option("solver", solver, plan.SOLVERS)
        # A smoothness may have been frozen since its kernel was built.
        kernel = with_smoothness(kernel, pinned)
        plan.check_forced(solver, core_of(kernel))
        super().__init__(
            kernel=kernel, mean_function=mean_function, jitter=float(jitter)
        )
        self.solver = solver

    def __mul__(self, other: AbstractLikelihood) -> gpx.gps.JointModel:
        model = super().__mul__(other)
        if type(other) in (Gaussian, WeightedGaussian):
            return GraphModel(prior=self, likelihood=without_plateau(other))
        return model

    def sample_approx(
        self, num_samples: Given[int], key: Key, num_features: int = 100
    ) -> Draws:
        """Sample functions; with a graph kernel they are exact, despite the name."""
        if not graph_kernels_in(self.kernel):
            return super().sample_approx(num_samples, key, num_features)
        count, core = check_count("num_samples", num_samples), core_of(self.kernel)
        solver, smoothness = plan.sparse_solver(self, core) or ("dense", 0)
        if not smoothness and len(core) == 1 and is_graph_kernel(core[0]):
            if core[0].domain.uses_resolvents():
                require_eigenpairs(core[0].domain.laplacian)
            solver = "spectral-gram"
        fields: dict[int, Draws] = {}

        def prepared(nowhere: Host) -> Draws:
            shape = 2**62, nowhere.shape[-1]
            chosen = plan.Plan(solver, split(self.kernel, shape), smoothness)
            if series := recognise(self.kernel, chosen.terms, shape[1]):
                chosen = plan.Plan("kalman", series.terms, columns=series.columns)
            with waiting("Sampling"):
                return chosen.field(self.kernel, nowhere).draws(key, count)

        def draws(x: Array) -> Array:
            """Which columns the terms of a sum read is known only now."""
            found = fields.get(width := x.shape[1]) or prepared(np.zeros((1, width)))
            if not is_traced(values := found(x)):
                fields[width] = found
            return values

        require_draws(graph_kernels_in(self.kernel)[0].num_vertex, count)
        alone = isinstance(self.kernel, AbstractGraphKernel)
        return as_samples(
            self.mean_function, prepared(np.zeros(1)) if alone else draws, count
        )


class GraphModel(gpx.ConjugateModel):
    """What ``GraphPrior(...) * Gaussian()`` gives."""

    def condition(self, train_data: gpx.Dataset) -> Posterior:
        """The posterior; its ``solver`` attribute names the method chosen."""
        return condition(self, train_data)


def condition(model: Given[gpx.gps.JointModel], data: Given[gpx.Dataset]) -> Posterior:
    """The posterior of ``GraphPrior(...) * likelihood`` at its present parameters.

    It is exact for Gaussian noise, at the cost of one factorisation. Other likelihoods
    get expectation propagation, which takes five to ten.
    """
    posterior = checked_posterior(model, data)
    if isinstance(model.prior.kernel, MultiOutputKernel):
        return model.condition(data)
    if not is_traced(model, data) and not is_traced(posterior._parts):
        posterior.solved  # noqa: B018 (so that errors and the cost arise here)
    return posterior


def checked_posterior(
    model: Given[gpx.gps.JointModel], data: Given[gpx.Dataset]
) -> GraphPosterior:
    """Not yet factorised."""
    if not isinstance(getattr(model, "prior", None), GraphPrior):
        raise TypeError(
            "This needs a model built on GraphPrior, as in GraphPrior(kernel, mean) * "
            f"gpx.likelihoods.Gaussian(); got {type(model).__name__}."
        )
    if not isinstance(data, gpx.Dataset):
        raise TypeError(f"data must be a gpx.Dataset(X, y); got {type(data).__name__}.")
    if data.X is None or data.y is None or not len(data.y):
        raise ValueError("The data set needs X and y, with at least one row.")
    for name, values in ("X", data.X), ("y", data.y):
        if not is_traced(values) and not np.isfinite(unmasked(values)).all():
            raise ValueError(
                f"{name} has NaN or infinite values. Leave out rows that are "
                "unobserved or have no exposure."
            )
    if not isinstance(model.likelihood, Gaussian):
        check_outcomes(model.likelihood, dense.plain(data.y))
    return GraphPosterior(model.prior, model.likelihood, data)
