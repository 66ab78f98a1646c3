"""Pictures of values on a graph. Needs the extra ``plot``.

Per-vertex arguments are arrays in the order of ``graph.labels``, or mappings or pandas
objects keyed by label. Without ``coordinates``, a layout is computed once per graph.
"""

import importlib.util

if importlib.util.find_spec("matplotlib") is None:
    raise ImportError(
        "gpjax_graph.plotting needs the extra 'plot': in the project's folder, "
        "pip install '.[plot]'"
    )

from gpjax_graph.plotting.kernels import plot_correlation, plot_filter
from gpjax_graph.plotting.maps import plot_prediction, plot_values
from gpjax_graph.plotting.series import plot_series

__all__ = [
    "plot_correlation",
    "plot_filter",
    "plot_prediction",
    "plot_series",
    "plot_values",
]
