"""Keys for rows of numbers, and random normals that are functions of such keys."""

import numpy as np
from jaxtyping import Float, Num, UInt64
from scipy.special import ndtri

from gpjax_graph.typing import Host


def _mixed(bits: Host) -> Host:
    """SplitMix64's finaliser (Steele, Lea and Flood, 2014), which is one to one."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return bits ^ bits >> np.uint64(31)


def keys(rows: Num[Host, "n d"]) -> UInt64[Host, " n"]:
    found = np.zeros(len(rows), np.uint64)
    for column in rows.T:
        found = _mixed(found ^ (column + 0.0).astype(float).view(np.uint64))
    return found


def normals(rows: Num[Host, "n d"], seeds: Float[Host, " m"]) -> Float[Host, "n m"]:
    """Independent for each distinct row and seed, and the same in every call."""
    bits = _mixed(keys(rows)[:, None] ^ keys(seeds[:, None]))
    return ndtri(((bits >> np.uint64(12)) + 0.5) / 2**52)
