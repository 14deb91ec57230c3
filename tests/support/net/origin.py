"""An HTTP/1.1 origin, with or without TLS, that records every request.

`origin.routes[path] = function(handler)` answers a path; any other gets `ok`. A route replies with the
handler's `reply`, `stream` or `websocket`, and finds the request in `handler.seen`.
"""

import base64
import hashlib
import http.server
import os
import subprocess
from email.message import Message
from typing import NamedTuple

from tests.support.net.servers import Server

_KEPT_BODY = 16 << 20


class Seen(NamedTuple):
    method: str
    target: str
    headers: Message
    body: bytes  # no more than the first 16 MiB
    size: int


class Origin(Server):
    def __init__(self, tls=None, address=("127.0.0.1", 0)):
        self.requests, self.routes = [], {}
        self.default = lambda handler: handler.reply(b"ok")
        super().__init__(lambda connection: Handler(connection, ("", 0), self), address, tls)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self._serve
        raise AttributeError(name)

    def log_message(self, *_):
        pass

    def reply(self, body, status=200, headers=()):
        body = body.encode() if isinstance(body, str) else body
        head = self._head(status, {"Content-Length": len(body), **dict(headers)})
        self.wfile.write(head + (b"" if self.command == "HEAD" else body))

    def stream(self, pieces, headers=()):
        """Send each piece as a chunk, as soon as the iterable gives it."""
        self.wfile.write(self._head(200, {"Transfer-Encoding": "chunked", **dict(headers)}))
        for piece in pieces:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")

    def websocket(self, first_frames=()):
        """Accept the upgrade, send these frames, then echo the client's."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        headers = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Accept": accept}
        self.wfile.write(self._head(101, headers) + b"".join(first_frames))
        while received := read_frame(self.rfile):
            self.wfile.write(frame(received[1], received[0]))
        self.close_connection = True

    def _head(self, status, headers):
        lines = [f"HTTP/1.1 {status} {self.responses[status][0]}", *(f"{k}: {v}" for k, v in headers.items())]
        return ("\r\n".join(lines) + "\r\n\r\n").encode()

    def _serve(self):
        kept, size = bytearray(), 0
        for piece in self._body():
            size += len(piece)
            kept += piece[: max(_KEPT_BODY - len(kept), 0)]
        self.seen = Seen(self.command, self.requestline.split()[1], self.headers, bytes(kept), size)
        self.server.requests.append(self.seen)
        self.server.routes.get(self.path.partition("?")[0], self.server.default)(self)

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            yield from self._read(int(self.headers["Content-Length"] or 0))
            return
        while size := int(self.rfile.readline() or b"0", 16):
            yield from self._read(size)
            self.rfile.readline()
        self.rfile.readline()

    def _read(self, size):
        while size:
            if not (piece := self.rfile.read(min(size, 1 << 20))):
                raise ConnectionResetError("the body was cut short")
            size -= len(piece)
            yield piece


def frame(payload, first_byte=0x81, masked=False):
    size, flag = len(payload), 0x80 * masked
    code, width = (size, 0) if size < 126 else (126, 2) if size < 65536 else (127, 8)
    head = bytes([first_byte, flag | code]) + (size.to_bytes(width) if width else b"")
    mask = os.urandom(4) if masked else b""
    return head + mask + _masked(payload, mask)


def read_frame(file):
    """(first byte, payload), or None at the end."""
    if len(head := file.read(2)) < 2:
        return None
    width = {126: 2, 127: 8}.get(head[1] & 0x7F)
    size = int.from_bytes(file.read(width)) if width else head[1] & 0x7F
    mask = file.read(4) if head[1] & 0x80 else b""
    return head[0], _masked(file.read(size), mask)


def _masked(payload, mask):
    return bytes(byte ^ mask[n % 4] for n, byte in enumerate(payload)) if mask else payload


def git_backend(git, root, authorization):
    """A route that serves the repositories under `root` to requests with this Authorization header."""

    def serve(handler):
        if handler.headers["Authorization"] != authorization:
            handler.reply("", 401, {"WWW-Authenticate": 'Basic realm="git"'})
            return
        path, _, query = handler.path.partition("?")
        env = {
            "GIT_PROJECT_ROOT": str(root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "tester",
            "REQUEST_METHOD": handler.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": handler.headers["Content-Type"] or "",
        }
        done = subprocess.run([git, "http-backend"], input=handler.seen.body, env=env, capture_output=True)
        head, _, body = done.stdout.partition(b"\r\n\r\n")
        handler.reply(body, headers=[line.split(": ", 1) for line in head.decode().splitlines()])

    return serve
