"""A process's own privileges, and what it gives away about itself."""

import ctypes
import errno
import posix

from capwrap.kernel.libc import call

MFD_CLOEXEC = 1
PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_NAME = 15
PR_CAPBSET_DROP = 24
PR_SET_NO_NEW_PRIVS = 38
LINUX_CAPABILITY_VERSION_3 = 0x20080522
_ARG_START = 45  # counted in /proc/PID/stat from the field after the name; the three bounds that follow too


def prctl(option: int, value: object, on: str) -> None:
    call("prctl", option, value, 0, 0, 0, on=on)


def forbid_dumping() -> None:
    prctl(PR_SET_DUMPABLE, 0, "PR_SET_DUMPABLE")


def die_with_parent(signal: int) -> None:
    """Sound only where the parent has one thread: the kernel follows the thread that forked."""
    prctl(PR_SET_PDEATHSIG, signal, "PR_SET_PDEATHSIG")


def drop_privileges() -> None:
    """Give up every capability for good. With an empty bounding set, not even uid 0 gets one from execve."""
    for capability in range(64):
        try:
            prctl(PR_CAPBSET_DROP, capability, "PR_CAPBSET_DROP")
        except OSError as error:
            if error.errno == errno.EINVAL and capability > 0:
                break
            raise
    header = ctypes.create_string_buffer(LINUX_CAPABILITY_VERSION_3.to_bytes(4, "little"), 8)
    call("capset", header, bytes(24))
    prctl(PR_SET_NO_NEW_PRIVS, 1, "PR_SET_NO_NEW_PRIVS")


def forget_launch(title: str) -> None:
    """Overwrite the arguments and environment that this process started with, and show `title` instead."""
    with open("/proc/self/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    arg_start, arg_end, env_start, env_end = map(int, fields[_ARG_START : _ARG_START + 4])
    ctypes.memset(env_start, 0, env_end - env_start)
    ctypes.memset(arg_start, 0, arg_end - arg_start)
    ctypes.memmove(arg_start, title.encode(), min(len(title), arg_end - arg_start - 1))
    # The interpreter made one copy of each value. Shorter ones than two bytes are shared objects.
    for value in posix.environ.values():
        if len(value) > 1:
            ctypes.memset(ctypes.c_char_p(value), 0, len(value))
    posix.environ.clear()
    set_name(title)


def set_name(name: str) -> None:
    prctl(PR_SET_NAME, name, "PR_SET_NAME")


def pidfd_open(pid: int) -> int:
    """A Python that was built against old headers, such as conda's, lacks this and `memfd_create`."""
    return call("pidfd_open", pid, 0)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    call("pidfd_send_signal", pidfd, number, None, 0)


def pidfd_getfd(pidfd: int, fd: int) -> int:
    return call("pidfd_getfd", pidfd, fd, 0)


def memfd_create(name: str) -> int:
    return call("memfd_create", name, MFD_CLOEXEC)


def close_all_but(keep: list[int]) -> None:
    """Not os.closerange, which tries each number in turn if Python was built against an older libc."""
    low = 0
    for fd in sorted(keep):
        if low < fd:
            call("close_range", low, fd - 1, 0)
        low = fd + 1
    call("close_range", low, 0xFFFFFFFF, 0)
