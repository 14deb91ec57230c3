"""A proxy that connects to nothing, to learn which other hosts a CLI asks for."""

import socket
from urllib.parse import urlsplit

from tests.support.agents.serving import BackgroundServer, QuietHandler


class RefusingProxy(BackgroundServer):
    def __init__(self, listener: socket.socket) -> None:
        super().__init__(listener, _Handler)
        self.asked: list[str] = []
        url = f"http://127.0.0.1:{self.port}"
        variables = {"HTTPS_PROXY": url, "HTTP_PROXY": url, "NO_PROXY": "localhost,127.0.0.1"}
        self.env = variables | {name.lower(): value for name, value in variables.items()}


class _Handler(QuietHandler):
    server: RefusingProxy

    def do_CONNECT(self) -> None:
        self.server.asked.append(self.path if self.command == "CONNECT" else urlsplit(self.path).netloc)
        self.close_connection = True
        self.reply(403)

    do_GET = do_HEAD = do_POST = do_CONNECT
