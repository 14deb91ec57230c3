"""seccomp user notification: a filter that makes chosen calls wait, and the listener that answers them."""

import fcntl
import os
import struct
from collections.abc import Iterable
from typing import NamedTuple

SECCOMP_IOCTL_NOTIF_RECV = 0xC0502100
SECCOMP_IOCTL_NOTIF_SEND = 0xC0182101
SECCOMP_IOCTL_NOTIF_SET_FLAGS = 0x40082104
SECCOMP_USER_NOTIF_FLAG_CONTINUE = 1
SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP = 1
SECCOMP_RET_USER_NOTIF = 0x7FC00000
SECCOMP_RET_ALLOW = 0x7FFF0000
BPF_LD_W_ABS, BPF_JEQ_K, BPF_RET_K = 0x20, 0x15, 0x06

_NUMBERS = {
    "x86_64": {"execve": 59, "execveat": 322},
    "aarch64": {"execve": 221, "execveat": 281},
}
_NOTIF = struct.Struct("QI4xi4x8x6Q")
_RESPONSE = struct.Struct("QqiI")
_INSTRUCTION = struct.Struct("HBBI")


class Notification(NamedTuple):
    id: int
    tid: int  # in the listener's own pid namespace
    number: int
    arguments: tuple[int, ...]


def number_of(name: str) -> int:
    return _NUMBERS[os.uname().machine][name]


def program(numbers: Iterable[int]) -> bytes:
    """A filter that notifies of these calls. The allow-list beside it deals with other architectures."""
    instructions = [(BPF_LD_W_ABS, 0, 0, 0)]  # seccomp_data.nr
    for number in numbers:
        instructions += [(BPF_JEQ_K, 0, 1, number), (BPF_RET_K, 0, 0, SECCOMP_RET_USER_NOTIF)]
    instructions.append((BPF_RET_K, 0, 0, SECCOMP_RET_ALLOW))
    return b"".join(_INSTRUCTION.pack(*each) for each in instructions)


class Listener:
    """Each method that takes a notification returns False if its thread has died meanwhile."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        try:  # from Linux 6.6, the two sides can take turns on one processor
            fcntl.ioctl(fd, SECCOMP_IOCTL_NOTIF_SET_FLAGS, SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
        except OSError:
            pass

    def receive(self) -> Notification | None:
        """None if the call was interrupted before it could be taken."""
        buffer = bytearray(_NOTIF.size)
        try:
            fcntl.ioctl(self.fd, SECCOMP_IOCTL_NOTIF_RECV, buffer)
        except (FileNotFoundError, InterruptedError):
            return None
        fields = _NOTIF.unpack(buffer)
        return Notification(fields[0], fields[1], fields[2], fields[3:])

    def let_through(self, notification: Notification) -> bool:
        """This approves nothing: the caller can still change whatever its arguments point to."""
        return self._send(notification, 0, SECCOMP_USER_NOTIF_FLAG_CONTINUE)

    def fail(self, notification: Notification, code: int) -> bool:
        return self._send(notification, -code, 0)

    def _send(self, notification: Notification, error: int, flags: int) -> bool:
        try:
            fcntl.ioctl(self.fd, SECCOMP_IOCTL_NOTIF_SEND, _RESPONSE.pack(notification.id, 0, error, flags))
        except FileNotFoundError:
            return False
        return True
