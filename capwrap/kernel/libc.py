"""Calls into libc, with failures turned into an OSError that names the act and its object.

This builds on `_ctypes`, since the `ctypes` package sets up dozens of types that no launch uses.
"""

import _ctypes
import _struct as struct
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

ENCODING = sys.getfilesystemencoding()
_c: "Any" = _ctypes
_WORDS = 7  # the most that any call takes: a system call's number, and six arguments
_UNUSED = [(None,) * (_WORDS - given) for given in range(_WORDS + 1)]
_Byte, _Int, _Word = (type("_Plain", (_c._SimpleCData,), {"_type_": code}) for code in "ciP")
_LIBC = type("_Library", (), {"_handle": _c.dlopen(None, os.RTLD_LOCAL)})
# On both supported architectures, a function ignores the arguments beyond its own.
_Function = type(
    "_Function",
    (_c.CFuncPtr,),
    {
        "_argtypes_": (_Word,) * _WORDS,
        "_restype_": _Int,
        "_flags_": _c.FUNCFLAG_CDECL | _c.FUNCFLAG_USE_ERRNO,
    },
)
_syscall, _memmove = _Function(("syscall", _LIBC)), _Function(("memmove", _LIBC))
_functions: "dict[str, Any]" = {}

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
    "kcmp": 272 if os.uname().machine == "aarch64" else 312,
    "seccomp": 277 if os.uname().machine == "aarch64" else 317,
}


def call(name: str, *arguments: object, on: str = "") -> int:
    """Call `name`. Integers are passed at full width, and text as a file name's bytes."""
    values = [
        each.encode(ENCODING, "surrogateescape") if isinstance(each, str) else each for each in arguments
    ]
    if number := _NUMBERS.get(name):
        result: int = _syscall(number, *values, *_UNUSED[len(values) + 1])
    else:
        function = _functions.get(name) or _functions.setdefault(name, _Function((name, _LIBC)))
        result = function(*values, *_UNUSED[len(values)])
    if result == -1:
        raise _failure(name, on)
    return result


def system_call(name: str) -> "Callable[..., int]":
    """`call` for what a launch does by the hundred. It takes `on` first, and text only as bytes."""
    number = _NUMBERS[name]

    def make(on: str, a: object, b: object, c: object, d: object = None, e: object = None) -> int:
        result: int = _syscall(number, a, b, c, d, e, None)
        if result == -1:
            raise _failure(name, on)
        return result

    return make


def _failure(name: str, on: str) -> OSError:
    code = _c.get_errno()
    return OSError(code, f"{name}{' ' if on else ''}{on}: {os.strerror(code)}")


def buffer(content: bytes) -> "Any":
    """Memory that a call may write, or that a struct points to. `bytes` reads it."""
    array: Any = _Byte * len(content)  # type: ignore[operator]
    return array.from_buffer_copy(content)


def address(memory: object) -> int:
    """Of a `buffer`."""
    return int(_c.addressof(memory))


def peek(start: int, size: int) -> bytes:
    """Read this process's own memory."""
    _memmove(copy := buffer(bytes(size)), start, size, *_UNUSED[3])
    return bytes(copy)


def poke(start: int | bytes, content: bytes) -> None:
    """Write this process's own memory, at an address or in the place of a bytes object's content."""
    _memmove(start, content, len(content), *_UNUSED[3])


def words(*values: int) -> bytes:
    """A C struct of 64-bit fields. Both supported architectures are little-endian."""
    return struct.pack("Q" * len(values), *values)
