"""Settings of the whole process that hold only while our work runs in it."""

import ctypes
import os
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # the numbers of two options of glibc's mallopt


def _shared(setting: Callable[[], Any]) -> Callable[[], Any]:
    """A context that the first thread to enter sets up, and the last to leave undoes."""
    lock, stack, users = threading.Lock(), ExitStack(), 0

    @contextmanager
    def use() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                stack.enter_context(setting())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    stack.close()

    return use


_controller = cache(ThreadpoolController)


@_shared
def single_blas() -> Any:
    """Our own threads fill the cores already."""
    return _controller().limit(limits=1, user_api="blas")


@_shared
@contextmanager
def reused_memory() -> Iterator[None]:
    """Let glibc reuse the memory of one block for the next, as it does by default.

    Dask starts its workers with MALLOC_TRIM_THRESHOLD_. Every large array then comes fresh from the kernel, which
    takes longer than filling it.
    """
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not trim.isdigit() or "MALLOC_MMAP_THRESHOLD_" in os.environ or platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, 32 << 20)  # the highest values that glibc would settle on by itself
    mallopt(_TRIM_THRESHOLD, 64 << 20)
    try:
        yield
    finally:
        mallopt(_MMAP_THRESHOLD, 128 << 10)
        mallopt(_TRIM_THRESHOLD, int(trim))
