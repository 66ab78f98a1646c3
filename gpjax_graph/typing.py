"""Type names shared across the package."""

from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np
import scipy.sparse as sp

# Concrete vertices stay in NumPy so that they stay concrete inside a trace. Static
# checkers reject most arithmetic on the union, so only beartype sees it.
if TYPE_CHECKING:
    Array: TypeAlias = Any
else:
    Array = jax.Array | np.ndarray

Host: TypeAlias = np.ndarray
Sparse: TypeAlias = sp.csr_array
