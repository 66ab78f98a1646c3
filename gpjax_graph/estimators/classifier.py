"""Classification of the vertices of a graph."""

import numpy as np
import numpy.typing as npt
from jaxtyping import Float
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.base import ClassifierMixin

from gpjax_graph.estimators.base import GraphGP, in_64_bit
from gpjax_graph.labels import distinct, is_missing
from gpjax_graph.typing import Given, Host, Labelled


class GraphGPClassifier(ClassifierMixin, GraphGP):
    """GP classification from vertex labels to classes; ``GraphGP`` lists the arguments.

    It regresses on one indicator per class, which keeps inference exact with every
    solver. Probabilities are a softmax of the square roots of the predicted indicators,
    with a sharpness fitted to the leave-one-out predictions of the training data.
    """

    # A class is a random draw, never a noiseless reading. Without a floor, a few
    # neighbours that agree exactly can pull the evidence to zero noise.
    _least_noise = 0.6
    _normalised_laplacian = True

    @in_64_bit
    def fit(
        self, vertices: Given[Labelled], y: Given[npt.ArrayLike]
    ) -> "GraphGPClassifier":
        if isinstance(y, list | tuple) and (
            len(set(map(type, y))) > 1 or np.ndim(y) > 1
        ):
            y = np.fromiter(y, object)  # NumPy would turn these into text or columns
        graph, positions, y = self._observations(vertices, y)
        labels = y.astype(object)
        self._refuse_missing(graph, positions[list(map(is_missing, labels))])
        if y.dtype.kind == "f" and (y != y.round()).any() and len(set(y)) > len(y) / 2:
            raise ValueError(
                "y looks continuous, not like classes; use GraphGPRegressor."
            )
        classes = distinct(labels)
        self.classes_ = classes.astype(y.dtype)
        indicators = (labels[:, None] == classes).astype(float)
        self._frequencies = indicators.mean(axis=0)
        self._scale = float(np.sqrt(indicators.var(axis=0).mean())) or 1.0
        self._fit(graph, positions, (indicators - self._frequencies) / self._scale)
        self._sharpness = _sharpness(self._scores(self._left_out()[0]), indicators)
        return self

    def _scores(self, mean: Float[Host, "n p"]) -> Float[Host, "n p"]:
        return np.sqrt(np.maximum(self._scale * mean + self._frequencies, 0))

    @in_64_bit
    def predict_proba(self, vertices: Given[Labelled]) -> Float[Host, "n classes"]:
        """One column per entry of ``classes_``."""
        scores = self._scores(self._latent(vertices)[0])
        return softmax(self._sharpness * scores, axis=1)

    def predict(self, vertices: Given[Labelled]) -> Host:
        best = self.predict_proba(vertices).argmax(axis=1)
        return self.classes_[best]


def _sharpness(scores: Float[Host, "n p"], indicators: Float[Host, "n p"]) -> float:
    # One imagined observation, split over the classes, keeps it finite when no
    # prediction is wrong.
    count, classes = indicators.shape
    targets = (count * indicators + 1 / classes) / (count + 1)

    def loss(log_sharpness: float) -> float:
        return -np.sum(targets * log_softmax(np.exp(log_sharpness) * scores, axis=1))

    return float(np.exp(minimize_scalar(loss, bounds=(-8, 4), method="bounded").x))
