"""P = M^ν + diag(d) from products alone: solves, log det P and the diagonal of P⁻¹."""

from collections.abc import Callable
from typing import NoReturn

import jax
import numpy as np
from jaxtyping import Float

from gpjax_graph.checks import is_traced
from gpjax_graph.linalg import dense, host
from gpjax_graph.linalg.iterative.columns import WIDTH
from gpjax_graph.linalg.iterative.krylov import Accuracy, System
from gpjax_graph.linalg.iterative.powers import ROUGH, Powers
from gpjax_graph.linalg.iterative.sampling import Stream, average, signs
from gpjax_graph.typing import Array, Scalar, T

TOLERANCE = 0.015  # of standard deviations, root mean square; the normaliser adds 0.01
# Without a bound on the error, a long lengthscale hides the levels of small components.
EXACT, FOR_FITTING = Accuracy(1e-7, 1e-6), Accuracy(1e-4, 0.1)
_FOR_DRAWS = Accuracy(1e-3, 2e-2)


def without_derivative(function: Callable[..., T], *arguments: object) -> T:
    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(
            "The iterative solver differentiates means, and the evidence once. For any "
            "other derivative use GraphPrior(..., solver='precision')."
        )

    return host.with_rule(function, refuse, *arguments)


def solve(
    powers: Powers, system: System, rhs: Float[Array, "N k"], accuracy: Accuracy
) -> Float[Array, "N power k"]:
    """P⁻¹ rhs, and that times each lower power of M."""
    _, reach, power, added, diagonal, _ = system

    def multiply(x: Array) -> Array:
        return powers.raised(x, reach, power)[-1] + added[:, None] * x

    def inverse(_: object, rhs: Array) -> Array:
        # Where d is large, callers multiply the error by it; one more step removes it.
        x = system.solve(rhs, accuracy)
        return x + (added / diagonal**2)[:, None] * (rhs - multiply(x))

    if is_traced(system, rhs):
        x = jax.lax.custom_linear_solve(multiply, rhs, inverse, symmetric=True)
    else:
        x = inverse(None, rhs)
    return dense.namespace(x).stack(powers.raised(x, reach, power - 1), axis=1)


def logdet_ratio(
    powers: Powers, power: int, reach: Scalar, d: Float[Array, " N"]
) -> tuple[Scalar, Scalar]:
    """log det P - log det M^ν, and its standard error. Shared probes cancel most."""

    def estimates(system: System) -> Float[Array, " width"]:
        diagonal = system.preconditioner
        run = system.run(diagonal[:, None] ** 0.5 * probes, Accuracy(1e-3))
        return dense.namespace(diagonal).log(diagonal).sum() + run.quadrature(
            np.log, ()
        )

    probes = signs(Stream.TRACE, 0, powers.size)
    ratios = estimates(powers.system(reach, power, d))
    ratios -= power * estimates(powers.system(reach))
    return ratios.mean(), ratios.std(ddof=1) / WIDTH**0.5


class Marginals:
    """Variances under N(0, P⁻¹), by the method of Sidén et al. (2018).

    Each is 1 / Pᵢᵢ plus the variance of that vertex's mean given all the others, and
    only that second part is estimated from draws. Without ``d`` they are the prior's.
    """

    def __init__(
        self,
        powers: Powers,
        power: int,
        reach: Scalar,
        d: Float[Array, " N"] | None = None,
    ) -> None:
        self.powers, self.power, self.reach, self.d = powers, power, reach, d
        self.root = powers.root(reach, power)
        self.prior = powers.diagonal(reach, power)
        self.diagonal = self.prior if d is None else self.prior + d

    def _squares(self, block: int | Scalar) -> Float[Array, "2 N"]:
        """Of those means, and of a quantity whose variance is 1 - d · diag P⁻¹."""
        powers, power, reach = self.powers, self.power, self.reach
        white = self.root(powers.signs(block, power), WIDTH)
        if self.d is None:
            x = powers.coloured(white, reach, power, ROUGH)
            pull = self.prior[:, None] * x - powers.raised(white, reach, power // 2)[-1]
            misfit = pull
        else:
            field = powers.raised(white, reach, power // 2)[-1]
            root, noise = (
                self.d[:, None] ** 0.5,
                signs(Stream.NOISE, block, powers.size),
            )
            system = powers.system(reach, power, self.d)
            x = system.solve(field + root * noise, _FOR_DRAWS)
            pull = self.prior[:, None] * x - powers.raised(x, reach, power)[-1]
            misfit = root * (field + pull) - self.prior[:, None] * noise
        squares = dense.squares(pull), dense.squares(misfit)
        return dense.namespace(squares).stack(squares) / (WIDTH * self.diagonal**2)

    def _averaged(
        self, share: Callable[[Array], Array], tolerance: float = TOLERANCE
    ) -> Float[Array, "2 N"]:
        """``share`` is how much of each result is estimated.

        Observed vertices and the others must each be accurate, however few either are.
        """
        seen = 1.0 * (self.diagonal > self.prior)

        def error(squares: Array) -> Scalar:
            shares = share(squares) ** 2
            means = [(x * shares).sum() / (x.sum() + 1e-9) for x in (seen, 1 - seen)]
            return (dense.namespace(means).maximum(*means) / 2) ** 0.5 / tolerance

        return average("Variances", self._squares(0), self._squares, error)

    def variances(self, tolerance: float = TOLERANCE) -> Float[Array, " N"]:
        own = 1 / self.diagonal
        return own + self._averaged(lambda x: x[0] / (own + x[0]), tolerance)[0]

    def rest(self) -> Float[Array, " N"]:
        """1 - d · diag P⁻¹; where that cancels, the direct estimate leads."""
        most = self.prior / self.diagonal

        def share(squares: Array) -> Array:
            taken = self.d * squares[0]
            return taken / (taken**2 + squares[1] ** 2) ** 0.5

        squares = self._averaged(share)
        weight, direct = share(squares) ** 2, squares[1]
        blend = weight * direct + (1 - weight) * (most - self.d * squares[0])
        return dense.namespace(blend).clip(blend, direct / 8, most)
