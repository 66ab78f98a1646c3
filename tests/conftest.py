import os
from pathlib import Path

import jax
import pandas as pd
import pytest

from gpjax_graph import Graph

jax.config.update("jax_enable_x64", True)
os.environ["MPLBACKEND"] = "Agg"
# Workers inherit this; their BLAS threads would otherwise fight over the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture
def public_graph():
    """Loads a graph from $GPJAX_GRAPH_DATA, and skips the test without it."""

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
