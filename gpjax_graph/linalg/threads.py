"""BLAS on one thread for work that is made of many small calls.

Idle BLAS threads spin, and each call waits for all of them. That gains nothing on small
matrices, and is many times slower when other programs want the same cores.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

from gpjax_graph.typing import Host

_WORTH_THREADS = 1e8  # operations in one call


@functools.cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class _Limit:
    """The setting is the whole process's, so its users are counted."""

    def __init__(self) -> None:
        self._lock, self._small, self._large = threading.Lock(), 0, 0
        self._restore: contextlib.ExitStack | None = None

    def _count(self, small: int, large: int) -> None:
        with self._lock:
            self._small, self._large = self._small + small, self._large + large
            wanted = self._small > 0 and not self._large
            if wanted and not self._restore:
                self._restore = contextlib.ExitStack()
                self._restore.enter_context(_libraries().limit(limits=1))
            elif self._restore and not wanted:
                self._restore.close()
                self._restore = None

    @contextlib.contextmanager
    def held(self, small: int, large: int) -> Iterator[None]:
        self._count(small, large)
        try:
            yield
        finally:
            self._count(-small, -large)


_limit = _Limit()


def one_thread(wanted: bool = True) -> contextlib._GeneratorContextManager[None]:
    """Also a decorator."""
    return _limit.held(int(wanted), 0)


def threads_for(operations: float) -> contextlib.AbstractContextManager[None]:
    """Lifts the limit around a call that is large enough."""
    if operations > _WORTH_THREADS:
        return _limit.held(0, 1)
    return contextlib.nullcontext()


def product(left: Host, right: Host) -> Host:
    """``left @ right``, for matrices or stacks of them."""
    each = 8.0 if left.dtype.kind == "c" else 2.0
    with threads_for(each * left.shape[-2] * left.shape[-1] * right.shape[-1]):
        return left @ right
