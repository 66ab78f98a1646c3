"""How often a fit from default parameters ends at the optimum.

The optimum is the best of many L-BFGS-B runs on a dense NumPy evidence.
"""

import argparse
import itertools
import json
import warnings

import gpjax as gpx
import jax
import numpy as np
from harness import WORK, print_table
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize
from tasks import generated_edges

import gpjax_graph as gg

JITTER = 1e-6
SIGNALS = "field", "field", "field", "no noise", "only noise", "trend"


def make_problem(seed):
    rng = np.random.default_rng([9, seed])
    family = rng.choice(["grid", "streets", "tree", "knn", "attachment", "smallworld"])
    size = int(rng.integers(8, 18)) ** 2
    edges = generated_edges(family, size)
    weights, weighting = np.ones(len(edges)), rng.choice(["1", "1", "scaled", "spread"])
    if weighting != "1":
        weights *= 10 ** rng.uniform(-6, 6, len(edges) if weighting == "spread" else 1)
    graph = gg.Graph.from_edges(*edges.T, weights, range(size))
    values, vectors = np.linalg.eigh(graph.laplacian().toarray())
    values = np.where(values > 2e-14 * values[-1], values, 0)

    signal, nu = SIGNALS[seed % len(SIGNALS)], rng.choice([1, 1.5, 2, 3])
    reach = rng.uniform(1, 8) ** 2 / np.median(weights) / (2 * nu)
    y = vectors @ ((1 + reach * values) ** (-nu / 2) * rng.standard_normal(size))
    if signal == "trend":
        y = vectors[:, np.argmax(values > 0)] + 0.0
    y = (y - y.mean()) / y.std() * (signal != "only noise")
    noise = {"no noise": 0, "only noise": 1}.get(signal, 10 ** rng.uniform(-1.5, 0))
    scale, offset = [(1, 0), (1e-3, 0), (1e4, 0), (1, 1e3)][rng.integers(4)]
    y = offset + scale * (y + noise * rng.standard_normal(size))
    seen = rng.permutation(size)[: round(size * rng.choice([0.1, 0.3, 0.6, 0.9, 1]))]
    return {
        "label": f"{family}-{size}, {len(seen)} seen, {signal}, weights {weighting}, "
        f"× {scale:g} + {offset:g}",
        "graph": graph,
        "spectrum": (values, vectors[seen]),
        "data": gpx.Dataset(seen[:, None].astype(float), y[seen, None]),
        "smoothness": None if rng.random() < 0.6 else int(rng.integers(1, 4)),
        "constant": bool(rng.random() < 0.8),
    }


def make_model(problem):
    nu, means = problem["smoothness"], gpx.mean_functions
    kernel = gg.GraphKernel(problem["graph"], smoothness=gg.Fixed(nu) if nu else 1.0)
    mean = means.Constant() if problem["constant"] else means.Zero()
    # The precision solver stops at a condition number that widely spread weights pass.
    sparse = nu and "spread" not in problem["label"]
    solver = "precision" if sparse else "auto"
    return gg.GraphPrior(kernel, mean, JITTER, solver) * gpx.likelihoods.Gaussian()


def dense_optimum(problem):
    (values, rows), y = problem["spectrum"], problem["data"].y[:, 0]
    ones, spread = np.ones(len(y)), y.std()

    def loss(logs):
        lengthscale, variance, noise, nu = np.exp(logs)
        nu = problem["smoothness"] or nu
        weights = np.exp(-nu * np.log1p(values * lengthscale**2 / (2 * nu)))
        gram = (rows * (variance * weights / weights.mean())) @ rows.T
        diagonal = noise**2 + JITTER
        if diagonal < 1e-13 * gram.trace():  # round-off would decide the evidence
            return 1e9
        factor = cho_factor(gram + diagonal * np.eye(len(y)))
        pull = cho_solve(factor, ones)
        residual = y - problem["constant"] * (pull @ y) / (pull @ ones)
        logdet = 2 * np.log(factor[0].diagonal()).sum() + len(y) * np.log(2 * np.pi)
        return (residual @ cho_solve(factor, residual) + logdet) / 2

    ends = values[-1] ** -0.5, values[values > 0][0] ** -0.5
    power = y.var() if problem["constant"] else np.mean(y**2)
    starts = itertools.product(
        np.geomspace(ends[0], 5 * ends[1], 6),
        [power],
        [0.05 * spread, 0.9 * spread],
        [1.0] if problem["smoothness"] else [0.7, 5.0],
    )
    bounds = np.log([1e-3 * ends[0], 1e5 * ends[1]]), (-50, 60), (-25, 25), (-7, 12)
    runs = (minimize(loss, np.log(start), bounds=bounds) for start in starts)
    return -min(run.fun for run in runs)


def stored_optimum(seed, problem):
    if not (path := WORK / f"optimum_{seed}.json").exists():
        WORK.mkdir(exist_ok=True)
        path.write_text(json.dumps(dense_optimum(problem)))
    return json.loads(path.read_text())


def by_fit(model, data):
    result = gg.fit(model, data)
    return result.evidence, result.evaluations


def by_fit_scipy(model, data):
    def objective(model, data):
        return -gpx.objectives.conjugate_mll(model, data)

    options = {"objective": objective, "train_data": data, "verbose": False}
    try:
        history = gpx.fit_scipy(model=model, **options)[1]
    except (RuntimeError, ValueError) as error:
        print("fit_scipy raised:", str(error)[-200:])
        return -np.inf, 0
    return -float(history[-1]), len(history)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 100])
    parser.add_argument("--fitters", nargs="+", default=["fit", "fit_scipy"])
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    rows = []
    for name in arguments.fitters:
        shortfalls, counts = [], []
        for seed in range(*arguments.seeds):
            problem = make_problem(seed)
            fitter = {"fit": by_fit, "fit_scipy": by_fit_scipy}[name]
            evidence, count = fitter(make_model(problem), problem["data"])
            shortfalls.append(stored_optimum(seed, problem) - evidence)
            counts.append(count)
            if name == "fit" and not shortfalls[-1] <= 0.5:
                print(seed, problem["label"], f"short by {shortfalls[-1]:.3g}")
        reached = int(np.sum(np.array(shortfalls) <= 0.5))
        rows.append([name, f"{reached} of {len(counts)}", np.median(counts)])
    print_table("Optimum", ["fitter", "within 0.5 nats", "median steps"], rows)
