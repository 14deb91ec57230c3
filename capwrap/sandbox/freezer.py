"""Holding every process of a sandbox still while its mounts are rearranged. Init does this for the keeper.

SIGSTOP to -1 takes in a child that is being forked, which no walk of /proc can.
"""

import os
import time

from capwrap.authority.errors import CapwrapError
from capwrap.authority.hints import NamedTuple
from capwrap.kernel import signals as signal
from capwrap.kernel.libc import call
from capwrap.kernel.process import status, threads

_STILL = "TtZX"
_PATIENCE = 5.0  # seconds


class _Task(NamedTuple):
    state: str
    parent: int
    group: int


class Freezer:
    def __init__(self) -> None:
        self._stopped_before: set[int] | None = None  # these are not continued
        self._stopped: set[int] = set()

    def freeze(self) -> None:
        """Return once no thread can run an instruction of its own."""
        if self._stopped_before is None:
            tasks = _processes()
            self._stopped_before = {pid for pid, task in tasks.items() if task.state == "T"}
            # A shell with job control would take its job's stop for a Ctrl-Z, so it stops first.
            shells = {
                task.parent
                for task in tasks.values()
                if task.parent in tasks and task.group != tasks[task.parent].group
            }
            for pid in sorted(shells, key=lambda pid: _depth(pid, tasks)):
                _signal(pid, signal.SIGSTOP)
                _settle([pid])
        _signal(-1, signal.SIGSTOP)
        self._stopped = _settle(None)

    def thaw(self) -> bool:
        """Whether all had stayed still. A process can arrange to be sent SIGCONT."""
        tasks = _processes()
        held = all(tasks[pid].state in _STILL for pid in self._stopped & tasks.keys())
        for pid in sorted(tasks.keys() - (self._stopped_before or ()), key=lambda pid: -_depth(pid, tasks)):
            _signal(pid, signal.SIGCONT)
        self._stopped_before = None
        return held


def _settle(pids: list[int] | None) -> set[int]:
    """Wait for the processes, or for all, and return those that have stopped.

    A thread that waits in the kernel, as in vfork, does not stop. Its own signal meets it on the way out.
    """
    told: set[int] = set()
    deadline = time.monotonic() + _PATIENCE
    while True:
        running, stopped = 0, set()
        for pid in pids or _pids():
            for tid in threads(pid):
                state = task.state if (task := _task(f"{pid}/task/{tid}")) else "X"
                stopped |= {pid} if (state, tid) == ("T", pid) else set()
                if state not in _STILL and (state == "R" or tid not in told):
                    running = pid
                    told.add(tid)
                    _stop_thread(pid, tid)
        if not running:
            return stopped
        if time.monotonic() > deadline:
            raise CapwrapError(f"process {running} would not stop for a change of its authority")
        time.sleep(0.0001)


def _stop_thread(pid: int, tid: int) -> None:
    try:
        call("tgkill", pid, tid, signal.SIGSTOP)
    except ProcessLookupError:
        pass


def _signal(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        pass


def _pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal() and name != "1"]


def _processes() -> dict[int, _Task]:
    return {pid: task for pid in _pids() if (task := _task(str(pid)))}


def _task(name: str) -> _Task | None:
    try:
        state, parent, group = status(name)[:3]
    except ProcessLookupError:
        return None
    return _Task(chr(state[0]), int(parent), int(group))


def _depth(pid: int, tasks: dict[int, _Task]) -> int:
    depth = 0
    while pid in tasks and depth <= len(tasks):
        pid, depth = tasks[pid].parent, depth + 1
    return depth
