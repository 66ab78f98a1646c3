"""Speed against peers. See docs/benchmarks.md for set-up and current figures."""

import argparse

import pandas as pd
from harness import Harness, geometric_mean, print_table, ratio

DENSE_PEERS = ("gpjax", "geometric")
DROPIN_CASES = [
    (name, 0.25) for name in ("grid-2500", "minnesota", "cora", "us_counties")
]
CHOICE_CASES = [("tree-40", 0.5), ("attachment-2500", 0.1), ("attachment-2500", 0.9)]
CHOICE_CASES += [("knn-2500", 0.1), ("knn-2500", 0.9), ("tree-2500", 0.5)]
CHOICE_CASES += [("knn-25000", 200), ("tree-25000", 200)]
PRIOR_CASES = [
    (name, share)
    for name in ("pems", "minnesota", "grid-1600", "smallworld-2000")
    for share in (0.25, 0.9)
]


def compare(title, cases, measure, ours):
    """Time, speed-up and memory of ``measure(side, *case)`` on each case."""
    rows = []
    for case in cases:
        mine, gpjax, geometric = (measure(side, *case) for side in (ours, *DENSE_PEERS))
        nan = float("nan")
        rows.append(
            [
                f"`{case[0]}`, {case[1]:.0%}",
                mine.get("seconds"),
                ratio(gpjax, mine),
                ratio(geometric, mine),
                ratio(mine, gpjax, "gigabytes"),
                mine.get("evidence", nan) - gpjax.get("evidence", nan),
            ]
        )
    means = [geometric_mean([row[i] for row in rows]) for i in (2, 3, 4)]
    header = ["graph, observed", "ours (s)", "× GPJax", "× GeometricKernels"]
    header += ["memory ÷ GPJax", "evidence − GPJax"]
    print_table(title, header, [*rows, ["geometric mean", None, *means, None]])


def dropin(run):
    for fitter in ("scipy", "adam"):

        def measure(side, *case, fitter=fitter):
            return run("workflow", side, *case, fitter=fitter)

        compare(f"Drop-in kernel, {fitter}", DROPIN_CASES, measure, "dropin")
        compare(f"40 vertices, {fitter}", [("barbell-40", 0.5)], measure, "dropin")


def aggregation(run):
    rows = []
    for values in ("edges", "vertices"):
        for dtype in ("float64", "float32"):
            ours, torch = (
                run("aggregation", side, "road_ny", 0.1, 20, values=values, dtype=dtype)
                for side in ("ours", "torch")
            )
            speedups = [ratio(torch, ours), ratio(torch, ours, "first")]
            rows.append([values, dtype, 1e3 * ours.get("seconds", 0), *speedups])
    header = ["values on", "dtype", "ours (ms)", "× PyTorch", "× PyTorch, first call"]
    print_table("Aggregation", header, rows)


def evaluation(run):
    rows = []
    for share in (0.25, 0.5, 0.9, 1.0):
        ours = run("evaluation", "ours", "grid-2500", share, repeats=50)
        gpjax, geometric = (
            run("evaluation", side, "grid-2500", share, repeats=5)
            for side in DENSE_PEERS
        )
        speedups = [ratio(gpjax, ours), ratio(geometric, ours)]
        milliseconds = 1e3 * ours.get("seconds", 0)
        early = ratio(gpjax, ours, "early")
        rows.append([f"{share:.0%}", milliseconds, *speedups, early])
    header = ["observed", "ours (ms)", "× GPJax", "× GeometricKernels"]
    print_table("Evidence and gradient", [*header, "× GPJax, first five"], rows)


def graph_prior(run):

    def measure(side, *case):
        return run("workflow", side, *case, fitter="fit" if side == "ours" else "scipy")

    compare("GraphPrior", PRIOR_CASES, measure, "ours")


def figures(label, result, ours):
    values = [result.get(key) for key in ("seconds", "gigabytes", "rmse", "coverage")]
    return [label, *values, ratio(result, ours)]


FIGURES = ["task, method", "seconds", "GB", "RMSE", "95% coverage", "÷ our time"]


def precision(run):
    rows = []
    for name in ("road_ny", "us_counties"):
        task = (name, 0.1, 20)
        ours = run("workflow", "ours", *task, smoothness=2, fitter="fit")
        peers = {"GeometricKernels": run("truncated_workflow", "geometric", *task)}
        if name == "us_counties":  # on road_ny it takes longer than the other
            peers["fast-graph-gp"] = run("random_walk_workflow", "fast_graph_gp", *task)
        for label, result in ({"ours": ours} | peers).items():
            rows.append(figures(f"`{name}`, {label}", result, ours))
    ours = run("workflow", "ours", "road_florida", 0.1, 20, smoothness=2, fitter="fit")
    rows.append(figures("`road_florida`, ours", ours, ours))
    print_table("Precision solver", FIGURES, rows)


def classes(run):
    rows = []
    for name, splits in ("facebook_pages", 5), ("mixture-250000", 1):
        results = [
            [run("classify", side, name, 0.1, seed=k) for side in ("ours", "sklearn")]
            for k in range(splits)
        ]
        ours, peer = (pd.DataFrame(side).mean() for side in zip(*results, strict=True))
        for label, found in ("ours", ours), ("LabelSpreading", peer):
            scores = [found.get(key) for key in ("accuracy", "log loss", "seconds")]
            rows.append([f"`{name}`, {label}", *scores, ratio(found, peer)])
    header = ["task, method", "accuracy", "log loss", "seconds", "÷ LabelSpreading"]
    print_table("Classes", header, rows)


def communities(run):
    task = "community-1000000", 0.3, 2
    ours = run("workflow", "ours", *task, smoothness=1, fitter="fit")
    row = figures("ours", ours, run("product", "scipy", *task))
    print_table("A million vertices", [*FIGURES[:-1], "SciPy products"], [row])


def resolvent(run):
    rows = []
    for name, predict in ("pubmed", 1000), ("road_ny", 1000), ("road_ny", None):
        ours = run("workflow", "ours", name, 500, 20, predict=predict, fitter="fit")
        rows.append(figures(f"`{name}`, at {predict or 'all'} vertices", ours, ours))
    peer = run("truncated_workflow", "geometric", "road_ny", 500, 20)
    rows.append(figures("`road_ny`, GeometricKernels", peer, ours))
    print_table("Resolvent basis", FIGURES, rows)


def choice(run):
    """solver="auto" against each forced solver, with smoothness frozen at 2."""
    rows = []
    for case in CHOICE_CASES:
        auto, *forced = (
            run("workflow", "ours", *case, smoothness=2, solver=solver, predict=1000)
            for solver in ("auto", "spectral", "precision")
        )
        seconds = [result.get("seconds", float("inf")) for result in (auto, *forced)]
        label = f"`{case[0]}`, {case[1]}"
        rows.append(
            [label, auto.get("solver"), *seconds, seconds[0] / min(seconds[1:])]
        )
    header = ["graph, observed", "chosen", "auto (s)", "spectral (s)", "precision (s)"]
    print_table("The automatic choice", [*header, "auto ÷ best"], rows)


def covariates(run):
    plain, ten = (
        run("covariate_fit", "ours", "road_ny", 0.1, 20, covariates=k) for k in (0, 10)
    )
    row = [ten.get("seconds"), ratio(ten, plain), ten.get("gigabytes")]
    print_table("Ten covariates on road_ny", ["seconds", "÷ none", "GB"], [row])


def counts(run):
    run("disease_map", "tmb", "streets-100", 1.0, 20)  # compiles, outside its clock
    rows = []
    for name in "knn-2000", "knn-20000", "road_ny":
        peer = run("disease_map", "tmb", name, 1.0, 20)
        for estimator in False, True:
            ours = run("disease_map", "ours", name, 1.0, 20, estimator=estimator)
            again = peer.get("seconds", 0) / ours.get("again", float("nan"))
            speed = [ours.get("seconds"), ratio(peer, ours), again]
            shares = [ratio(ours, peer, key) for key in ("gigabytes", "rmse")]
            label = f"`{name}`, {'estimator' if estimator else '`fit`'}"
            rows.append([label, *speed, *shares])
    header = ["graph, interface", "seconds", "× TMB", "× TMB, refit"]
    print_table("Counts", [*header, "memory ÷ TMB", "RMSE ÷ TMB"], rows)
    poisson, normal = (
        run("disease_map", "ours", "road_florida", 1.0, 20, likelihood=kind)
        for kind in ("poisson", "gaussian")
    )
    row = [poisson.get("seconds"), ratio(poisson, normal), poisson.get("gigabytes")]
    print_table("A million counts", ["seconds", "÷ Gaussian", "GB"], [row])


SUITES = {
    suite.__name__: suite
    for suite in (
        dropin,
        aggregation,
        evaluation,
        graph_prior,
        precision,
        classes,
        communities,
        resolvent,
        choice,
        covariates,
        counts,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--resume", action="store_true", help="keep finished rows")
    parser.add_argument("--only", nargs="+", help="run only these sides")
    arguments = parser.parse_args()
    for name in arguments.suites:
        SUITES[name](Harness(arguments.resume, arguments.only))
