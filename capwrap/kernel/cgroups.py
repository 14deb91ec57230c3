"""A memory limit, as a cgroup beneath one that has been delegated to this user. Versions 1 and 2."""

import errno
import os

from capwrap.kernel.process import children

_PREFIX = "capwrap-"


class MemoryGroup:
    def __init__(self, size: int, base: str | None = None) -> None:
        """`base` is the folder of a delegated cgroup; by default, the caller's own. Raises OSError."""
        base = base or _own_folder()
        is_unified = os.path.exists(f"{base}/cgroup.controllers")
        if is_unified:
            _hand_memory_down(base)
        _sweep(base)
        self.folder = f"{base}/{_PREFIX}{os.getpid()}-{os.urandom(4).hex()}"
        os.mkdir(self.folder)
        limit, swap = (
            ("memory.max", "memory.swap.max")
            if is_unified
            else ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes")
        )
        self._events = f"{self.folder}/{'memory.events' if is_unified else 'memory.oom_control'}"
        try:
            _write(f"{self.folder}/{limit}", size)
            if os.path.exists(f"{self.folder}/{swap}"):
                _write(f"{self.folder}/{swap}", 0 if is_unified else size)
        except OSError:
            self.remove()
            raise

    def add(self, pid: int) -> None:
        _write(f"{self.folder}/cgroup.procs", pid)

    def kills(self) -> int:
        """How many processes the kernel has ended to keep the limit."""
        return next(
            (
                int(line.split()[1])
                for line in _read(self._events).splitlines()
                if line.startswith("oom_kill ")
            ),
            0,
        )

    def remove(self) -> None:
        try:
            os.rmdir(self.folder)
        except OSError:  # the next launch sweeps it
            pass


def _own_folder() -> str:
    rows = [line.split(":", 2) for line in _read("/proc/self/cgroup").splitlines()]
    for _, controllers, path in rows:
        if "memory" in controllers.split(","):
            return f"/sys/fs/cgroup/memory{path}"
    return "/sys/fs/cgroup" + next((path for _, controllers, path in rows if not controllers), "/")


def _hand_memory_down(base: str) -> None:
    """A cgroup with processes cannot give its children a controller, so this launch's move aside."""
    if "memory" in _read(f"{base}/cgroup.subtree_control").split():
        return
    family = [os.getpid()]
    for pid in family:
        family += children(pid)
    members = [int(word) for word in _read(f"{base}/cgroup.procs").split()]
    if members and set(members) <= set(family):
        os.makedirs(f"{base}/supervisor", exist_ok=True)
        for pid in members:
            _write(f"{base}/supervisor/cgroup.procs", pid)
    _write(f"{base}/cgroup.subtree_control", "+memory")


def _sweep(base: str) -> None:
    """A supervisor that was killed leaves an empty group."""
    for name in os.listdir(base):
        if name.startswith(_PREFIX) and not os.path.exists(f"/proc/{name.split('-')[1]}"):
            try:
                os.rmdir(f"{base}/{name}")
            except OSError:
                continue


def _read(path: str) -> str:
    with open(path) as file:
        return file.read()


def _write(path: str, value: object) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    except OSError as error:
        raise OSError(error.errno or errno.EIO, error.strerror, path) from None
    finally:
        os.close(fd)
