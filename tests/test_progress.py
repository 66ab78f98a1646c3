import io
import sys
import threading

import networkx as nx
import pytest
from helpers import dataset, frozen, model_of

from gpjax_graph import GraphKernel, GraphPrior, clear_cache, fit, resources


def watch(place, monkeypatch, delay=0):
    """Standard error as it is in this place, with bars that show after ``delay``."""
    module = "ipykernel.iostream" if place == "notebook" else "io"
    stream, bar = (
        type("Stream", (io.StringIO,), {"__module__": module})(),
        resources._Bar,
    )
    stream.isatty = lambda: place == "terminal"
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(
        resources, "_Bar", lambda **given: bar(**given | {"delay": delay})
    )
    return stream


@pytest.mark.parametrize("place", ["terminal", "notebook", "log file"])
def test_progress_shows_only_to_a_reader(place, monkeypatch):
    stream, graph, data = watch(place, monkeypatch), nx.path_graph(200), dataset([1, 2])
    for options in {}, {"basis": "resolvent"}, {"num_eigenpairs": 5}:
        clear_cache()
        GraphKernel(nx.path_graph(500), **options)(0, 1)
    model = model_of(
        GraphKernel(graph, smoothness=frozen(1)), GraphPrior, solver="precision"
    )
    fit(model, data, max_evaluations=2).model.condition(data)(data.X)
    names = (
        "Decomposing Resolvents eigenpairs Normaliser Fitting Conditioning Predicting"
    )
    for work in names.split():
        assert (work in stream.getvalue()) == (place != "log file")


def test_a_bar_appears_within_one_long_step(monkeypatch):
    stream, shown = watch("terminal", monkeypatch, 0.05), threading.Event()
    stream.write = lambda text: "Waiting" in text and shown.set()
    monkeypatch.setattr(resources, "_TICK", 0.01)
    with resources.waiting("Waiting"):
        assert shown.wait(10)
