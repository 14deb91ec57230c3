"""A network namespace that has only loopback, for commands that must reach nothing but a test's servers.

A socket belongs to the namespace that it was made in. `listen` makes one inside and hands it to the test,
so a server on it is reachable only from inside, while its threads and records stay in the test's process.
"""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from tests.support import container
from tests.support.box import ordinary_user

_HOLDER = Path(__file__).with_name("namespace_holder.py")


class LoopbackNamespace:
    """Commands run as `identity`, by default the ordinary user. Only root can choose another."""

    def __init__(self, identity: tuple[int, int] | None = None) -> None:
        self._as_root = os.geteuid() == 0
        self.uid, self.gid = identity or ordinary_user()
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        user = [] if self._as_root else ["--user", "--map-current-user", "--keep-caps"]
        with theirs:
            self._holder = subprocess.Popen(
                ["unshare", *user, "--net", sys.executable, "-I", _HOLDER, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            )
        if not self._channel.recv(16):
            self._channel.close()
            raise RuntimeError(f"could not make a network namespace: {self._holder.communicate()[1]}")

    def listen(self, port: int = 0) -> socket.socket:
        """Return a socket listening on 127.0.0.1 inside the namespace."""
        self._channel.send(str(port).encode())
        message, descriptors, _, _ = socket.recv_fds(self._channel, 1024, 1)
        if not descriptors:
            raise OSError(f"could not listen on port {port} in the namespace: {message.decode()}")
        os.set_inheritable(descriptors[0], False)
        return socket.socket(fileno=descriptors[0])

    def wrap(self, argv: Sequence[str | Path]) -> list[str]:
        """Return the command line that runs `argv` inside. Its process is the command's own."""
        enter = ["nsenter", f"--target={self._holder.pid}", "--net"]
        if self._as_root:
            enter += [f"--setuid={self.uid}", f"--setgid={self.gid}"]
        else:
            enter += ["--user", "--preserve-credentials"]
        return [*enter, "--", *map(str, argv)]

    def close(self) -> None:
        self._channel.close()
        self._holder.communicate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class ContainerLoopback:
    """The container's own namespace, where no other can be made."""

    def __init__(self) -> None:
        if socket.if_nameindex() != [(1, "lo")]:
            raise RuntimeError("the container has a network besides loopback")

    def listen(self, port: int = 0) -> socket.socket:
        return socket.create_server(("127.0.0.1", port))

    def wrap(self, argv: Sequence[str | Path]) -> list[str]:
        return [*map(str, argv)]


def loopback_only(
    identity: tuple[int, int],
) -> contextlib.AbstractContextManager[LoopbackNamespace | ContainerLoopback]:
    if container.KIND:
        return contextlib.nullcontext(ContainerLoopback())
    return LoopbackNamespace(identity)
