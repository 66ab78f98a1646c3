"""Type names shared across the package."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypeVar

import jax
import numpy as np
import numpy.typing as npt
import paramax
import scipy.sparse as sp

T = TypeVar("T")

if TYPE_CHECKING:
    # NumPy for concrete values, JAX for traced ones. Static checkers reject most
    # arithmetic on the union, so only beartype sees it.
    Array: TypeAlias = Any
    Given: TypeAlias = Annotated[T, "checked by the function that takes it"]
else:
    Array = jax.Array | np.ndarray

    class Given:
        """A user's argument. Our own error for it is clearer than beartype's."""

        def __class_getitem__(cls, _: object) -> type:
            return object


Host: TypeAlias = np.ndarray
Sparse: TypeAlias = sp.csr_array
Scalar: TypeAlias = float | np.floating | Array
Parameter: TypeAlias = paramax.AbstractUnwrappable | Scalar
Key: TypeAlias = jax.Array
Filter: TypeAlias = Callable[[Array], Array]  # from eigenvalues to weights
Draws: TypeAlias = Callable[[Array], Array]  # from inputs to a column per sample

Labelled: TypeAlias = Hashable | Iterable[Hashable] | npt.ArrayLike
Matrix: TypeAlias = npt.ArrayLike | sp.sparray | sp.spmatrix
PerVertex: TypeAlias = Matrix | Mapping[Hashable, npt.ArrayLike]
Columns: TypeAlias = Sequence[int] | slice | None
