"""One call to a supervisor, from an operator or from inside a session."""

import _socket
import os
import signal
from collections.abc import Callable, Sequence

from capwrap.authority.errors import CapwrapError, error_for
from capwrap.authority.hints import Any
from capwrap.authority.resources import CONTROL_SOCKET
from capwrap.wire import addresses, messages
from capwrap.wire.channel import Channel

Reply = dict[str, Any]


class SessionGone(CapwrapError):
    """The session ended before it could answer."""


class Suspended(CapwrapError):
    """The session is stopped, as by Ctrl-Z, and could answer only by being resumed."""


def as_agent() -> Channel:
    return Channel(_dial(CONTROL_SOCKET).detach(), messages.AGENT, messages.SUPERVISOR)


def as_operator(address: str, resume: bool = True) -> Channel:
    """A supervisor stops when its command does, as on Ctrl-Z. That must not put it beyond the operator."""
    sock = _dial(f"\0{address}")
    pid, uid = addresses.peer(sock)
    if uid != os.geteuid():
        sock.close()
        raise SessionGone("the session has ended, and another user listens in its place")
    if _is_stopped(pid):
        if not resume:
            sock.close()
            raise Suspended("the session is suspended")
        try:
            os.kill(pid, signal.SIGCONT)
        except ProcessLookupError:
            pass
    return Channel(sock.detach(), messages.OPERATOR, messages.SUPERVISOR)


def operate(address: str, kind: str, resume: bool = True, **body: Any) -> Reply:
    channel = as_operator(address, resume)
    try:
        return exchange(channel, kind, body)[0]
    finally:
        channel.close()


def exchange(
    channel: Channel,
    kind: str,
    body: Reply,
    fds: Sequence[int] = (),
    meanwhile: Callable[[Reply], None] | None = None,
) -> tuple[Reply, list[int]]:
    channel.send(kind, body, fds)
    return await_reply(channel, meanwhile)


def await_reply(
    channel: Channel, meanwhile: Callable[[Reply], None] | None = None
) -> tuple[Reply, list[int]]:
    while message := channel.receive():
        kind, body, fds = message
        if kind == "error":
            raise error_for(body["exit_code"], body["message"])
        if kind == "reply":
            return body, fds
        if meanwhile:
            meanwhile(body)
    raise SessionGone("the session has ended")


def _dial(name: str) -> _socket.socket:
    sock = _socket.socket(_socket.AF_UNIX)
    try:
        sock.connect(name)
    except OSError:
        sock.close()
        raise SessionGone("the session has ended") from None
    return sock


def _is_stopped(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as status:
            return status.read().rpartition(b") ")[2].startswith(b"T")
    except OSError:
        return False
