"""Classify scikit-learn's digits from 100 labels, a graph and vertex features.

The graph joins images whose top halves look alike; the bottom halves are the features.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.neighbors import kneighbors_graph

from gpjax_graph import Graph
from gpjax_graph.estimators import GraphGPClassifier

pixels, digit = load_digits(return_X_y=True)
nearest = kneighbors_graph(pixels[:, :32], 8)
graph = Graph.from_adjacency(nearest.maximum(nearest.T))
train, test = np.split(np.random.default_rng(0).permutation(len(digit)), [100])

for name, features in ("graph only", None), ("with features", pixels[:, 32:]):
    gp = GraphGPClassifier(graph, features=features).fit(train, digit[train])
    confidence = gp.predict_proba(test).max(axis=1).mean()
    accuracy = gp.score(test, digit[test])
    print(f"{name}: accuracy {accuracy:.3f}, mean confidence {confidence:.3f}")
