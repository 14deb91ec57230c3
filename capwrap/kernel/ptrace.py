"""Holding a thread across one execve. A tracee belongs to the thread that seized it."""

import ctypes
import os
import struct

from capwrap.kernel.libc import call

PTRACE_POKETEXT = 4
PTRACE_DETACH = 17
PTRACE_SEIZE = 0x4206
PTRACE_INTERRUPT = 0x4207
PTRACE_GET_SYSCALL_INFO = 0x420E
PTRACE_O_TRACEEXEC = 0x10
PTRACE_O_EXITKILL = 0x100000
PTRACE_EVENT_EXEC = 4
AUDIT_ARCH_X86_64 = 0xC000003E
AUDIT_ARCH_AARCH64 = 0xC00000B7
_WNOTHREAD = 0x20000000
_WALL = 0x40000000
_STOPPED = 0x7F

Stop = tuple[int, int, int]
RUNNING: Stop = (0, 0, 0)

_SYSCALL_INFO = struct.Struct("4xIQQ")
_ROOM = 1024  # below the stack pointer, for last words
# Every exec makes three of these requests, so they go without the conversions that `call` makes.
_ptrace = ctypes.CDLL(None, use_errno=True).ptrace
_OPTIONS = ctypes.c_void_p(PTRACE_O_TRACEEXEC | PTRACE_O_EXITKILL)


def seize(tid: int) -> None:
    """Trace the thread until its next stop, which comes before it runs any more code of its own."""
    if _ptrace(PTRACE_SEIZE, tid, None, _OPTIONS):
        raise _failure("PTRACE_SEIZE")
    if _ptrace(PTRACE_INTERRUPT, tid, None, None):
        raise _failure("PTRACE_INTERRUPT")


def await_stop(options: int = 0) -> Stop | None:
    """The pid, event and signal of the stop of this thread's one tracee; None if it has died instead.

    A thread that calls execve takes over its process's pid, so the one that was seized cannot be waited for.
    With WNOHANG the answer may be RUNNING.
    """
    try:
        pid, status = os.waitpid(-1, _WALL | _WNOTHREAD | options)
    except ChildProcessError:
        return None
    if not pid:
        return RUNNING
    return (pid, status >> 16, status >> 8 & 0xFF) if status & 0xFF == _STOPPED else None


def detach(pid: int, signal: int = 0) -> None:
    if _ptrace(PTRACE_DETACH, pid, None, ctypes.c_void_p(signal) if signal else None):
        raise _failure("PTRACE_DETACH")


def replace_with_exit(pid: int, message: bytes, status: int) -> None:
    """At an exec stop, overwrite the new image's entry point, so that it only writes to stderr and exits."""
    buffer = ctypes.create_string_buffer(_SYSCALL_INFO.size)
    call("ptrace", PTRACE_GET_SYSCALL_INFO, pid, len(buffer), buffer, on="PTRACE_GET_SYSCALL_INFO")
    architecture, entry, stack = _SYSCALL_INFO.unpack(buffer)
    message = message[:_ROOM]
    _poke(pid, stack - _ROOM, message)
    _poke(pid, entry, last_code(architecture, len(message), status))


def last_code(architecture: int, length: int, status: int) -> bytes:
    """Machine code for write(2, sp - _ROOM, length) and exit_group(status)."""
    if architecture == AUDIT_ARCH_X86_64:
        instructions = [
            b"\xbf" + struct.pack("i", 2),  # mov edi
            b"\x48\x8d\xb4\x24" + struct.pack("i", -_ROOM),  # lea rsi, [rsp + ...]
            b"\xba" + struct.pack("i", length),  # mov edx
            b"\xb8" + struct.pack("i", 1) + b"\x0f\x05",  # mov eax; syscall
            b"\xbf" + struct.pack("i", status),
            b"\xb8" + struct.pack("i", 231) + b"\x0f\x05",
            b"\x0f\x0b",  # ud2, since a filter of the process's own can make exit_group return
        ]
        return b"".join(instructions)
    if architecture == AUDIT_ARCH_AARCH64:
        mov, svc, sub_x1_sp, udf = 0xD2800000, 0xD4000001, 0xD10003E1, 0
        write = mov | 2 << 5, sub_x1_sp | _ROOM << 10, mov | length << 5 | 2, mov | 64 << 5 | 8, svc
        return struct.pack("9I", *write, mov | status << 5, mov | 94 << 5 | 8, svc, udf)
    raise OSError("the program is for another architecture")


def _failure(request: str) -> OSError:
    code = ctypes.get_errno()
    return OSError(code, f"ptrace {request}: {os.strerror(code)}")


def _poke(pid: int, address: int, data: bytes) -> None:
    for at in range(0, len(data), 8):
        word = int.from_bytes(data[at : at + 8], "little")
        call("ptrace", PTRACE_POKETEXT, pid, address + at, word, on="PTRACE_POKETEXT")
