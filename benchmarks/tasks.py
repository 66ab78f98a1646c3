"""Regression tasks: a graph, noisy values on some vertices, and the truth."""

import os
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.sparse.linalg import cg, splu
from scipy.spatial import KDTree

MEASURED_SIGNALS = {"pems": "speed", "us_counties": "unemployment"}


def read_table(graph, table):
    """One CSV table of a public graph under $GPJAX_GRAPH_DATA."""
    folder = Path(os.environ["GPJAX_GRAPH_DATA"]) / graph
    return pd.read_csv(next(folder.glob(f"{table}.csv*")))


def demography_table(year=2012):
    """Seven columns, with gaps filled by means as Jia and Benson fill them."""
    table = read_table("county_demography", "vertices").filter(like=f"_{year}")
    table = table.fillna(table.mean()).rename(columns=lambda name: name[:-5])
    dem, gop = table.pop("dem"), table.pop("gop")
    return table.assign(election=(gop - dem) / (gop + dem))


def community_edges(size, rng):
    """Five per vertex, in groups of 200 with hubs; a fifth go to a random group."""
    count, weights = 5 * size, np.arange(1, 201) ** -0.6
    home, other = 200 * rng.integers(size // 200, size=(2, count))
    ranks = rng.choice(200, (count, 2), p=weights / weights.sum())
    ends = np.sort(np.c_[home, np.where(rng.random(count) < 0.2, other, home)] + ranks)
    keys = np.unique((ends @ [size, 1])[ends[:, 0] < ends[:, 1]])
    return np.c_[keys // size, keys % size]


def mixture(size):
    """Points in 30 dimensions from ten overlapping Gaussians, and their classes."""
    rng = np.random.default_rng(0)
    centres, classes = 0.6 * rng.standard_normal((10, 30)), rng.integers(10, size=size)
    return centres[classes] + rng.standard_normal((size, 30)), classes


def neighbour_edges(nearest):
    pairs = np.c_[np.repeat(np.arange(len(nearest)), nearest.shape[1]), nearest.ravel()]
    return np.unique(np.sort(pairs), axis=0)


def generated_edges(family, size):
    rng = np.random.default_rng(0)
    if family in ("grid", "streets"):
        ids = np.arange(size).reshape(round(size**0.5), -1)
        across = np.c_[ids[:, :-1].ravel(), ids[:, 1:].ravel()]
        down = np.c_[ids[:-1].ravel(), ids[1:].ravel()]
        share = 1.0 if family == "grid" else 0.25
        return np.r_[across, down[rng.random(len(down)) < share]]
    if family == "tree":
        return np.c_[rng.integers(np.arange(1, size)), np.arange(1, size)]
    if family == "knn":
        points = rng.random((size, 2))
        return neighbour_edges(KDTree(points).query(points, 6)[1][:, 1:])
    if family == "mixture":
        from sklearn.neighbors import NearestNeighbors

        search = NearestNeighbors().fit(mixture(size)[0].astype("f4"))
        return neighbour_edges(search.kneighbors(None, 10, return_distance=False))
    if family == "community":
        return community_edges(size, rng)
    makers = {
        "barbell": lambda: nx.barbell_graph(size // 2, 0),
        "attachment": lambda: nx.barabasi_albert_graph(size, 2, seed=0),
        "smallworld": lambda: nx.watts_strogatz_graph(size, 6, 0.02, seed=0),
    }
    return np.array(makers[family]().edges)


def edge_table(name):
    """(source, target, weight, size) of a public graph or of ``family-size``."""
    if "-" in name:
        family, size = name.split("-")
        edges = generated_edges(family, int(size))
        return edges[:, 0], edges[:, 1], np.ones(len(edges)), int(size)
    edges = read_table(name, "edges")
    weight = edges.get("weight", np.ones(len(edges)))
    size = len(read_table(name, "vertices"))
    return edges.source.to_numpy(), edges.target.to_numpy(), np.asarray(weight), size


def matern_draw(source, target, weight, size, lengthscale, rng):
    """A draw with smoothness 2, scaled to unit mean square."""
    adjacency = sp.coo_array((weight, (source, target)), shape=(size, size))
    shift = 4 / lengthscale**2 * sp.eye_array(size)
    root = (sp.csgraph.laplacian(adjacency + adjacency.T) + shift).tocsc()
    options = {"SymmetricMode": True}
    factor = splu(root, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options)
    signal = factor.solve(rng.standard_normal(size))
    return signal / np.sqrt(np.mean(signal**2))


def rough_draw(source, target, size, lengthscale, rng):
    """A draw with smoothness 1, by conjugate gradients, scaled to unit mean square."""
    ends, edges = np.r_[source, target], np.tile(np.arange(len(source)), 2)
    incidence = sp.csr_array((np.repeat([1.0, -1.0], len(source)), (ends, edges)))
    incidence.resize(size, len(source))
    shift = 2 / lengthscale**2
    precision = incidence @ incidence.T + shift * sp.eye_array(size)
    pull = incidence @ rng.standard_normal(len(source))
    pull += shift**0.5 * rng.standard_normal(size)
    jacobi = sp.diags_array(1 / precision.diagonal())
    signal = cg(precision, pull, rtol=1e-9, M=jacobi)[0]
    return signal / np.sqrt(np.mean(signal**2))


def make_task(name, observed, lengthscale):
    """``observed`` is a share of the usable vertices, or a count if above 1."""
    rng = np.random.default_rng(1)
    source, target, weight, size = edge_table(name)
    if name in MEASURED_SIGNALS:
        values = read_table(name, "vertices")[MEASURED_SIGNALS[name]].to_numpy()
        truth = y = (values - np.nanmean(values)) / np.nanstd(values)
    elif name.startswith("community"):
        truth = rough_draw(source, target, size, lengthscale, rng)
        y = truth + 0.3 * rng.standard_normal(size)
    elif name.startswith("mixture"):
        truth = y = mixture(size)[1]
    elif name == "facebook_pages":
        truth = y = pd.factorize(read_table(name, "vertices").page_type)[0]
    else:
        truth = matern_draw(source, target, weight, size, lengthscale, rng)
        y = truth + 0.1 * rng.standard_normal(size)
    usable = rng.permutation(np.flatnonzero(np.isfinite(y)))
    count = observed if observed > 1 else round(observed * len(usable))
    return {
        "source": source,
        "target": target,
        "weight": weight,
        "size": size,
        "train": usable[:count],
        "test": usable[count:],
        "y": y,
        "truth": truth,
    }
