"""A process's own privileges, and what it gives away about itself."""

import errno
import posix

from capwrap.kernel.libc import buffer, call, peek, poke

MFD_CLOEXEC = 1
PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_NAME = 15
PR_CAPBSET_DROP = 24
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
PF_EXITING = 0x4
PF_FORKNOEXEC = 0x40
CAP_SETPCAP = 8
LINUX_CAPABILITY_VERSION_3 = 0x20080522
STAT_SIZE = 2048  # the 52 fields of /proc/PID/stat cannot fill this
_RT_SIGACTION = {"x86_64": 13, "aarch64": 134}
_ARG_START = 45  # counted in /proc/PID/stat from the field after the name; the three bounds that follow too


def prctl(option: int, value: object, on: str) -> None:
    call("prctl", option, value, 0, 0, 0, on=on)


def forbid_dumping() -> None:
    prctl(PR_SET_DUMPABLE, 0, "PR_SET_DUMPABLE")


def die_with_parent(signal: int) -> None:
    """Sound only where the parent has one thread: the kernel follows the thread that forked."""
    prctl(PR_SET_PDEATHSIG, signal, "PR_SET_PDEATHSIG")


def adopt_orphans() -> None:
    prctl(PR_SET_CHILD_SUBREAPER, 1, "PR_SET_CHILD_SUBREAPER")


def capabilities() -> bytes:
    """This thread's effective, permitted and inheritable sets: the low word of each, then the high."""
    sets = buffer(bytes(24))
    call("capget", _capability_header(), sets)
    return bytes(sets)


def set_capabilities(sets: bytes) -> None:
    """For this thread alone."""
    call("capset", _capability_header(), sets)


def _capability_header() -> object:
    return buffer(LINUX_CAPABILITY_VERSION_3.to_bytes(8, "little"))


def drop_privileges() -> None:
    """Give up every capability for good. Under no_new_privs, not even uid 0 gets one back from execve.

    The bounding set is emptied too, by a process that has the right to.
    """
    for capability in range(64 if int.from_bytes(capabilities()[:4], "little") >> CAP_SETPCAP & 1 else 0):
        try:
            prctl(PR_CAPBSET_DROP, capability, "PR_CAPBSET_DROP")
        except OSError as error:
            if error.errno == errno.EINVAL and capability > 0:
                break
            raise
    set_capabilities(bytes(24))
    prctl(PR_SET_NO_NEW_PRIVS, 1, "PR_SET_NO_NEW_PRIVS")


def forget_launch(title: str) -> None:
    """Overwrite the arguments and environment that this process started with, and show `title` instead."""
    arg_start, arg_end, env_start, env_end = _launch_bounds()
    poke(env_start, bytes(env_end - env_start))
    poke(arg_start, title.encode()[: arg_end - arg_start - 1].ljust(arg_end - arg_start, b"\0"))
    # The interpreter made one copy of each value. Shorter ones than two bytes are shared objects.
    for value in posix.environ.values():
        if len(value) > 1:
            poke(value, bytes(len(value)))
    posix.environ.clear()
    set_name(title)


def blot_arguments(texts: list[bytes]) -> None:
    """Overwrite each text wherever it stands in the arguments that /proc shows of this process."""
    start, end, _, _ = _launch_bounds()
    shown = peek(start, end - start)
    for text in texts:
        shown = shown.replace(text, b"*" * len(text))
    poke(start, shown)


def _launch_bounds() -> list[int]:
    return [int(field) for field in status("self")[_ARG_START : _ARG_START + 4]]


def status(task: int | str, proc: str = "/proc", dir_fd: int | None = None) -> list[bytes]:
    """The fields of a task's `stat` that follow its name: its state, parent, group and so on."""
    try:
        fd = posix.open(f"{proc}/{task}/stat", posix.O_RDONLY, dir_fd=dir_fd)
    except FileNotFoundError:
        return stat_fields(b"")
    try:
        return stat_fields(posix.read(fd, STAT_SIZE))
    finally:
        posix.close(fd)


def stat_fields(stat: bytes, most: int = -1) -> list[bytes]:
    """As `status`, of the file's content. Both raise ProcessLookupError if the task has gone."""
    if not (fields := stat.rpartition(b")")[2].split(None, most)):
        raise ProcessLookupError(errno.ESRCH, posix.strerror(errno.ESRCH))
    return fields


def threads(pid: int) -> list[int]:
    """No thread, if it has gone or /proc hides it."""
    try:
        return [int(name) for name in posix.listdir(f"/proc/{pid}/task")]
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []


def children(pid: int, thread: int = 0) -> list[int]:
    """Those of one thread, by default the first. It takes CONFIG_PROC_CHILDREN."""
    with open(f"/proc/{pid}/task/{thread or pid}/children", "rb", 0) as file:
        return [int(word) for word in file.readall().split()]


def set_name(name: str) -> None:
    prctl(PR_SET_NAME, name, "PR_SET_NAME")


def restore_libc_signals() -> None:
    """glibc's posix_spawn leaves its own two signals ignored, and its sigaction will not touch them."""
    for number in (32, 33):
        call("syscall", _RT_SIGACTION[posix.uname().machine], number, bytes(32), None, 8)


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
