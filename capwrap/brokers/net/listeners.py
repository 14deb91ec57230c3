"""One thread that waits on every listening socket, and calls each one's handler when it is readable."""

import _socket
import os
import select
import threading
from collections.abc import Callable

from capwrap.authority.errors import CapwrapError


class Listeners:
    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._handlers: dict[int, tuple[_socket.socket, Callable[[_socket.socket], None]]] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._epoll = select.epoll()
        self._wake = os.eventfd(0)
        self._epoll.register(self._wake, select.EPOLLIN)
        self._thread = threading.Thread(target=self._run, name="capwrap-net", daemon=True)

    def add(self, sock: _socket.socket, handler: Callable[[_socket.socket], None]) -> None:
        with self._lock:
            if self._closed.is_set():
                sock.close()
                raise CapwrapError("the network broker is closed")
            sock.setblocking(False)
            self._handlers[sock.fileno()] = sock, handler
            self._epoll.register(sock, select.EPOLLIN)
            if self._thread.ident is None:
                self._thread.start()

    def remove(self, sock: _socket.socket) -> None:
        with self._lock:
            if self._handlers.pop(sock.fileno(), None):
                self._epoll.unregister(sock)
                sock.close()

    def close(self) -> None:
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
        os.eventfd_write(self._wake, 1)
        if self._thread.ident is not None:
            self._thread.join()
        for sock, _ in list(self._handlers.values()):
            self.remove(sock)
        self._epoll.close()
        os.close(self._wake)

    def _run(self) -> None:
        while not self._closed.is_set():
            for descriptor, _ in self._epoll.poll():
                if entry := self._handlers.get(descriptor):
                    self._handle(*entry)

    def _handle(self, sock: _socket.socket, handler: Callable[[_socket.socket], None]) -> None:
        try:
            handler(sock)
        except (BlockingIOError, ConnectionError):
            pass  # the client left before it was served
        except Exception as error:
            if sock.fileno() < 0:
                return  # removed meanwhile
            self._on_error(error)
            self._closed.wait(0.1)  # out of descriptors, most likely, and the socket is still readable
