"""The measured programs. Each imports only what its side's environment has.

Sides: ``ours`` (GraphPrior), ``dropin`` (our kernel in gpx.Prior), ``gpjax``,
``geometric`` (GeometricKernels), ``fast_graph_gp``, ``torch``, ``botorch``,
``scipy``, ``sklearn`` and ``tmb``.
Clocks start after the imports and include compilation unless a program says so.
"""

import json
import sys
from pathlib import Path
from time import perf_counter

import count_programs
import numpy as np
import scipy.sparse as sp
import series_programs
import series_tasks


def adjacency(task):
    size = int(task["size"])
    ends = (task["source"], task["target"])
    half = sp.coo_array((task["weight"], ends), shape=(size, size))
    return (half + half.T).tocsr()


def our_graph(task):
    from gpjax_graph import Graph

    vertices = np.arange(task["size"])
    return Graph.from_edges(task["source"], task["target"], task["weight"], vertices)


def model_maker(side, task, smoothness=None, solver="auto"):
    """Import a side, and return the function that builds its model and data."""
    import gpjax as gpx
    import jax
    import jax.numpy as jnp
    import paramax

    jax.config.update("jax_enable_x64", True)
    prior = gpx.Prior
    nu = 1.0 if smoothness is None else float(smoothness)

    def smoothness_parameter():
        parameter = gpx.parameters.PositiveReal(nu)
        return parameter if smoothness is None else paramax.non_trainable(parameter)

    if side == "geometric":
        import geometric_kernels.jax  # noqa: F401
        from geometric_kernels.frontends.gpjax import GPJaxGeometricKernel
        from geometric_kernels.kernels import MaternGeometricKernel
        from geometric_kernels.spaces import Graph

        def kernel():
            matrix = adjacency(task)
            base = MaternGeometricKernel(Graph(matrix.toarray()), num=matrix.shape[0])
            return GPJaxGeometricKernel(base, 1.0, nu, trainable_nu=smoothness is None)

    elif side == "gpjax":

        def kernel():
            laplacian = sp.csgraph.laplacian(adjacency(task)).toarray()
            return gpx.kernels.GraphKernel(laplacian, smoothness=smoothness_parameter())

    else:
        import functools

        import gpjax_graph

        if side == "ours":
            prior = functools.partial(gpjax_graph.GraphPrior, solver=solver)

        def kernel():
            if side == "ours":
                graph = our_graph(task)
            else:
                graph = sp.csgraph.laplacian(adjacency(task)).toarray()
            return gpjax_graph.GraphKernel(graph, smoothness=smoothness_parameter())

    def make():
        train = task["train"]
        x, y = train[:, None].astype(float), task["y"][train, None]
        mean = gpx.mean_functions.Constant()
        model = prior(kernel=kernel(), mean_function=mean) * gpx.likelihoods.Gaussian()
        return model, gpx.Dataset(jnp.asarray(x), jnp.asarray(y))

    return make


def negative_mll(model, data):
    import gpjax as gpx

    return -gpx.objectives.conjugate_mll(model, data)


def held_out(task, vertices, mean, variance):
    """RMSE against the truth, and coverage of noisy values by 95% intervals."""
    keep = np.isin(vertices, task["test"])
    vertices, mean, variance = vertices[keep], mean[keep], variance[keep]
    inside = np.abs(task["y"][vertices] - mean) < 1.96 * np.sqrt(variance)
    rmse = np.sqrt(np.mean((task["truth"][vertices] - mean) ** 2))
    return {"rmse": float(rmse), "coverage": float(inside.mean())}


def workflow(side, task, fitter="scipy", predict=None, **options):
    """Construct, fit and predict: every vertex, or ``predict`` held-out ones."""
    import gpjax as gpx
    import jax.numpy as jnp
    import optax
    from gpjax.parameters import val

    make = model_maker(side, task, **options)
    vertices = task["test"][:predict] if predict else np.arange(task["size"])
    start = perf_counter()
    model, data = make()
    common = {"objective": negative_mll, "train_data": data, "verbose": False}
    if fitter == "fit":
        import gpjax_graph

        result = gpjax_graph.fit(model, data)
        model, history = result.model, [-result.evidence] * result.evaluations
    elif fitter == "scipy":
        model, history = gpx.fit_scipy(model=model, **common)
    else:
        adam = optax.adam(0.05)
        model, history = gpx.fit(model=model, optim=adam, num_iters=100, **common)
    posterior = result.posterior if fitter == "fit" else model.condition(data)
    inputs = jnp.asarray(vertices[:, None].astype(float))
    prediction = posterior(inputs, covariance="diagonal")
    mean, variance = np.asarray(prediction.mean), np.asarray(prediction.variance)
    seconds = perf_counter() - start
    noise = float(val(model.likelihood.obs_stddev))
    return {
        "seconds": seconds,
        "evidence": -float(history[-1]),
        "iterations": len(history),
        "solver": getattr(posterior, "solver", ""),
        "lengthscale": float(np.squeeze(val(model.prior.kernel.lengthscale))),
        "noise": noise,
    } | held_out(task, vertices, mean, variance + noise**2)


def covariate_fit(side, task, covariates, **options):
    """The regressor, from the edge table to mean and deviation everywhere."""
    from gpjax_graph.estimators import GraphGPRegressor

    table = np.random.default_rng(0).standard_normal((task["size"], covariates))
    y, train = task["y"] + 0.3 * table.sum(axis=1), task["train"]
    start, table = perf_counter(), table if covariates else None
    gp = GraphGPRegressor(our_graph(task), covariates=table, **options)
    gp.fit(train, y[train]).predict(np.arange(task["size"]), return_std=True)
    return {"seconds": perf_counter() - start, "iterations": gp.n_iter_}


def classify(side, task, seed):
    """From the edge table to every vertex's class probabilities."""
    from sklearn.metrics import log_loss
    from sklearn.semi_supervised import LabelSpreading

    from gpjax_graph.estimators import GraphGPClassifier

    y, order = task["y"], np.random.default_rng([1, seed]).permutation(len(task["y"]))
    train, test = np.split(order, [len(task["train"])])
    everywhere, start = np.arange(len(y)), perf_counter()
    if side == "ours":
        gp = GraphGPClassifier(our_graph(task)).fit(train, y[train])
        chances = gp.predict_proba(everywhere)
    else:
        matrix, known = sp.csr_matrix(adjacency(task), dtype=float), np.full(len(y), -1)
        known[train] = y[train]
        spreading = LabelSpreading(lambda *_: matrix, alpha=0.9)
        chances = spreading.fit(everywhere[:, None], known).label_distributions_
    return {
        "seconds": perf_counter() - start,
        "accuracy": float(np.mean(chances[test].argmax(axis=1) == y[test])),
        "log loss": log_loss(y[test], chances[test]),
    }


def product(side, task):
    """The Laplacian times eight columns."""
    laplacian = sp.csgraph.laplacian(adjacency(task)).tocsr()
    laplacian.indices, laplacian.indptr = sp.safely_cast_index_arrays(laplacian)
    x = np.random.default_rng(0).standard_normal((task["size"], 8))
    return first_and_repeated(lambda: laplacian @ x)


def disease_map(side, task, estimator=False, likelihood="poisson"):
    if side == "tmb":
        return count_programs.tmb(task)
    return count_programs.ours(task, our_graph, estimator, likelihood)


def evaluation(side, task, repeats):
    """Compiled evidence and gradient, each time at new random parameters."""
    import equinox as eqx
    import jax

    model, data = model_maker(side, task)()
    step = eqx.filter_jit(eqx.filter_value_and_grad(lambda m: negative_mll(m, data)))
    rng = np.random.default_rng(0)

    def moved(leaf):
        is_parameter = eqx.is_inexact_array(leaf) and leaf.size == 1
        return leaf + 0.5 * rng.standard_normal() if is_parameter else leaf

    times = []
    for _ in range(repeats + 1):
        point = jax.block_until_ready(jax.tree.map(moved, model))
        start = perf_counter()
        jax.block_until_ready(step(point))
        times.append(perf_counter() - start)
    return {"seconds": np.median(times[1:]), "early": np.median(times[1:6])}


def random_walk_workflow(side, task, steps=20, patience=180):
    """fast-graph-gp: 10 walks of length 10 per vertex, then Adam.

    It takes no new step after ``patience`` seconds, which flatters its time.
    """
    import gpytorch
    import linear_operator
    import torch
    from grf_gp.kernels import DiffusionGRFKernel
    from grf_gp.model import GRFGP
    from grf_gp.sampler import GRFSampler
    from grf_gp.utils.config import set_gp_defaults

    set_gp_defaults(linear_operator.settings, gpytorch.settings)
    torch.manual_seed(0)
    start = perf_counter()
    matrix = sp.csgraph.laplacian(adjacency(task), normed=True).tocsr()
    parts = matrix.indptr.astype(int), matrix.indices.astype(int), matrix.data
    laplacian = torch.sparse_csr_tensor(*parts, matrix.shape, dtype=torch.float32)
    walks = GRFSampler(laplacian, 10, 0.1, 10, use_tqdm=False)()
    x = torch.tensor(task["train"][:, None], dtype=torch.float32)
    y = torch.tensor(task["y"][task["train"]], dtype=torch.float32)
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    model = GRFGP(x, y, likelihood, DiffusionGRFKernel(walks, 10))
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(steps):
        if perf_counter() - start > patience:
            break
        optimiser.zero_grad()
        (-evidence(model(x), y)).backward()
        optimiser.step()
    vertices = np.arange(task["size"])
    prediction = model.predict(torch.tensor(vertices))
    mean = prediction.mean.numpy()
    variance = prediction.variance.numpy() + likelihood.noise.item()
    seconds = perf_counter() - start
    return {"seconds": seconds} | held_out(task, vertices, mean, variance)


def truncated_workflow(side, task):
    """GeometricKernels' lowest 500 eigenpairs, fitted in weight space.

    Its GPJax frontend would form an n x n Gram matrix, which does not fit here,
    so the regression is done in NumPy, at almost no cost to the peer.
    """
    from geometric_kernels.spaces import Graph
    from scipy.optimize import minimize

    start = perf_counter()
    space = Graph(sp.csr_matrix(adjacency(task)))
    vectors, values = space.get_eigensystem(500)
    rows, y = vectors[task["train"]], task["y"][task["train"]]
    gram, projection = rows.T @ rows, rows.T @ y

    def system(logs):
        lengthscale, variance, noise = np.exp(logs)
        weights = (4 / lengthscale**2 + values[:, 0]) ** -2.0
        weights *= variance / weights.sum()
        return gram + np.diag(noise / weights), weights, noise

    def loss(logs):
        matrix, weights, noise = system(logs)
        misfit = (y @ y - projection @ np.linalg.solve(matrix, projection)) / noise
        logdet = np.linalg.slogdet(matrix)[1] + np.log(weights / noise).sum()
        return misfit + logdet + len(y) * np.log(noise)

    matrix, _, noise = system(minimize(loss, np.zeros(3), bounds=[(-9, 9)] * 3).x)
    gain = vectors @ np.linalg.inv(matrix)
    variance = noise * (1 + np.einsum("ij,ij->i", gain, vectors))
    mean, seconds = gain @ projection, perf_counter() - start
    return {"seconds": seconds} | held_out(task, np.arange(len(mean)), mean, variance)


def first_and_repeated(call, repeats=15):
    times = []
    for _ in range(repeats + 1):
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return {"first": times[0], "seconds": np.median(times[1:])}


def aggregation(side, task, values, dtype):
    """The mean over neighbours of 32 values per edge or per vertex."""
    pairs = np.array(adjacency(task).nonzero(), dtype=np.int64)
    size = int(task["size"])
    rows = pairs.shape[1] if values == "edges" else size
    x = np.random.default_rng(0).standard_normal((rows, 32)).astype(dtype)
    if side == "torch":
        import torch

        x, (centre, neighbour) = torch.from_numpy(x), torch.from_numpy(pairs)
        count = (torch.bincount(centre, minlength=size) + 1)[:, None]
        index = centre[:, None].expand(-1, 32)

        def call():
            if values == "edges":
                return x.new_zeros(size, 32).scatter_add_(0, index, x) / count
            return x.clone().scatter_add_(0, index, x[neighbour]) / count

        return first_and_repeated(call)

    import jax

    from gpjax_graph.aggregation import MeanNeighbours, aggregate_features

    jax.config.update("jax_enable_x64", True)
    graph, x = our_graph(task), jax.device_put(x).block_until_ready()
    aggregate = MeanNeighbours() if values == "edges" else aggregate_features
    return first_and_repeated(lambda: aggregate(x, graph).block_until_ready())


def fill_gaps(side, task, name, mask):
    gaps = series_tasks.gaps(name, mask)
    if side == "botorch":
        return series_programs.botorch(adjacency(task), gaps)
    return series_programs.forecaster(our_graph(task), gaps)


def series_evidence(side, task, weeks):
    return series_programs.evidence(side, our_graph(task), weeks)


def long_series(side, task, steps, missing):
    return series_programs.long_series(our_graph(task), steps, missing)


def peak_gigabytes():
    # ru_maxrss would include the parent's peak, which survives exec on Linux.
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e9


if __name__ == "__main__":
    program, side, _, options = json.loads(sys.argv[1])
    result = globals()[program](side, dict(np.load(sys.argv[2])), **options)
    Path(sys.argv[3]).write_text(json.dumps({"gigabytes": peak_gigabytes()} | result))
