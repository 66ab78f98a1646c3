"""Chooses among a few model structures by evidence. Sizes decide which are tried."""

from typing import Literal, NamedTuple

import gpjax as gpx
import numpy as np

from gpjax_graph import rules
from gpjax_graph.checks import OutOfRangeError
from gpjax_graph.estimators.fitting import (
    COUNTS,
    Design,
    Fitted,
    Normalise,
    Structure,
    Values,
    build_model,
    optimised,
)
from gpjax_graph.graph import Graph
from gpjax_graph.inference.newton import TOLERANCE, Effort
from gpjax_graph.inference.plan import SPARSE, Solver
from gpjax_graph.inference.prior import condition
from gpjax_graph.laplacian import Laplacian, normalised

# Ten weights, less a scale and a floor that the variance and noise give, less ℓ and ν.
_EXTRA_IN_LEARNED = 6
_CLEAR = 2.0  # nats, for counts to leave the conventional model
_REACH = 25.0  # ℓ² / 2ν, on a normalised Laplacian


class Choices(NamedTuple):
    kernel: Literal["auto", "matern", "learned"]
    normalise: Normalise | Literal["auto"]
    smoothness: float | None
    solver: Solver
    max_iter: int


def _should_iterate(laplacian: Laplacian, choices: Choices, classes: bool) -> bool:
    kernel, normalise, nu, solver, _ = choices
    return (
        solver == "auto"
        and kernel != "learned"
        and nu in (None, 1, 2, 3)
        and rules.uses_iterative(laplacian, 1 if classes else int(nu or 1), normalise)
    )


class Search:
    def __init__(
        self,
        graph: Graph,
        laplacian: Laplacian,
        design: Design,
        data: gpx.Dataset,
        choices: Choices,
    ) -> None:
        classes = data.y.shape[1] > 1
        if _should_iterate(laplacian, choices, classes):
            choices = choices._replace(solver="iterative")
        self.iterates = choices.solver == "iterative"
        # Products slow down as the field lengthens, and classes gain little by it.
        self.spreads = self.iterates and classes
        self.design = design._replace(reach=_REACH) if self.spreads else design
        self.graph, self.laplacian = graph, laplacian
        self.data, self.choices, self.evaluations = data, choices, 0

    def laplacian_of(self, structure: Structure) -> Laplacian:
        return normalised(self.graph) if structure.learned else self.laplacian

    def _is_small(self, structure: Structure) -> bool:
        factorised = self.laplacian.size * (structure.solver != "spectral")
        return rules.affords_restarts(self.data.n, factorised)

    def _try(
        self, structure: Structure, start: Values, floor: float = -np.inf
    ) -> Fitted:
        # Otherwise steps are dear, and 0.05 nats are a third of a standard error.
        tolerance = TOLERANCE if self._is_small(structure) else 0.05
        if structure.learned or structure.nonlinear or self.spreads:
            # These only predict, and can creep on for long without predicting better.
            values = self.data.y.size if self.spreads else self.data.n
            tolerance = max(tolerance, values / 2000)
        effort = Effort(self.choices.max_iter, True, tolerance, floor, False)
        laplacian = self.laplacian_of(structure)
        built = build_model(laplacian, self.design, structure, start)
        found = optimised(*built, self.design, structure, start, self.data, effort)[0]
        self.evaluations += found.evaluations
        return found

    def _challenge(
        self, old: Fitted, new: Structure, start: Values, margin: float
    ) -> Fitted:
        """The new structure must gain more than ``margin`` and both errors."""
        bar = old.evidence + old.error + margin
        try:
            found = self._try(new, start, bar)
        except OutOfRangeError:  # as when products cannot solve a smoother model
            return old
        return found if found.evidence - found.error > bar else old

    def _normalisations(self) -> list[Normalise]:
        if self.choices.normalise != "auto":
            return [self.choices.normalise]
        if self.iterates:
            return ["mean"]  # the other would cost many times more
        if self.design.likelihood in COUNTS and not self.laplacian.components.any():
            return ["mean"]  # the BYM model
        if self._nonlinear and self.data.n > rules.MOST_FOR_RESTARTS:
            return ["vertex"]  # steps are dear, and this is safe with hubs and islands
        return ["mean", "vertex"]

    def _best_normalised(self, structure: Structure) -> Fitted:
        usual, *others = (
            structure._replace(normalise=name) for name in self._normalisations()
        )
        best = self._try(usual, {"lengthscale": np.inf} if self.spreads else {})
        for other in others:
            # Several starts of a small problem are worth more than a warm one.
            start = {} if self._is_small(other) else best.values
            best = self._challenge(best, other, start, 0.01)
        return best

    def _smoothnesses(self) -> tuple[list[int | float | None], bool]:
        """What to try in turn, and whether a sparse factor may solve those."""
        _, _, nu, solver, _ = self.choices
        if self.iterates:
            return [nu] if nu else [2] if self.spreads else [1, 2], True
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
        nonlinear = self._nonlinear and not sparse
        structure = Structure(
            "mean", first, solver, False, self._needs_effect, nonlinear
        )
        best = self._best_normalised(structure)
        margin = _CLEAR if self.design.likelihood in COUNTS else 0.01
        for nu in rest:
            smoother = best.structure._replace(smoothness=nu)
            start = dict(best.values)
            if self.iterates:  # a smoother field fits shorter, and a long start is dear
                start["lengthscale"] /= 2
            best = self._challenge(best, smoother, start, margin)
            if best.structure != smoother:
                break
        return best

    @property
    def _needs_effect(self) -> bool:
        """Whether only an effect per vertex could explain a spread beyond chance.

        One trial per vertex cannot show one, which would only inflate coefficients.
        """
        if self.design.likelihood != "binomial":
            return self.design.likelihood == "poisson"
        vertices = np.asarray(self.data.X[:, 0], int)
        return bool(np.bincount(vertices, self.design.amounts).max() > 1)

    @property
    def _nonlinear(self) -> bool:
        return "own" in self.design.groups and self.data.n <= rules.MOST_FOR_NONLINEAR

    def _learned(self, normalise: Normalise) -> Structure:
        terms = self._needs_effect, self._nonlinear
        return Structure(normalise, None, "spectral", True, *terms)

    def best(self) -> Fitted:
        kernel, _, nu, solver, _ = self.choices
        if kernel == "learned":
            best = self._best_normalised(self._learned("mean"))
        else:
            best = self._matern()
        if (
            (kernel, nu, self.design.likelihood) == ("auto", None, "gaussian")
            and solver not in SPARSE
            and self.laplacian.size <= rules.ALWAYS_EIGEN
            and self.data.n >= rules.FEWEST_FOR_LEARNED
        ):
            start = {k: v for k, v in best.values.items() if k != "variance"}
            penalty = _EXTRA_IN_LEARNED * np.log(self.data.n) / 2
            best = self._challenge(
                best, self._learned(best.structure.normalise), start, penalty
            )
        if self.design.likelihood == "negative_binomial":
            both = best.structure._replace(independent=True)
            start = best.values | {"independent variance": 0.05}
            best = self._challenge(best, both, start, _CLEAR)
        return best._replace(evaluations=self.evaluations)

    def unfitted(self) -> Fitted:
        """For data that leave nothing to learn."""
        _, _, nu, solver, _ = self.choices
        structure = Structure(self._normalisations()[-1], nu or 1.0, solver)
        degrees = self.laplacian.matrix.diagonal()
        values = {"lengthscale": 5 / np.sqrt(np.median(degrees) or 1), "noise": 0.4}
        model = build_model(self.laplacian, self.design, structure, values)[0]
        evidence = float(condition(model, self.data).log_marginal_likelihood)
        return Fitted(structure, values, evidence, 1, None)
