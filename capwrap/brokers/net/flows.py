"""Open connections, and how another thread cuts one.

A flow owns every socket of one connection from the agent. Cutting shuts them down, which wakes whichever
thread is blocked on them and makes every later send fail. Only the flow's own thread closes them, under the
same lock, so a cut can never land on a descriptor number that has been reused.

A flow states its claim before it asks the mediator. A revocation therefore either comes first, and the
mediator refuses, or comes second, and finds the claim.
"""

import socket
import struct
import threading
from typing import NamedTuple

from capwrap.brokers.net.contract import Authority, Use

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Claim(NamedTuple):
    """What a flow rests on. An inspected flow has none between requests, since the next one is judged."""

    resource: str
    use: Use

    def stands(self, authority: Authority) -> bool:
        if not self.use.requests and authority.mode(self.resource) == "inspect":
            return False  # a tunnel would carry requests past the rule or credential that now applies
        return authority.still_allows(self.use)


class Flow:
    def __init__(self, client: socket.socket) -> None:
        self.client = client
        self.claim: Claim | None = None
        self._sockets = [client]
        self._is_cut = False
        self._lock = threading.Lock()

    def own(self, sock: socket.socket) -> socket.socket:
        with self._lock:
            self._sockets.append(sock)
        self.check()
        return sock

    def check(self) -> None:
        if self._is_cut:
            raise Cut

    def release(self, sock: socket.socket) -> None:
        with self._lock:
            self._sockets.remove(sock)
            sock.close()

    def cut(self) -> None:
        with self._lock:
            self._is_cut = True
            for sock in self._sockets:
                try:
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                    sock.shutdown(socket.SHUT_RDWR)
                except OSError:
                    pass  # not connected yet, or no longer

    def close(self) -> None:
        with self._lock:
            while self._sockets:
                self._sockets.pop().close()


class Cut(Exception):
    """The flow was cut. Nobody is left to tell, and nothing failed."""
