"""Clearing up after a session: its processes, and then its folder.

Nothing here does that by itself, as a pid namespace and a tmpfs would. So init and the keeper both adopt
orphans, and whichever of them is left does it.
"""

import fcntl
import os

from capwrap.kernel import signals as signal

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_PAUSE = 0.02  # seconds; an orphan can arrive without a signal


def end_descendants() -> None:
    """For a subreaper with one thread and SIGCHLD blocked. Returns once it has no child left."""
    while True:
        # Only a child's pid is safe from reuse. Its own children come to this process when it dies.
        for pid in _children():
            os.kill(pid, signal.SIGKILL)
        try:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                signal.sigtimedwait({signal.SIGCHLD}, _PAUSE)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return


def _children() -> list[int]:
    try:
        with open(f"/proc/self/task/{os.getpid()}/children", "rb") as file:
            return [int(pid) for pid in file.read().split()]
    except FileNotFoundError:  # a kernel without CONFIG_PROC_CHILDREN
        return [int(name) for name in os.listdir("/proc") if name.isdecimal() and _is_child(name)]


def _is_child(name: str) -> bool:
    try:
        with open(f"/proc/{name}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[1]) == os.getpid()
    except (OSError, IndexError):
        return False


def claim(folder: str) -> int:
    """Make a session's folder, which is in use while the descriptor is open. Sweep away any that is not.

    One is left only if all of a session's processes were killed at once, as with their container.
    """
    above, _, name = folder.rpartition("/")
    os.makedirs(above, 0o700, exist_ok=True)
    common = os.open(above, _FOLDER)
    try:
        fcntl.flock(common, fcntl.LOCK_EX)
        others = os.listdir(common)
        os.mkdir(name, 0o700, dir_fd=common)
        fcntl.flock(own := os.open(name, _FOLDER, dir_fd=common), fcntl.LOCK_EX)
    finally:
        os.close(common)
    for other in others:
        if _is_abandoned(f"{above}/{other}"):
            remove(f"{above}/{other}")
    return own


def _is_abandoned(folder: str) -> bool:
    try:
        fd = os.open(folder, _FOLDER)
    except OSError:
        return False
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    finally:
        os.close(fd)
    return True


def remove(folder: str) -> None:
    """However deep it is, and whatever modes the agent left. Each inner folder is first moved to the top."""
    try:
        top = os.open(folder, _FOLDER)
    except OSError:
        return
    try:
        waiting = ["."]
        while waiting:
            waiting += _empty(top, name := waiting.pop())
            if name != ".":
                os.rmdir(name, dir_fd=top)
        os.rmdir(folder)
    except OSError:  # another process is at it too, or the next session's sweep will be
        pass
    finally:
        os.close(top)


def _empty(top: int, name: str) -> list[str]:
    """Returns the new names of the folders that were in it."""
    fd, moved = os.open(name, _FOLDER, dir_fd=top), []
    try:
        for entry in os.listdir(fd):
            try:
                os.unlink(entry, dir_fd=fd)
            except IsADirectoryError:
                inner = os.open(entry, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
                try:
                    os.chmod(f"/proc/self/fd/{inner}", 0o700)
                finally:
                    os.close(inner)
                moved.append(os.urandom(8).hex())
                os.rename(entry, moved[-1], src_dir_fd=fd, dst_dir_fd=top)
    finally:
        os.close(fd)
    return moved
