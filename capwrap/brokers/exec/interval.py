"""The time between letting an execve go on and its stop, in which the kernel loads the program.

The broker gets ready meanwhile. Waking it would hold the program up, so it then stays awake for a moment,
unless that would take a processor from other work.
"""

import os
import time
from collections.abc import Callable, Iterable
from functools import lru_cache

from capwrap.kernel import ptrace

_AWAKE_NS = 300_000  # a small program loads in less
_LOOK_AGAIN_NS = 20_000_000


def await_stop(chores: Iterable[Callable[[], object]]) -> ptrace.Stop | None:
    """As `ptrace.await_stop`. Chores may be left undone: an execve that fails stops almost at once."""
    now = time.monotonic_ns()
    deadline = now + _AWAKE_NS if _had_spare_processor(now // _LOOK_AGAIN_NS) else 0
    for chore in chores:
        if (stop := ptrace.await_stop(os.WNOHANG)) != ptrace.RUNNING:
            return stop
        chore()
    while time.monotonic_ns() < deadline:
        if (stop := ptrace.await_stop(os.WNOHANG)) != ptrace.RUNNING:
            return stop
    return ptrace.await_stop()


@lru_cache(maxsize=1)
def _had_spare_processor(period: int) -> bool:
    return has_spare_processor()


def has_spare_processor() -> bool:
    """Whether every thread that is ready to run, this one included, can have a processor of its own."""
    try:
        fd = os.open("/proc/loadavg", os.O_RDONLY)
        try:
            running = int(os.read(fd, 128).split()[3].partition(b"/")[0])
        finally:
            os.close(fd)
    except (OSError, IndexError, ValueError):  # a container may mask the file
        return False
    return running <= len(os.sched_getaffinity(0))
