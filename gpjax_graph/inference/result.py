"""What a fit returns: the model, and how well the data determine each parameter."""

import dataclasses
from typing import NamedTuple

import numpy as np
from gpjax.conditioning import Posterior
from jaxtyping import Float

from gpjax_graph.inference.newton import Climb, whitened
from gpjax_graph.inference.parameters import Block, Model, Parameters
from gpjax_graph.typing import Host

Z = 1.959964
_LIMITS = {
    "lengthscale": ("no correlation", "the intrinsic limit"),
    "smoothness": ("the roughest limit", "the diffusion kernel"),
    "obs_stddev": ("no noise", ""),
    "dispersion": ("the Poisson limit", ""),
    "degrees_of_freedom": ("", "Gaussian noise"),
    "scale": ("no noise", ""),
    "variance": ("no signal", ""),
}
# Near a limit, the evidence is quadratic in this power of the parameter.
_POWERS = {"lengthscale": 2, "obs_stddev": 2, "scale": 2}


class Estimate(NamedTuple):
    value: float
    low: float  # of the 95% interval
    high: float
    limit: str = ""  # which limit or bound the optimum is at, if any
    path: str = ""  # in the model

    @classmethod
    def normal(cls, mean: float, std: float) -> "Estimate":
        return cls(mean, mean - Z * std, mean + Z * std)


@dataclasses.dataclass(frozen=True, repr=False)
class FitResult:
    """``converged`` says that no step could gain more than about 0.001 nats, or 0.02
    with the iterative solver.
    """

    model: Model
    posterior: Posterior
    evidence: float
    evaluations: int
    converged: bool
    estimates: dict[str, Estimate]

    @property
    def evidence_error(self) -> float:
        """Its Monte Carlo standard error: 0 unless the solver is iterative."""
        estimated = getattr(self.posterior, "solver", "") == "iterative"
        return float(self.posterior.evidence_error) if estimated else 0.0

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """Each trainable parameter's 95% interval, from the evidence's curvature."""
        return {name: (x.low, x.high) for name, x in self.estimates.items()}

    def __repr__(self) -> str:
        solver = getattr(self.posterior, "solver", "dense")
        state = "converged" if self.converged else "NOT converged"
        error = f" ± {self.evidence_error:,.2f}" * bool(self.evidence_error)
        return (
            f"Evidence {self.evidence:,.2f}{error} ({solver}; {state} after "
            f"{self.evaluations} evaluations)\n{table(self.estimates)}"
        )


def table(estimates: dict[str, Estimate], heading: str = "parameter") -> str:
    width = max(map(len, [heading, *estimates]))
    lines = [f"{heading:{width}}  {'estimate':>10}  95% interval"]
    for name, (value, low, high, limit, _) in estimates.items():
        interval = f"{low:.4g} to {high:.4g}"
        lines.append(f"{name:{width}}  {value:10.4g}  {interval:22}  {limit}".rstrip())
    return "\n".join(lines)


def estimates(
    parameters: Parameters, climb: Climb, noise: float
) -> dict[str, Estimate]:
    """``noise`` is the variance of a simulated gradient, relative to the data's own."""
    free, errors = climb.box.low < climb.box.high, np.zeros(parameters.size)
    information = climb.information[np.ix_(free, free)]
    unit, values, axes = whitened(information, climb.box.reach[free])
    errors[free] = unit * np.sqrt(axes**2 @ ((1 + noise) / values))
    errors = np.hypot(errors, climb.drift() / Z)  # a climb may stop short of the peak
    found = {}
    for name, block in zip(parameters.names(), parameters.blocks, strict=True):
        for k, estimate in enumerate(_estimates(block, climb, errors[block.at])):
            which = f"[{k}]" if block.start.size > 1 else ""
            found[name + which] = estimate._replace(path=block.path + which)
    return found


def _estimates(block: Block, climb: Climb, errors: Float[Host, " k"]) -> list[Estimate]:
    at, box = block.at, climb.box
    point, drift = climb.point[at], climb.drift()[at]
    # A coordinate is at a limit if it would go on moving, for next to no gain.
    moving = (
        np.sign(drift)
        * (np.minimum(np.abs(drift), errors / 2) > 0.5)
        * block.log
        * climb.converged
    )
    stopped = 1.0 * (point >= box.high[at] - 1e-9) - (point <= box.low[at] + 1e-9)
    side = np.where(stopped, stopped, moving)
    below, above = point - Z * errors, point + Z * errors
    if block.log:
        power = _POWERS.get(block.name, 1)
        inward = np.log1p(power * Z * errors) / power
        below = np.where(side > 0, point - inward, np.where(side, -np.inf, below))
        above = np.where(side < 0, point + inward, np.where(side, np.inf, above))
        below[below < box.low[at]], above[above > box.high[at]] = -np.inf, np.inf
    ends = [point, np.maximum(below, block.low), np.minimum(above, block.high)]
    with np.errstate(over="ignore"):
        if block.value(point).size == point.size:
            ends = [block.value(end).ravel() for end in ends]
    rows = []
    for k, (value, *interval) in enumerate(np.transpose(ends).tolist()):
        upper, limit = int(side[k] > 0), ""
        if box.low[at][k] == box.high[at][k]:
            limit = "held, since another does its work"
        elif side[k] and abs(point[k] - (block.low, block.high)[upper]) < 1e-6:
            limit = f"at its {('lower', 'upper')[upper]} bound"
        elif side[k]:
            meaning = _LIMITS.get(block.name, ("", ""))[upper]
            limit = f"→ {'0∞'[upper]}: {meaning}".removesuffix(": ")
        rows.append(Estimate(value, min(interval), max(interval), limit))
    return rows
