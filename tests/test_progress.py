import io

import networkx as nx
import pytest
from helpers import dataset, frozen, model_of

from gpjax_graph import GraphKernel, GraphPrior, clear_cache, fit, resources


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(terminal, monkeypatch):
    stream, bar = io.StringIO(), resources.tqdm
    stream.isatty = lambda: terminal
    at_once = {"delay": 0, "file": stream}
    monkeypatch.setattr(resources, "tqdm", lambda **options: bar(**options | at_once))
    graph, data = nx.path_graph(500), dataset([1, 2])
    for options in {}, {"basis": "resolvent"}, {"num_eigenpairs": 5}:
        clear_cache()
        GraphKernel(graph, **options)(0, 1)
    kernel = GraphKernel(graph, smoothness=frozen(1))
    fit(model_of(kernel, GraphPrior, solver="precision"), data, max_evaluations=2)
    for work in "Decomposing", "Resolvents", "eigenpairs", "Normaliser", "Fitting":
        assert (work in stream.getvalue()) == terminal
