"""Against GeometricKernels, which needs an environment of its own."""

import os
import subprocess

import numpy as np
import pytest
from helpers import assert_close, column, gram, random_graph

from gpjax_graph import DiffusionKernel, Graph, GraphKernel

PEER = """
import numpy as np
from geometric_kernels.kernels import MaternGeometricKernel
from geometric_kernels.spaces import Graph

adjacency, x = np.load("adjacency.npy"), np.arange(50)[:, None]
np.save("grams.npy", [
    MaternGeometricKernel(Graph(adjacency, normalised), num=count).K(
        {"nu": np.array([nu]), "lengthscale": np.array([2.5])}, x)
    for normalised in (False, True) for count in (50, 12) for nu in (1.5, np.inf)
])
"""


@pytest.mark.skipif(
    "GEOMETRIC_KERNELS_PYTHON" not in os.environ,
    reason="GEOMETRIC_KERNELS_PYTHON is not set",
)
def test_matern_and_diffusion(tmp_path):
    adjacency = np.maximum(-random_graph(50).laplacian().toarray(), 0)
    graph = Graph.from_adjacency(adjacency)
    np.save(tmp_path / "adjacency.npy", adjacency)
    subprocess.run(
        [os.environ["GEOMETRIC_KERNELS_PYTHON"], "-c", PEER], cwd=tmp_path, check=True
    )
    ours = [
        gram(
            kind(
                graph.laplacian(normalised),
                lengthscale=2.5,
                num_eigenpairs=count,
                **options,
            ),
            column(range(50)),
        )
        for normalised in (False, True)
        for count in (50, 12)
        for kind, options in [(GraphKernel, {"smoothness": 1.5}), (DiffusionKernel, {})]
    ]
    assert_close(np.array(ours), np.load(tmp_path / "grams.npy"))
