"""An HTTP server on a listener that the caller made, running in a thread for the length of a `with`."""

import socket
import ssl
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self


class QuietHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def reply(self, status: int, body: bytes = b"", content_type: str = "application/json") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Servers keep records of their own."""


class BackgroundServer(ThreadingHTTPServer):
    """An exception in a handler, other than a client hanging up, is raised when the `with` ends."""

    def __init__(
        self, listener: socket.socket, handler: type[QuietHandler], tls: ssl.SSLContext | None = None
    ) -> None:
        super().__init__(listener.getsockname(), handler, bind_and_activate=False)
        self.socket.close()
        self.socket = (
            tls.wrap_socket(listener, server_side=True, do_handshake_on_connect=False) if tls else listener
        )
        self.port: int = self.server_address[1]
        self._failures: list[BaseException] = []

    def handle_error(self, request: Any, client_address: Any) -> None:
        error = sys.exception()
        if error and not isinstance(error, ConnectionError | ssl.SSLError):
            self._failures.append(error)

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()
        if self._failures:
            raise self._failures[0]
