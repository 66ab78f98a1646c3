"""The memory budget, and progress bars for long work."""

import os
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

_SHARE_OF_MACHINE = 0.75
_CONTAINER_LIMITS = (
    "/sys/fs/cgroup/memory.max",
    "/sys/fs/cgroup/memory/memory.limit_in_bytes",
)


class TooLargeError(ValueError, MemoryError):
    """The work would not fit in memory. Raised before that memory is taken."""


def memory_budget() -> float:
    """Bytes that one piece of work may take.

    This follows installed, not free, memory, so that the choice of method does not
    depend on what else is running.
    """
    if gigabytes := os.environ.get("GPJAX_GRAPH_MEMORY_GB"):
        return float(gigabytes) * 1e9
    limits = [psutil.virtual_memory().total]
    for path in map(Path, _CONTAINER_LIMITS):
        if path.exists() and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            limits.append(max(cap - process.memory_info().vms, 0))
    return _SHARE_OF_MACHINE * min(limits)


def require_memory(size: int | float, work: str, remedy: str) -> None:
    if size > 1e6 and size > (budget := memory_budget()):
        raise TooLargeError(
            f"{work} would take about {_gigabytes(size)} of memory, and the limit "
            f"here is {_gigabytes(budget)}. {remedy}"
        )


def _gigabytes(size: int | float) -> str:
    return f"{size / 1e9:,.0f} GB" if size >= 1e10 else f"{size / 1e9:.2g} GB"


def progress(description: str, delay: int = 1, **options: Any) -> tqdm:
    """A bar that shows after ``delay`` seconds, only on a terminal."""
    return tqdm(desc=description, disable=None, leave=False, delay=delay, **options)
