"""Immutable pytrees for inner loops."""

import dataclasses
from typing import dataclass_transform

import equinox as eqx
import jax


@dataclass_transform(field_specifiers=(eqx.field,), frozen_default=True)
class Record:
    """Like ``eqx.Module``, whose method calls would take most of a small fit's time."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False)(cls)
        jax.tree_util.register_dataclass(cls)
