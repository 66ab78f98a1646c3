import collections
import functools
import gc
import inspect
import os
from pathlib import Path

import jax
import jaxtyping
import pandas as pd
import pytest

jax.config.update("jax_enable_x64", True)
os.environ["MPLBACKEND"] = "Agg"
# Workers inherit this; their BLAS threads would otherwise fight over the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# In jaxlib 0.10, batched LAPACK calls can fill XLA's pool and wait on it for ever.
os.environ.setdefault("PJRT_NPROC", "1")
# Tests run compiled code once, so optimising it only costs time.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # for subprocesses

CHECKED_CALLS, calls = 5, collections.Counter()


def checked_at_first(function=None, *, typechecker, check=jaxtyping.jaxtyped):
    """Checking every step of a fit makes it five times slower, and finds no more."""
    if function is None:
        return functools.partial(checked_at_first, typechecker=typechecker)
    if "<locals>" in function.__qualname__:
        return function  # its checks would be compiled each time that it is made
    checked = check(function, typechecker=typechecker)
    if not inspect.isfunction(function):
        return checked

    @functools.wraps(function)
    def counted(*arguments, **options):
        calls[function] += 1
        version = checked if calls[function] <= CHECKED_CALLS else function
        return version(*arguments, **options)

    return counted


jaxtyping.jaxtyped = checked_at_first


def pytest_collection_finish():
    gc.freeze()  # or every collection walks all the imported modules


@pytest.fixture(autouse=True)
def checks_start_again():
    calls.clear()


@pytest.fixture
def public_graph():
    """Loads a graph from $GPJAX_GRAPH_DATA, and skips the test without it."""
    from gpjax_graph import Graph

    def load(name):
        if "GPJAX_GRAPH_DATA" not in os.environ:
            pytest.skip("GPJAX_GRAPH_DATA is not set")
        folder = Path(os.environ["GPJAX_GRAPH_DATA"]) / name
        edges, vertices = (
            pd.read_csv(next(folder.glob(f"{table}.csv*")))
            for table in ("edges", "vertices")
        )
        weight = edges.get("weight")
        return Graph.from_edges(edges.source, edges.target, weight, vertices.vertex)

    return load


@pytest.fixture
def memory_gb(monkeypatch):
    return lambda limit: monkeypatch.setenv("GPJAX_GRAPH_MEMORY_GB", str(limit))
