"""Chooses among a few model structures by evidence. Sizes decide which are tried."""

import functools
from typing import Literal, NamedTuple

import gpjax as gpx
import numpy as np
from jaxtyping import Bool, Int

from gpjax_graph import rules
from gpjax_graph.estimators.fitting import (
    COUNTS,
    Design,
    Fitted,
    Normalise,
    Structure,
    Values,
    build_model,
    optimise,
)
from gpjax_graph.graph import Graph
from gpjax_graph.inference.prior import condition
from gpjax_graph.laplacian import Laplacian, normalised
from gpjax_graph.typing import Host


class Choices(NamedTuple):
    kernel: Literal["auto", "matern", "learned"]
    normalise: Normalise | Literal["auto"]
    smoothness: float | None
    solver: Literal["auto", "spectral", "precision"]
    max_iter: int


def unreached(laplacian: Laplacian, seen: Int[Host, " n"]) -> Bool[Host, " N"]:
    """The vertices of components that have no observation."""
    return ~np.isin(laplacian.components, laplacian.components[seen])


class Search:
    def __init__(
        self,
        graph: Graph,
        laplacian: Laplacian,
        design: Design,
        data: gpx.Dataset,
        choices: Choices,
    ) -> None:
        self.graph, self.laplacian, self.design = graph, laplacian, design
        self.data, self.choices, self.evaluations = data, choices, 0

    def laplacian_of(self, structure: Structure) -> Laplacian:
        return normalised(self.graph) if structure.learned else self.laplacian

    def _try(self, structure: Structure, start: Values | None = None) -> Fitted:
        parts = self.laplacian_of(structure), self.design, structure, start or {}
        found = optimise(*parts, self.data, self.choices.max_iter)
        self.evaluations += found.evaluations
        return found

    def _better(self, old: Fitted, new: Fitted) -> Fitted:
        """Each extra parameter costs ½ log n. A tie goes to the old model."""
        extra = len(new.values) - len(old.values) - 2 * new.structure.learned
        extra += 2 * old.structure.learned  # whose scale and floor are redundant
        penalty = extra * np.log(self.data.n) / 2
        return new if new.evidence - old.evidence > penalty + 0.01 else old

    def _normalisations(self) -> list[Normalise]:
        if self.choices.normalise != "auto":
            return [self.choices.normalise]
        # Under "mean", a small component has a huge variance until data shrink it.
        islands = unreached(self.laplacian, self.data.X[:, 0].astype(int)).any()
        counts = self.design.likelihood in COUNTS
        if islands or (counts and self.laplacian.components.any()):
            return ["vertex"]
        return ["mean", "vertex"]

    def _smoothnesses(self) -> tuple[list[int | float | None], bool]:
        """What to try in turn, and whether a sparse factor may solve those."""
        _, _, nu, solver, _ = self.choices
        wholes = rules.whole_smoothnesses(self.laplacian, self.data.n)
        if solver == "precision" or (self.design.likelihood in COUNTS and not wholes):
            wholes = [1, 2, 3]
        elif solver == "spectral":
            wholes = []
        sparse = solver == "precision" or (solver == "auto" and nu in (None, *wholes))
        return [*wholes] if wholes and nu is None else [nu], sparse and bool(wholes)

    def _matern(self) -> Fitted:
        (first, *rest), sparse = self._smoothnesses()
        solver = self.choices.solver if sparse else "spectral"
        counts, nonlinear = (
            self.design.likelihood in COUNTS,
            self._nonlinear and not sparse,
        )
        best, *others = (
            self._try(Structure(x, first, solver, False, counts, nonlinear))
            for x in self._normalisations()
        )
        best = functools.reduce(self._better, others, best)
        for nu in rest:
            smoother = self._try(best.structure._replace(smoothness=nu), best.values)
            if (best := self._better(best, smoother)) is not smoother:
                break
        if counts:
            plain = self._try(best.structure._replace(independent=False), best.values)
            best = best if best.evidence > plain.evidence + 0.5 else plain
        return best

    @property
    def _nonlinear(self) -> bool:
        return "own" in self.design.groups and self.data.n <= rules.MOST_FOR_NONLINEAR

    def _learned(self, beside: Fitted | None) -> Fitted:
        start = (
            {k: v for k, v in beside.values.items() if k != "variance"}
            if beside
            else {}
        )
        normalise = self._normalisations()[0]
        structure = Structure(normalise, None, "spectral", True, False, self._nonlinear)
        return self._try(structure, start)

    def best(self) -> Fitted:
        kernel, _, nu, solver, _ = self.choices
        if kernel == "learned":
            best = self._learned(None)
        else:
            best = self._matern()
            if (
                kernel == "auto"
                and nu is None
                and solver != "precision"
                and self.design.likelihood == "gaussian"
                and self.laplacian.size <= rules.ALWAYS_EIGEN
                and self.data.n >= rules.FEWEST_FOR_LEARNED
            ):
                best = self._better(best, self._learned(best))
        return best._replace(evaluations=self.evaluations)

    def unfitted(self) -> Fitted:
        """For data that leave nothing to learn."""
        _, _, nu, solver, _ = self.choices
        structure = Structure(self._normalisations()[0], nu or 1.0, solver)
        degrees = self.laplacian.matrix.diagonal()
        values = {"lengthscale": 5 / np.sqrt(np.median(degrees) or 1), "noise": 0.4}
        model = build_model(self.laplacian, self.design, structure, values)[0]
        evidence = float(condition(model, self.data).log_marginal_likelihood)
        return Fitted(structure, values, evidence, 1, None)
