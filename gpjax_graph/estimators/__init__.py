"""scikit-learn estimators over the graph GP. Needs the extra ``sklearn``."""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ImportError(
        "gpjax_graph.estimators needs the extra 'sklearn': in the project's folder, "
        "pip install '.[sklearn]'"
    )

from gpjax_graph.estimators.classifier import GraphGPClassifier
from gpjax_graph.estimators.regressor import GraphGPRegressor, LeaveOneOut

__all__ = ["GraphGPClassifier", "GraphGPRegressor", "LeaveOneOut"]
