"""From a Gaussian belief about the latent value to rates and new readings."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from gpjax_graph.estimators.fitting import COUNTS, Likelihood, Values
from gpjax_graph.linalg import dense
from gpjax_graph.typing import Host

_NODES = np.linspace(-6, 6, 97)[:, None]
_WEIGHTS = special.softmax(-(_NODES[:, 0] ** 2) / 2)


class Outcome(NamedTuple):
    likelihood: Likelihood
    noise: float = 0.0  # its standard deviation or scale, or the dispersion
    freedom: float = np.inf

    @classmethod
    def fitted(cls, kind: Likelihood, values: Values) -> "Outcome":
        if kind in COUNTS:
            return cls(kind, values.get("dispersion", float(kind == COUNTS[1])))
        freedom = values.get("degrees_of_freedom", 4.0 if kind == "student" else np.inf)
        return cls(kind, values["noise"], freedom)

    def crude_level(self, counts: Host, exposure: Host) -> float:
        """Of one rate for all, on the link's scale; finite even if nothing happened."""
        total = exposure.sum() + (self.likelihood == "binomial")
        return float(self.link(np.asarray((counts.sum() + 0.5) / total)))

    def link(self, rate: Host) -> Host | np.floating:
        with np.errstate(divide="ignore"):
            if self.likelihood == "binomial":
                return special.logit(np.clip(rate, 0, 1))
            return rate if self.is_continuous else np.log(np.maximum(rate, 0))

    def rate(self, f: Host) -> Host:
        if self.likelihood == "binomial":
            return special.expit(f)
        return f if self.is_continuous else np.exp(f)

    @property
    def is_continuous(self) -> bool:
        return self.likelihood in ("gaussian", "student")

    def moments(self, mean: Float[Host, " n"], spread: Host) -> tuple[Host, Host]:
        """Of the rate. ``spread`` and the result hold variances or a covariance."""
        if self.is_continuous:
            return mean, spread
        variance = spread.diagonal() if spread.ndim == 2 else spread
        if self.likelihood != "binomial":
            rate = np.exp(mean + variance / 2)
            left = rate[:, None] if spread.ndim == 2 else rate
            return rate, left * np.expm1(spread) * rate
        if spread.ndim == 2:
            raise ValueError("Probabilities have no exact covariance; use sample_y.")

        def part(rows: Host) -> tuple[Host, Host]:
            chances = self.rate(mean[rows] + _NODES * np.sqrt(variance[rows]))
            chance = _WEIGHTS @ chances
            return chance, _WEIGHTS @ (chances - chance) ** 2

        return dense.in_chunks(part, np.arange(len(mean)), 4096, None)

    def reading(self, mean: Host, variance: Host, amount: Host) -> tuple[Host, Host]:
        """The mean and variance of a new reading at this exposure or weight."""
        rate, spread = self.moments(mean, variance)
        if self.is_continuous:
            tails = 1 / (1 - 2 / self.freedom) if self.freedom > 2 else np.inf
            return rate, spread + self.noise**2 * tails / amount
        square = spread + rate**2
        own = -square if self.likelihood == "binomial" else self.noise * amount * square
        return amount * rate, amount * (rate + own) + amount**2 * spread

    def _below(self, y: Host, rate: Host, amount: Host) -> Host:
        match self.likelihood:
            case "student":
                return special.stdtr(self.freedom, (y - rate) / self.noise)
            case "poisson":
                return special.pdtr(y, amount * rate)
            case "binomial":
                failures = np.maximum(amount - y, 1)
                return np.where(
                    y < amount, special.betainc(failures, y + 1, 1 - rate), 1
                )
        return special.betainc(
            1 / self.noise, y + 1, 1 / (1 + self.noise * amount * rate)
        )

    def quantile(self, share: float, mean: Host, variance: Host, amount: Host) -> Host:
        """Of a new reading, by bisection on its distribution function."""
        if self.likelihood == "gaussian":
            return mean + special.ndtri(share) * np.sqrt(
                variance + self.noise**2 / amount
            )

        def part(rows: Host) -> Host:
            rates = self.rate(mean[rows] + _NODES * np.sqrt(variance[rows]))
            if self.is_continuous:
                reach = self.noise * abs(special.stdtrit(self.freedom, share))
                low, high = rates[0] - reach, rates[-1] + reach
                close = 1e-6 * self.noise
            else:  # Cantelli's inequality brackets it
                centre, spread = self.reading(mean[rows], variance[rows], amount[rows])
                reach = np.sqrt(spread / min(share, 1 - share))
                low = np.floor(np.maximum(centre - reach, 0)) - 1
                high, close = np.ceil(np.minimum(centre + reach, 2.0**52)), 1.0
            while len(open_ := np.flatnonzero(high - low > close + 1e-15 * abs(high))):
                middle = (low[open_] + high[open_]) / 2
                middle = middle if self.is_continuous else np.floor(middle)
                chances = self._below(middle, rates[:, open_], amount[rows[open_]])
                enough = _WEIGHTS @ chances >= share
                high[open_[enough]] = middle[enough]
                low[open_[~enough]] = middle[~enough]
            return high

        return dense.in_chunks(part, np.arange(len(mean)), 4096, None)

    def deviance(self, y: Host, rate: Host | float, amount: Host) -> Host:
        expected = rate * amount
        if self.likelihood == "binomial":
            rest = special.rel_entr(amount - y, amount - expected)
        elif self.likelihood == "poisson":
            rest = expected - y
        else:
            rest = -special.rel_entr(y + 1 / self.noise, expected + 1 / self.noise)
        return 2 * (special.rel_entr(y, expected) + rest)
