"""A supervisor that is made before its session is asked for, with its keeper and init."""

import os
import select

from capwrap.kernel import process
from capwrap.sandbox.sandbox import Sandbox
from capwrap.supervisor.owner import fork_sandbox
from capwrap.wire.channel import Channel


def await_session(server: Channel) -> tuple[Sandbox, int] | None:
    """An empty sandbox, and the socket to the program that wants it; None once the server has gone.

    The keeper has copied the host's mounts and its name. If they change, or it dies, the sandbox is given
    up at once: a session must see the host as it is, and the copy would keep an unmounted disk busy.
    """
    process.set_name("capwrap-spare")
    host, mounts = os.uname(), os.open("/proc/self/mountinfo", os.O_RDONLY)
    sandbox = fork_sandbox()
    poll = select.poll()
    poll.register(server.fileno(), select.POLLIN)
    poll.register(mounts, select.POLLPRI)
    poll.register(sandbox.fileno(), select.POLLHUP)
    if any(fd != server.fileno() for fd, _ in poll.poll()) or os.uname() != host:
        sandbox.close()
    os.close(mounts)
    if not (message := server.receive()):
        sandbox.close()
        return None
    server.close()
    process.set_name("capwrap")
    return sandbox if sandbox.pid else fork_sandbox(), message[2][0]
