"""Calls into libc, with failures turned into an OSError that names the act and its object."""

import ctypes
import os
import struct
import sys

_libc = ctypes.CDLL(None, use_errno=True)
_long, _ENCODING = ctypes.c_long, sys.getfilesystemencoding()

# From 424 on, every architecture uses the same numbers. Older C libraries have no wrapper for these.
_NUMBERS = {
    "pidfd_send_signal": 424,
    "open_tree": 428,
    "move_mount": 429,
    "fsopen": 430,
    "fsconfig": 431,
    "fsmount": 432,
    "pidfd_open": 434,
    "close_range": 436,
    "openat2": 437,
    "pidfd_getfd": 438,
    "mount_setattr": 442,
    "landlock_create_ruleset": 444,
    "landlock_add_rule": 445,
    "landlock_restrict_self": 446,
    "tgkill": 131 if os.uname().machine == "aarch64" else 234,
    "seccomp": 277 if os.uname().machine == "aarch64" else 317,
}


def call(name: str, *arguments: object, on: str = "") -> int:
    """Call `name`. Integers are passed at full width, and text as a file name's bytes."""
    values = [
        _long(value)
        if isinstance(value, int)
        else value.encode(_ENCODING, "surrogateescape")
        if isinstance(value, str)
        else value
        for value in arguments
    ]
    if name in _NUMBERS:
        result: int = _libc.syscall(_long(_NUMBERS[name]), *values)
    else:
        result = getattr(_libc, name)(*values)
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}{' ' if on else ''}{on}: {os.strerror(code)}")
    return result


def words(*values: int) -> bytes:
    """A C struct of 64-bit fields. Both supported architectures are little-endian."""
    return struct.pack("Q" * len(values), *values)
