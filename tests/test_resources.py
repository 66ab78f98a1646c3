"""Limits on memory and cores, and what stays behind after many fits."""

import os
import subprocess
import sys
import weakref

import gpjax as gpx
import jax
import networkx as nx
import numpy as np
import pytest
from helpers import dataset, grid, model_of, negative_mll
from threadpoolctl import threadpool_info, threadpool_limits

from gpjax_graph import (
    Fixed,
    GraphKernel,
    GraphPrior,
    TooLargeError,
    clear_cache,
    resources,
)
from gpjax_graph.estimators import GraphGPClassifier, GraphGPRegressor
from gpjax_graph.linalg.threads import one_thread, threads_for


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/system.slice/job/step", "system.slice/job/memory.max"),
        ("4:memory:/slurm/job/step", "memory/slurm/job/memory.limit_in_bytes"),
        ("0::/", "memory.max"),
    ],
)
def test_limits_of_enclosing_control_groups(line, file, tmp_path, monkeypatch):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / file).write_text("400000000\n")
    (tmp_path / "own").write_text(f"1:cpu:/other\n{line}\n")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    assert resources.memory_budget() == 3e8


def test_slurm_limits(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    assert resources.memory_budget() == 300 * 2**20
    with pytest.raises(TooLargeError, match=r"eigendecomposition.* 0\.31 GB"):
        GraphKernel(grid(70))(0, 0)


def test_too_many_samples_are_refused(memory_gb):
    memory_gb(4)
    model, key = model_of(GraphKernel(grid(30)), GraphPrior), jax.random.key(0)
    for process in model.prior, model.condition(dataset([1, 2])):
        with pytest.raises(TooLargeError, match="200,000 samples on 900 vertices"):
            process.sample_approx(200_000, key)


def test_lapack_is_never_asked_for_more_than_it_can_index(memory_gb):
    memory_gb(1000)
    with pytest.raises(TooLargeError, match="at most 32,766 connected vertices"):
        GraphKernel(grid(32_767, 1), basis="eigen")(0, 0)


def test_refits_and_new_graphs_compile_nothing(caplog):
    y = np.sin(np.arange(40) / 5) + np.random.default_rng(0).normal(0, 0.3, 40)

    def use(size):
        graph, rows = nx.path_graph(size), range(size - 9)
        gp = GraphGPRegressor(graph, normalise="mean").fit(rows, y[rows])
        gp.predict(rows, return_std=True), gp.sample_y(rows), gp.leave_one_out()
        GraphGPClassifier(graph, normalise="mean").fit(rows, y[rows] > 0).predict(rows)

    use(30)
    with jax.log_compiles():
        use(31)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("solver", ["spectral", "precision"])
def test_clear_cache_alone_frees_a_graph(solver):
    def fitted():
        kernel = GraphKernel(nx.path_graph(23), smoothness=Fixed(2))
        model = model_of(kernel, GraphPrior, solver=solver)
        gpx.fit_scipy(model=model, objective=negative_mll, train_data=dataset(range(9)))
        return weakref.ref(kernel.domain.laplacian)

    alive = fitted()
    clear_cache()
    assert alive() is None


def test_blas_has_one_thread_except_for_large_products():
    def counts():
        return {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        with pytest.raises(KeyError), one_thread(), one_thread():
            with threads_for(1e6):
                assert counts() == {1}
            with threads_for(1e10):
                assert counts() == {2}
            assert counts() == {1}
            raise KeyError
        assert counts() == {2}


ONE_CORE = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax
jax.config.update("jax_enable_x64", True)
from helpers import *
from gpjax_graph import *
model = model_of(GraphKernel(grid(30_000, 10), smoothness=Fixed(1)), GraphPrior)
data = dataset(range(0, 300_000, 2))
step = jax.jit(jax.value_and_grad(negative_loocv))
print(abs(step(model, data)[0] / negative_loocv(model, data) - 1) < 1e-9)
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_callbacks_finish_on_one_core():
    command, folder = [sys.executable, "-c", ONE_CORE], os.path.dirname(__file__)
    done = subprocess.run(command, cwd=folder, capture_output=True, timeout=200)
    assert done.stdout.strip() == b"True", done.stderr
