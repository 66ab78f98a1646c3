"""Opens pickles that name classes which have since been merged.

Version 1 had a posterior class per solver, and stored its factor. That factor may not
match today's eigenvectors, so only the model and the data are read.
"""

import sys
from types import ModuleType

from gpjax_graph.inference.posterior import GraphPosterior

_POSTERIORS = {
    "choice": ["ResolventPosterior"],
    "dense": ["DensePosterior", "GPJaxPosterior"],
    "precision": ["PrecisionPosterior"],
    "spectral": ["ComplementPosterior", "GramPosterior", "WeightPosterior"],
}


class _Discarded:
    def __new__(cls, *_: object) -> "_Discarded":
        return super().__new__(cls)


for _name, _classes in _POSTERIORS.items():
    _module = ModuleType(f"gpjax_graph.inference.{_name}")
    vars(_module).update(dict.fromkeys(_classes, GraphPosterior))
    vars(_module).update(
        dict.fromkeys(["Coefficients", "Factor", "Solution"], _Discarded)
    )
    sys.modules[_module.__name__] = _module
