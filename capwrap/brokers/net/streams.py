"""A two-way stream of bytes, and its plain form over a blocking socket.

One thread may receive while another sends. Time limits are arguments, kept by poll, because a socket's own
timeout would apply to both threads and would stop `splice` from blocking.
"""

import select
import socket
import time
from typing import Protocol

CHUNK = 256 * 1024
_LINGER_TIME = 2.0
_ABANDONED_TIME = 5.0


class Stream(Protocol):
    def receive(self, timeout: float | None = None) -> bytes:
        """Some bytes, or none at the end of the stream. Raises TimeoutError."""

    def send(self, data: bytes) -> None: ...

    def finish(self) -> None:
        """Say that nothing more will be sent."""

    def unread(self, data: bytes) -> None:
        """Put bytes back, for the next `receive`."""


class SocketStream:
    """With `on_behalf_of`, a silent wait is given up soon after that socket's peer has hung up."""

    def __init__(self, sock: socket.socket, on_behalf_of: socket.socket | None = None) -> None:
        sock.setblocking(True)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket = sock
        self.on_behalf_of = on_behalf_of
        self._unread = b""

    def receive(self, timeout: float | None = None) -> bytes:
        if self._unread:
            data, self._unread = self._unread, b""
            return data
        if timeout is not None or self.on_behalf_of is not None:
            self._wait(timeout)
        return self.socket.recv(CHUNK)

    def send(self, data: bytes) -> None:
        self.socket.sendall(data, socket.MSG_NOSIGNAL)

    def finish(self) -> None:
        try:
            self.socket.shutdown(socket.SHUT_WR)
        except OSError:
            pass  # the peer has gone, so it needs no telling

    def unread(self, data: bytes) -> None:
        self._unread = data + self._unread

    def has_unread(self) -> bool:
        return bool(self._unread)

    def linger(self) -> None:
        """Discard what the peer is still sending. Closing on unread bytes would reset away our last words."""
        self.finish()
        deadline = time.monotonic() + _LINGER_TIME
        try:
            while (left := deadline - time.monotonic()) > 0 and self.receive(left):
                pass
        except OSError:
            pass

    def _wait(self, timeout: float | None) -> None:
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        if self.on_behalf_of is not None:
            poller.register(self.on_behalf_of, select.POLLRDHUP)
        ready = dict(poller.poll(None if timeout is None else max(timeout, 0) * 1000))
        if not ready:
            raise TimeoutError
        if self.socket.fileno() not in ready and not readable([self.socket], _ABANDONED_TIME):
            raise Abandoned


class Abandoned(Exception):
    """The agent hung up while waiting for an upstream."""


def readable(sockets: list[socket.socket], timeout: float | None) -> list[socket.socket]:
    poller = select.poll()
    for sock in sockets:
        poller.register(sock, select.POLLIN)
    ready = dict(poller.poll(None if timeout is None else timeout * 1000))
    return [sock for sock in sockets if sock.fileno() in ready]
