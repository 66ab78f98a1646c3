"""One vertex's series."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

import matplotlib.pyplot as plt
from matplotlib import dates
from matplotlib.axes import Axes

from gpjax_graph.plotting.maps import Style
from gpjax_graph.typing import Given

if TYPE_CHECKING:
    from gpjax_graph.estimators import GraphGPForecaster


def plot_series(
    forecaster: "Given[GraphGPForecaster]",
    vertex: Given[Hashable],
    steps: Given[int] = 0,
    *,
    level: Given[float] = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """The readings, the fit and ``steps`` of forecast, with a band for new readings."""
    series = forecaster.series(vertex, steps, level)
    times, kind = series.index, series.index.inferred_type
    ax = ax or plt.subplots(figsize=(8, 3), layout="constrained")[1]
    ax.set_xlabel(
        "" if times.name is None else str(times.name), parse_math=False, usetex=False
    )
    if kind == "timedelta64":
        times = times.total_seconds()
        ax.set_xlabel("seconds")
    elif kind == "period":
        times = times.to_timestamp()
    (line,) = ax.plot(times, series["fit"], linewidth=1.2, label="fit")
    band: Style = {"color": line.get_color(), "alpha": 0.22, "linewidth": 0}
    label = f"{100 * level:g}% interval"
    ax.fill_between(times, series["low"], series["high"], label=label, **band)
    size = min(4, 60 / len(series) ** 0.5)
    ax.plot(times, series["reading"], ".", color="0.15", ms=size, label="readings")
    if steps:
        ax.axvline(times[-1 - int(steps)], color="0.5", linestyle=":", linewidth=1)
    if isinstance(ticks := ax.xaxis.get_major_locator(), dates.AutoDateLocator):
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(ticks, ticks.tz))
    ax.margins(x=0)
    ax.set_title(str(vertex), loc="left", parse_math=False, usetex=False)
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)
    return ax
