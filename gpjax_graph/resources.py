"""The memory budget, and progress bars for long work."""

import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil
from tqdm import tqdm

_SHARE_OF_MACHINE = 0.75
_TICK = 1.0  # seconds
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class TooLargeError(ValueError, MemoryError):
    """The work would not fit in memory. Raised before that memory is taken."""


def memory_budget() -> float:
    """Bytes that one piece of work may take.

    This follows installed, not free, memory, so that the choice of method does not
    depend on what else is running.
    """
    if gigabytes := os.environ.get("GPJAX_GRAPH_MEMORY_GB"):
        return float(gigabytes) * 1e9
    return _SHARE_OF_MACHINE * min(psutil.virtual_memory().total, *_limits())


def _limits() -> Iterator[float]:
    """Of ``ulimit -v``, Slurm, and the control groups of containers and systemd."""
    yield _address_space()
    if megabytes := int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or (
        int(os.environ.get("SLURM_MEM_PER_CPU", 0))
        * int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    ):
        yield megabytes * 2.0**20
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):  # versions 2 and 1
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            group = Path(name.lstrip("/"))
            for folder in group, *group.parents:
                path = _CGROUP_ROOT / controllers / folder / file
                if os.access(path, os.R_OK) and (text := path.read_text()) != "max\n":
                    yield float(text)


def _address_space() -> float:
    if not hasattr(psutil, "RLIMIT_AS"):
        return float("inf")
    cap = psutil.Process().rlimit(psutil.RLIMIT_AS)[0]
    return float("inf" if cap == psutil.RLIM_INFINITY else cap)


def require_memory(size: int | float, work: str, remedy: str) -> None:
    if size < 1e6:
        return
    unmapped = max(_address_space() - psutil.Process().memory_info().vms, 0)
    if size > (budget := min(memory_budget(), _SHARE_OF_MACHINE * unmapped)):
        raise TooLargeError(
            f"{work} would take about {_gigabytes(size)} of memory, and the limit "
            f"here is {_gigabytes(budget)}. {remedy}"
        )


def require_draws(size: int, count: int, copies: int = 5) -> None:
    work = f"{count:,} samples on {size:,} vertices"
    require_memory(8.0 * copies * size * count, work, "Draw fewer at a time.")


def _gigabytes(size: int | float) -> str:
    return f"{size / 1e9:,.0f} GB" if size >= 1e10 else f"{size / 1e9:.2g} GB"


class _Bar(tqdm):
    """Its clock runs also within one long step."""

    def __init__(self, **options: object) -> None:
        self._closed = threading.Event()
        super().__init__(miniters=0, **options)
        if not self.disable:
            threading.Thread(target=self._tick, daemon=True).start()

    def _tick(self) -> None:
        while not self._closed.wait(_TICK):
            with self.get_lock():
                self.update(0)

    def close(self) -> None:
        self._closed.set()
        with self.get_lock():
            super().close()


def progress(description: str, delay: int = 1, **options: object) -> tqdm:
    """A bar that shows after ``delay`` seconds, only on a terminal or in a notebook."""
    shown: dict[str, object] = {"disable": None}
    if type(sys.stderr).__module__.startswith(("ipykernel", "marimo")):
        shown = {"disable": False, "position": 0}  # a cell cannot move its cursor up
    return _Bar(desc=description, leave=False, delay=delay, **shown, **options)


def waiting(description: str) -> tqdm:
    """For work whose steps cannot be counted."""
    return progress(description, 3, bar_format="{desc} [{elapsed}]")
