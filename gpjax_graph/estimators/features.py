"""Tables with a row per vertex, as the columns of a model's inputs."""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from jaxtyping import Float, Int
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from gpjax_graph import tables
from gpjax_graph.checks import check_count, listing
from gpjax_graph.graph import Graph
from gpjax_graph.typing import Given, Host, PerVertex, Sparse

_NARROW = 64  # a table with more columns is reduced to its principal components
_MOST_NUMBERS = 3e7


class Covariates(NamedTuple):
    """Columns in the user's units are ``centres + scales ·`` the standardised ones."""

    names: list[str]
    centres: Float[Host, " c"]
    scales: Float[Host, " c"]


NO_COVARIATES = Covariates([], np.empty(0), np.empty(0))


def _numbers(
    given: Given[PerVertex], graph: Graph, name: str
) -> tuple[Float[Host, "N F"] | Sparse, list[str]]:
    values, _, columns, _ = tables.in_label_order(given, graph._labels, name)
    if sp.issparse(values):
        values = sp.csr_array(values, dtype=float)
    else:
        values = tables.as_floats(values, name, "One-hot encode categories.")
        values = values.reshape(len(values), -1)
    if (bad := ~np.isfinite(values @ np.zeros(values.shape[1]))).any():
        raise ValueError(
            f"{name} has NaN or infinite values at "
            f"{listing(graph.labels[bad].tolist())}. Impute them first."
        )
    if columns is None and getattr(given, "name", None) is not None:
        columns = np.array([getattr(given, "name", None)])  # a Series
    numbered = [f"x{k}" for k in range(values.shape[1])]
    return values, numbered if columns is None else list(map(str, columns))


def _dense(table: Float[Host, "N F"] | Sparse) -> Float[Host, "N F"]:
    return table if isinstance(table, np.ndarray) else table.toarray()


def covariate_columns(
    given: Given[PerVertex | None], graph: Graph, seen: Int[Host, " n"]
) -> tuple[Float[Host, "N c"], Covariates]:
    if given is None:
        return np.empty((graph.num_vertices, 0)), NO_COVARIATES
    values, names = _numbers(given, graph, "covariates")
    return standardised(_dense(values), names, seen)


def standardised(
    values: Float[Host, "N c"], names: list[str], seen: Host
) -> tuple[Float[Host, "N c"], Covariates]:
    """Refuses columns whose coefficients the ``seen`` rows could not tell apart."""
    rows = values[seen]
    centres, scales = rows.mean(axis=0), rows.std(axis=0)
    if len(flat := np.flatnonzero(scales <= 1e-12 * np.abs(centres))):
        raise ValueError(
            f"The covariates {listing([names[k] for k in flat])} are constant where y "
            "is observed. Drop them; there is always an intercept."
        )
    rows = (rows - centres) / scales
    sizes, axes = np.linalg.eigh(rows.T @ rows / len(rows))
    tied = np.flatnonzero(np.linalg.norm(axes[:, sizes < 1e-10], axis=1) > 1e-4)
    if len(tied):
        raise ValueError(
            f"The covariates {listing([names[k] for k in tied])} are collinear where y "
            "is observed, with the intercept, so their coefficients cannot be told "
            "apart. Drop one, such as one level of a category."
        )
    return (values - centres) / scales, Covariates(names, centres, scales)


def feature_groups(
    given: Given[PerVertex | None], graph: Graph, hops: Given[int], most: int
) -> dict[str, Float[Host, "N F"]]:
    """The own values and their mean over each hop, with mean square row norm 1.

    A wide table keeps up to ``most`` principal components, and each row only its
    direction, which suits counts of words.
    """
    if given is None:
        return {}
    count = check_count("hops", hops, least=0)
    table = _numbers(given, graph, "features")[0]
    spans = table.max(axis=0) - table.min(axis=0)
    spans = sp.csr_array(spans[None]).toarray()[0]
    table, spans = table[:, spans > 0], spans[spans > 0]
    if wide := len(spans) > _NARROW:
        # By range, since a standard deviation would blow up rare indicators.
        room = _MOST_NUMBERS / (graph.num_vertices * (count + 1))
        kept = int(np.clip(room, 16, most))
        table = _components(aslinearoperator(table / spans), kept)
    elif len(spans):
        table = _dense(table)
        table = (table - table.mean(axis=0)) / np.maximum(table.std(axis=0), spans / 20)
    else:
        return {}
    pairs, groups = graph.neighbour_list, {}
    around = sp.csr_array((np.ones(pairs.shape[1]), tuple(pairs)), (len(table),) * 2)
    for hop in range(count + 1):
        centred = table - table.mean(axis=0)
        norms = np.linalg.norm(centred, axis=1, keepdims=True)
        if norms.max() > 1e-9:
            scale = np.maximum(norms, 1e-12) if wide else np.sqrt(np.mean(norms**2))
            groups[f"hop {hop}" if hop else "own"] = centred / scale
        table = (table + around @ table) / (1 + np.diff(around.indptr)[:, None])
    return groups


def _components(table: LinearOperator, count: int) -> Float[Host, "N count"]:
    """Scores on the leading principal axes, without ever centring a sparse table."""
    rows, columns = table.shape
    width = min(count + 20, rows, columns)
    axes = np.random.default_rng(0).standard_normal((columns, width))
    for _ in range(4):
        scores = table @ axes
        axes = scipy.linalg.qr(
            table.T @ (scores - scores.mean(axis=0)), mode="economic"
        )[0]
    scores = table @ axes
    scores -= scores.mean(axis=0)
    return scores @ np.linalg.eigh(scores.T @ scores)[1][:, ::-1][:, :count]
