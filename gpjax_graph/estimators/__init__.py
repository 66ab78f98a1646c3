"""scikit-learn estimators over the graph GP. Needs the extra ``sklearn``."""

import importlib.util
from typing import TYPE_CHECKING

if importlib.util.find_spec("sklearn") is None:
    raise ImportError(
        "gpjax_graph.estimators needs the extra 'sklearn': in the project's folder, "
        "pip install '.[sklearn]'"
    )

from gpjax_graph.estimators.classifier import GraphGPClassifier
from gpjax_graph.estimators.regressor import GraphGPRegressor, LeaveOneOut

if TYPE_CHECKING:
    from gpjax_graph.estimators.forecaster import GraphGPForecaster

__all__ = ["GraphGPClassifier", "GraphGPForecaster", "GraphGPRegressor", "LeaveOneOut"]


def __getattr__(name: str) -> type:
    """Only the forecaster needs pandas, which is slow to import."""
    if name != "GraphGPForecaster":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.forecaster").GraphGPForecaster
