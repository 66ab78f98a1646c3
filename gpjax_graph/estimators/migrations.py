"""Brings the state of a pickled estimator up to date."""

from typing import TypeAlias

import numpy as np

from gpjax_graph.estimators.features import NO_COVARIATES
from gpjax_graph.estimators.fitting import Design
from gpjax_graph.typing import Array, Given

State: TypeAlias = dict[str, Given[Array]]


def upgraded(state: State) -> State:
    """Version 1 had Gaussian noise, and at most one group of features."""
    if "_fitted" not in state or "_design" in state:
        return state
    fitted, width = state["_fitted"], state["_features"].shape[1]
    values = {name.replace("_", " "): x for name, x in fitted.values.items()}
    classes = len(state.get("classes_", ()))
    return state | {
        "_fitted": fitted._replace(values=values),
        "_design": Design({"feature": width} if width else {}),
        "_covariates": NO_COVARIATES,
        "_rows": np.arange(len(state["_positions"])),
        "_offsets": np.zeros(classes),
        "_weight": 1.0,
        "_exposed": False,
        "_widest": None,
        "kernel_": "matern",
        "n_iter_": fitted.evaluations,
    }
