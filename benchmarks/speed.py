"""Speed against peers. See docs/benchmarks.md for set-up and current figures."""

import argparse

from harness import HERE, Harness, geometric_mean, print_table, ratio

DENSE_PEERS = ("gpjax", "geometric")
DROPIN_CASES = [("grid-2500", 0.25), ("grid-4900", 0.1)] + [
    (name, 0.25) for name in ("minnesota", "cora", "us_counties")
]
CHOICE_CASES = [("tree-40", 0.5), ("attachment-2500", 0.1), ("attachment-2500", 0.9)]
CHOICE_CASES += [("knn-2500", 0.1), ("knn-2500", 0.9), ("tree-2500", 0.5)]
CHOICE_CASES += [("knn-25000", 200), ("tree-25000", 200)]
PRIOR_CASES = [
    (name, share)
    for name in ("pems", "minnesota", "us_counties", "grid-1600", "smallworld-2000")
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


def combinations(run):
    time = {
        name: run("combination", "ours", "grid-2500", 0.25, operation=name).get(
            "seconds", float("nan")
        )
        for name in ("graph", "rbf", "sum", "product")
    }
    parts = time["graph"] + time["rbf"]
    rows = [[name, 1e3 * time[name], time[name] / parts] for name in ("sum", "product")]
    print_table("Combined Gram matrices", ["kernel", "ms", "÷ its parts"], rows)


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
TRUNCATED = {"eigenpairs": 500}


def truncated_peer(run):
    """GeometricKernels on road_ny; its construction time is the eigensolver's."""
    return run("workflow", "geometric", "road_ny", 500, 20, predict=1000, **TRUNCATED)


def truncation(run):
    ours = run("eigendecomposition", "ours", "road_ny", 500, 20, **TRUNCATED)
    peer = truncated_peer(run)
    peer = {"seconds": peer.get("construction", 0), "gigabytes": peer.get("gigabytes")}
    rows = [figures("ours", ours, ours), figures("GeometricKernels", peer, ours)]
    print_table("500 eigenpairs of road_ny", FIGURES, rows)


def precision(run):
    rows = []
    for name in ("road_ny", "us_counties"):
        task = (name, 0.1, 20)
        ours = run("workflow", "ours", *task, smoothness=2, fitter="fit")
        walks = run("random_walk_workflow", "fast_graph_gp", *task)
        cut = run("truncated_workflow", "geometric", *task)
        for label, result in [
            ("ours", ours),
            ("GeometricKernels", cut),
            ("fast-graph-gp", walks),
        ]:
            rows.append(figures(f"`{name}`, {label}", result, ours))
    for name in ("road_florida", "pubmed", "facebook_pages", "mesh_copter2"):
        nu = 2 if name == "road_florida" else 1
        options = {"smoothness": nu, "solver": "precision", "fitter": "fit"}
        ours = run("workflow", "ours", name, 0.1, 20, **options)
        rows.append(figures(f"`{name}`, ours, smoothness {nu}", ours, ours))
    print_table("Precision solver", FIGURES, rows)


def classes(run):
    rows = []
    for name in "facebook_pages", "mixture-250000":
        ours, peer = (run("classify", side, name, 0.1) for side in ("ours", "sklearn"))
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
    pubmed, road = (
        run("workflow", "ours", name, 500, 20, predict=1000, fitter="fit")
        for name in ("pubmed", "road_ny")
    )
    dense = run("eigendecomposition", "scipy", "pubmed", 500, 20)
    rows = [
        figures("`pubmed`, ours", pubmed, pubmed),
        figures("`pubmed`, SciPy's eigendecomposition alone", dense, pubmed),
        figures("`road_ny`, ours", road, road),
        figures("`road_ny`, GeometricKernels", truncated_peer(run), road),
    ]
    print_table("Resolvent basis", FIGURES, rows)
    steps = [
        [
            name,
            1e3
            * run("evaluation", "ours", name, 500, 20, repeats=20).get("seconds", 0),
        ]
        for name in ("pubmed", "road_ny")
    ]
    print_table("A training step once the blocks exist", ["graph", "ms"], steps)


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
    rows = []
    for name in "road_ny", "road_florida":
        plain, ten = (
            run("covariate_fit", "ours", name, 0.1, 20, covariates=k) for k in (0, 10)
        )
        rows.append([name, ten.get("seconds"), ratio(ten, plain), ten.get("gigabytes")])
    print_table("Ten covariates", ["graph", "seconds", "÷ none", "GB"], rows)


def features(run):
    rows = []
    for target in "income", "education", "unemployment", "election":
        old, new = (
            run(
                "county_fit", "ours", "county_demography", 0.6, release=r, target=target
            )
            for r in (True, False)
        )
        rows.append([target, new.get("seconds"), ratio(old, new)])
    print_table("County features", ["target", "seconds", "× commit 2fd53d7"], rows)


def counts(run):
    run("disease_map", "tmb", "streets-100", 1.0, 20)  # compiles, outside its clock
    rows = []
    for name in "knn-2000", "knn-20000", "knn-100000", "road_ny":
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


def release(run):
    """Against commit 2fd53d7, which had only GPJax's fitters."""
    roads = [
        ((name, 0.1, 20), {"smoothness": 2}) for name in ("road_ny", "road_florida")
    ]
    models = [*roads, *((case, {}) for case in PRIOR_CASES)]
    rows = []
    for case, options in models:
        old = run("workflow", "ours", *case, release=True, **options)
        new = run("workflow", "ours", *case, fitter="fit", **options)
        gain = new.get("evidence", 0) - old.get("evidence", 0)
        speed = [new.get("seconds"), ratio(old, new), ratio(new, old, "gigabytes")]
        rows.append([f"`{case[0]}`, {case[1]:.0%}", *speed, gain])
    header = ["graph, observed", "fit (s)", "× fit_scipy then", "memory ÷ then"]
    print_table("fit", [*header, "evidence gained"], rows)


def unchanged_calls(run):
    """The same programs, with GPJax's fitters, now and at commit 2fd53d7."""
    small, far = ("barbell-40", 0.5), {"predict": 1000}
    sparse = {"smoothness": 1, "solver": "precision"}
    calls = [
        *(
            ("workflow", "dropin", case, {"fitter": fitter})
            for fitter in ("scipy", "adam")
            for case in [*DROPIN_CASES, small]
        ),
        *(("workflow", "ours", case, {}) for case in PRIOR_CASES),
        *(
            ("evaluation", "ours", ("grid-2500", share), {"repeats": 50})
            for share in (0.25, 0.5, 0.9, 1.0)
        ),
        *(
            ("combination", "ours", ("grid-2500", 0.25), {"operation": operation})
            for operation in ("sum", "product")
        ),
        *(("workflow", "ours", case, far | {"smoothness": 2}) for case in CHOICE_CASES),
        *(
            ("workflow", "ours", (name, 0.1, 20), {"smoothness": 2})
            for name in ("us_counties", "road_ny", "road_florida")
        ),
        *(
            ("workflow", "ours", (name, 0.1, 20), sparse)
            for name in ("pubmed", "facebook_pages", "mesh_copter2")
        ),
        *(
            (program, "ours", (name, 500, 20), options)
            for name in ("pubmed", "road_ny")
            for program, options in [("workflow", far), ("evaluation", {"repeats": 20})]
        ),
        ("eigendecomposition", "ours", ("road_ny", 500, 20), TRUNCATED),
    ]
    rows = []
    for program, side, case, options in calls:
        old, new = (
            run(program, side, *case, release=r, **options) for r in (True, False)
        )
        label = f"{program}, {side}, {case}, {options}"
        rows.append([label, new.get("seconds"), ratio(new, old)])
    print_table("Unchanged calls", ["program", "seconds", "÷ then"], rows)


def scaling(run):
    import matplotlib.pyplot as plt

    sizes = [side**2 for side in (32, 50, 100, 200, 500, 1000)]
    sides = {
        "gpjax_graph": ("workflow", "ours", sizes, {"smoothness": 2, "fitter": "fit"}),
        "GPJax": ("workflow", "gpjax", sizes[:2], {"smoothness": 2}),
        "GeometricKernels, 500 eigenpairs": (
            "truncated_workflow",
            "geometric",
            sizes[:4],
            {},
        ),
        "fast-graph-gp": ("random_walk_workflow", "fast_graph_gp", sizes[:4], {}),
    }
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    for label, (program, side, reach, options) in sides.items():
        results = [
            run(program, side, f"streets-{n}", 0.1, 20, **options) for n in reach
        ]
        for ax, key in zip(axes, ("seconds", "gigabytes"), strict=True):
            ax.loglog(reach, [r.get(key) for r in results], "o-", label=label)
            ax.set(xlabel="vertices", ylabel=key)
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4
    )
    (HERE.parent / "docs").mkdir(exist_ok=True)
    figure.savefig(HERE.parent / "docs" / "scaling.png", dpi=110)


SUITES = {
    suite.__name__: suite
    for suite in (
        dropin,
        combinations,
        aggregation,
        evaluation,
        graph_prior,
        truncation,
        precision,
        classes,
        communities,
        resolvent,
        choice,
        scaling,
        covariates,
        features,
        counts,
        release,
        unchanged_calls,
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
