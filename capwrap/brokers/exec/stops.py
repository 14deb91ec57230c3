"""From the notification of an execve to the exec stop, where the verdict is carried out.

Nothing is decided at the notification, since another thread can still rewrite the path and the arguments.
"""

import errno
import os
import signal
from collections.abc import Callable

from capwrap.authority.errors import NOT_PERMITTED
from capwrap.authority.text import inert
from capwrap.brokers.notifications import Dispatcher
from capwrap.kernel import ptrace
from capwrap.kernel.notify import Listener, Notification

Admit = Callable[[int], str]  # why the process at an exec stop may not go on; empty if it may

_LONGEST_MESSAGE = 1000


class Stops:
    def __init__(
        self,
        dispatcher: Dispatcher,
        admit: Admit,
        untraceable: Callable[[str], None],
        failed: Callable[[Notification], None] = lambda _: None,
    ) -> None:
        """`failed` hears of each execve that the kernel turned down, while its caller is still held."""
        self._dispatcher, self._admit, self._untraceable = dispatcher, admit, untraceable
        self._failed = failed
        dispatcher.register(("execve", "execveat"), self._follow)

    def _follow(self, listener: Listener, notification: Notification) -> None:
        try:
            ptrace.seize(notification.tid)
        except OSError as error:
            if listener.fail(notification, errno.EPERM):
                self._untraceable(error.strerror or "")
            return
        listener.let_through(notification)
        self._dispatcher.step_aside()
        while stop := ptrace.await_stop():
            pid, event, number = stop
            try:
                if event != ptrace.PTRACE_EVENT_EXEC:  # the execve failed; only a plain stop carries a signal
                    self._failed(notification)
                    ptrace.detach(pid, 0 if event else number)
                    return
                if settle(pid, self._admit):
                    ptrace.detach(pid)
                    return
            except ProcessLookupError:  # killed, and its parent cannot reap it until this thread has
                pass


def settle(pid: int, admit: Admit) -> bool:
    """Judge a tracee at its exec stop. True means resume it: as its program, or only to say why not."""
    if not (refusal := admit(pid)):
        return True
    try:
        message = f"capwrap: {inert(refusal)}".encode()[:_LONGEST_MESSAGE].decode(errors="ignore")
        ptrace.replace_with_exit(pid, f"{message}\n".encode(), NOT_PERMITTED)
    except OSError:
        os.kill(pid, signal.SIGKILL)
        return False
    return True
