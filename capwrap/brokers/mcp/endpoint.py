"""HTTP requests to one URL, over connections that are kept, and that another thread can cut."""

import http.client
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from capwrap.brokers.mcp.address import Address

_CONNECT_SECONDS = 30.0
_KEPT = 4
_KEPT_SECONDS = 4.0  # Node and uvicorn hang up after 5, and a request that crosses the hang-up is lost


def dial_directly(host: str, port: int) -> socket.socket:
    return socket.create_connection((host, port), _CONNECT_SECONDS)


class Tether:
    """The hold that other threads have on one exchange."""

    def __init__(self) -> None:
        self.is_cut = threading.Event()
        self._socket: socket.socket | None = None
        self._lock = threading.Lock()

    def cut(self) -> None:
        with self._lock, suppress(OSError):
            self.is_cut.set()
            if self._socket:
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # SSLSocket's own would drop TLS first

    @contextmanager
    def holding(self, held: socket.socket) -> Iterator[None]:
        with self._lock:
            if self.is_cut.is_set():
                raise ConnectionAbortedError("the request was withdrawn")
            self._socket = held
        try:
            yield
        finally:
            with self._lock:
                self._socket = None


class Endpoint:
    def __init__(
        self, address: Address, dial: Callable[[str, int], socket.socket], tls: Callable[[], ssl.SSLContext]
    ) -> None:
        self._address, self._dial, self._tls = address, dial, tls
        self._context: ssl.SSLContext | None = None
        self._idle: list[tuple[http.client.HTTPConnection, float]] = []
        self._lock = threading.Lock()
        self._closed = False

    @contextmanager
    def request(
        self,
        verb: str,
        headers: Mapping[str, str],
        body: bytes | None,
        tether: Tether,
        sent: Callable[[], object] = lambda: None,
    ) -> Iterator[http.client.HTTPResponse]:
        """Nothing is sent twice and no redirect is followed: a call counts once, and a key has one host."""
        connection, is_reusable = self._kept() or self._connect(), False
        try:
            with tether.holding(connection.sock):
                connection.request(verb, self._address.target, body, headers)
                sent()
                with connection.getresponse() as response:
                    yield response
                    is_reusable = response.isclosed() and not response.will_close
        finally:
            with self._lock:
                if is_reusable and not (tether.is_cut.is_set() or self._closed) and len(self._idle) < _KEPT:
                    self._idle.append((connection, time.monotonic() + _KEPT_SECONDS))
                else:
                    connection.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                self._idle.pop()[0].close()

    def _kept(self) -> http.client.HTTPConnection | None:
        with self._lock:
            while self._idle:
                (connection, expiry), poller = self._idle.pop(), select.poll()
                poller.register(connection.sock, select.POLLIN)
                # An idle connection is readable only if the server has closed it.
                if time.monotonic() < expiry and not poller.poll(0):
                    return connection
                connection.close()
        return None

    def _connect(self) -> http.client.HTTPConnection:
        secure, host, port, _ = self._address
        stream = self._dial(host, port)
        stream.settimeout(_CONNECT_SECONDS)
        with suppress(OSError):  # `dial` may give a socket that is not TCP
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if secure:
            self._context = self._context or self._tls()
            stream = self._context.wrap_socket(stream, server_hostname=host)
        stream.settimeout(None)
        connection = http.client.HTTPConnection(host, port)
        connection.sock, connection.auto_open = stream, 0
        connection.default_port = 443 if secure else 80  # which the Host header leaves out
        return connection
