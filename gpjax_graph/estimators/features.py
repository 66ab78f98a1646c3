"""Prepares a table of vertex features for a linear kernel."""

import numpy as np
from jaxtyping import Float

from gpjax_graph.aggregation import aggregate_features
from gpjax_graph.checks import listing
from gpjax_graph.graph import Graph, in_vertex_order
from gpjax_graph.typing import Given, Host, PerVertex


def feature_tables(
    features: Given[PerVertex | None], graph: Graph, hops: Given[int]
) -> list[Float[Host, "N F"]]:
    """Candidates for the evidence to choose from, each with mean square row norm 1.

    Columns are scaled by their range, which unlike their standard deviation does not
    blow up rare indicators, then averaged over neighbours and centred. The second
    candidate keeps only each row's direction, which suits counts of words.
    """
    if features is None:
        return [np.empty((graph.num_vertices, 0))]
    table = np.asarray(in_vertex_order(features, graph, "features"))
    try:
        table = table.astype(float).reshape(len(table), -1)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"features must be numbers ({error}); one-hot encode categories."
        ) from None
    if (bad := ~np.isfinite(table).all(axis=1)).any():
        raise ValueError(
            "features has NaN or infinite values at "
            f"{listing(graph.labels[bad].tolist())}. Impute them first."
        )
    table = table[:, np.ptp(table, axis=0) > 0]
    table = (table - table.mean(axis=0)) / np.ptp(table, axis=0)
    table = np.asarray(aggregate_features(table, graph, "mean", hops))
    table = table - table.mean(axis=0)
    norms = np.linalg.norm(table, axis=1, keepdims=True)
    if not norms.any():
        return [table[:, :0]]
    scaled = table / np.sqrt(np.mean(norms**2))
    return (
        [scaled] if table.shape[1] == 1 else [scaled, table / np.maximum(norms, 1e-12)]
    )
