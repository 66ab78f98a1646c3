"""Regression on a real network: the characters of Les Misérables (Knuth, 1993).

From who meets whom, predict how often a character typically meets each acquaintance.
"""

import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
from sklearn.model_selection import train_test_split

from gpjax_graph import Graph
from gpjax_graph.estimators import GraphGPRegressor
from gpjax_graph.plotting import plot_correlation, plot_filter, plot_prediction

network = nx.les_miserables_graph()
graph = Graph.from_networkx(network, weight=None)  # the weights are what we predict
names = graph.labels
y = np.log([network.degree(name, "weight") / network.degree(name) for name in names])
train, test, y_train, y_test = train_test_split(names, y, random_state=0)

gp = GraphGPRegressor(graph).fit(train, y_train)
print(f"held-out R² {gp.score(test, y_test):.2f}, noise {gp.noise_std_:.2f}")
surprise = gp.leave_one_out().log_density
print("least like their acquaintances:", ", ".join(train[np.argsort(surprise)[:3]]))

figure, axes = plt.subplots(2, 2, figsize=(11, 9), layout="constrained")
plot_prediction(graph, *gp.predict(names, True), observed=train, axes=axes[0])
plot_correlation(graph, gp, "Cosette", ax=axes[1, 0])
plot_filter(gp, ax=axes[1, 1])
figure.savefig("named_vertices.png", dpi=90)
