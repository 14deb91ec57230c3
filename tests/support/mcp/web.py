"""Streamable HTTP servers on loopback."""

import socket
import subprocess
from contextlib import contextmanager

from tests.support.mcp.rig import HERE


@contextmanager
def serving(*command):
    """Run a server on a listening socket whose descriptor is in LISTEN_FD, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, quiet = listener.fileno(), subprocess.DEVNULL
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        process = subprocess.Popen(command, pass_fds=[fd], env={"LISTEN_FD": str(fd)}, stdout=quiet)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    try:
        yield url
    finally:
        process.kill()
        process.wait()


def serving_node(node, *arguments):
    return serving(node, "--require", HERE / "loopback.cjs", *arguments)
