"""Learn the default host of a client that will not print it, by being its proxy and connecting to nothing."""

import re
import socket
import tempfile
import threading
from collections.abc import Mapping, Sequence

from capwrap.profile.clients.program import Program


def first_connection(
    program: Program, arguments: Sequence[str], env: Mapping[str, str], settings: str
) -> str:
    """Return the host:port that the client asks for. The variable `settings` names an empty folder."""
    asked: list[str] = []
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryDirectory() as empty:
        proxy = f"http://127.0.0.1:{listener.getsockname()[1]}"
        refuser = threading.Thread(target=_refuse, args=(listener, asked))
        refuser.start()
        try:
            proxies = dict.fromkeys(("https_proxy", "HTTPS_PROXY", "CARGO_HTTP_PROXY"), proxy)
            _, _, stderr = program.run(arguments, {**env, **proxies, settings: empty})
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            refuser.join()
    # Any local user can connect to the listener, so an answer counts only if it is the only one.
    if len(set(asked)) != 1:
        raise program.unexpected(f"its default host (it said: {stderr.strip()[-300:]})")
    return asked[0]


def _refuse(listener: socket.socket, asked: list[str]) -> None:
    while True:
        try:
            connection, _ = listener.accept()
        except OSError:
            return
        with connection:
            try:
                connection.settimeout(2)
                if match := re.match(rb"CONNECT ([\w.-]+:\d+) ", connection.recv(4096)):
                    asked.append(match[1].decode())
                connection.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
            except OSError:
                pass
