"""One whole row of a kernel's correlation matrix, by the cheapest method."""

from typing import Any

import numpy as np
from jaxtyping import Float

from gpjax_graph.bases import poles
from gpjax_graph.inference import choice, precision
from gpjax_graph.kernels.parameters import frozen_whole_value
from gpjax_graph.typing import Array


def prior_correlation(kernel: Any, vertex: int) -> Float[Array, " N"]:
    if not choice.precision_obstacle(kernel) and not kernel.domain.uses_eigen():
        laplacian, smoothness = (
            kernel.domain.laplacian,
            frozen_whole_value(kernel.smoothness),
        )
        assert smoothness is not None
        # One step of a fit against two sweeps.
        if choice.precision_seconds(laplacian, smoothness) < 20 * poles.sweep_seconds(
            laplacian, 1
        ):
            found = precision.prior_correlation(kernel, smoothness, vertex)
            if found is not None:
                return found
    everywhere = np.arange(kernel.num_vertex, dtype=np.int32)
    variances = np.asarray(kernel.variances(everywhere))
    row = np.asarray(kernel.covariance(everywhere[[vertex]], everywhere))[0]
    return row / np.sqrt(variances * variances[vertex])
