"""A tunnel through each sandbox's own proxy, to a server on loopback. Run as a script, this is the client."""

import base64
import os
import socket
import socketserver
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

MIB = 1 << 20


class Source(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        block = bytes(MIB)
        for _ in range(int.from_bytes(self.request.recv(4))):
            self.request.sendall(block)
        self.request.sendall(b".")
        self.request.recv(1)  # the client closes first, since a proxy may drop what it holds at a close


def fetch(port: int, mebibytes: int) -> None:
    proxy = urlsplit(os.environ["HTTP_PROXY"])
    login = base64.b64encode(unquote(f"{proxy.username}:{proxy.password}").encode()).decode()
    head = f"CONNECT 127.0.0.1:{port} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n"
    head += f"Proxy-Authorization: Basic {login}\r\n\r\n" if proxy.username else "\r\n"
    with socket.create_connection(("127.0.0.1", proxy.port)) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.sendall(head.encode())
        if b" 200 " not in (reply := sock.recv(4096)):
            raise RuntimeError(f"the proxy refused: {reply!r}")
        sock.sendall(mebibytes.to_bytes(4))
        left, buffer = mebibytes * MIB + 1, bytearray(MIB if mebibytes else 1)
        while left:
            if not (received := sock.recv_into(buffer)):
                raise RuntimeError("the tunnel closed early")
            left -= received


def client(port: int, mebibytes: int, connections: int) -> None:
    time.sleep(0.5)  # for a peer whose relay starts beside the command
    fetch(port, 1)
    began = time.perf_counter()
    fetch(port, mebibytes)
    middle = time.perf_counter()
    for _ in range(connections):
        fetch(port, 0)
    print(mebibytes / (middle - began), connections / (time.perf_counter() - middle))


def rows(root: Path, quick: bool) -> Iterator[object]:
    from comparison import Row, srt

    Path("client.py").write_text(Path(__file__).read_text())
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Source) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        where = f"127.0.0.1:{server.server_address[1]}"
        command = [
            "/usr/bin/python3",
            "client.py",
            where.partition(":")[2],
            *(("16", "20") if quick else ("1024", "300")),
        ]
        ways = {"capwrap": ["capwrap", "run", "--connect", where, "--"], "srt": srt(root, where)}
        samples: dict[str, list[list[float]]] = {name: [] for name in ways}
        for name in list(ways) * (1 if quick else 5):
            printed = subprocess.run([*ways[name], *command], stdout=subprocess.PIPE, check=True).stdout
            samples[name].append([float(word) for word in printed.split()])
        server.shutdown()
    for at, (measure, unit) in enumerate((("Tunnel throughput", "MiB/s"), ("New connections", "a second"))):
        ours, theirs = (statistics.median(each[at] for each in samples[name]) for name in ways)
        yield Row(measure, f"{ours:.0f} {unit}", ours / theirs, f"srt's {theirs:.0f}", least=1)


if __name__ == "__main__":
    client(*map(int, sys.argv[1:]))
