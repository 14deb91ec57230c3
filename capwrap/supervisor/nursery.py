"""Keepers for a task's further sandboxes.

By now the supervisor has threads and secrets, so it cannot fork one. Each is a fresh interpreter with an
empty environment, which runs `main`.
"""

import os
import sys

from capwrap.authority.hints import TYPE_CHECKING, NoReturn
from capwrap.kernel import process
from capwrap.sandbox import keeper
from capwrap.sandbox.link import Link
from capwrap.sandbox.sandbox import Sandbox
from capwrap.supervisor.owner import channels
from capwrap.wire import messages
from capwrap.wire.channel import Channel

if TYPE_CHECKING:
    from capwrap.supervisor.prepare import Prepared

_FIRST_FD = 3
_ROLES = (
    (messages.KEEPER, messages.SUPERVISOR),
    (messages.KEEPER, messages.BROKER),
    (messages.KEEPER, messages.INIT),
    (messages.INIT, messages.KEEPER),
)
_BOOT = "import sys; sys.path.append(sys.argv[1]); from capwrap.supervisor.nursery import main; main()"


def spawn_sandbox(prepared: "Prepared") -> Sandbox:
    if prepared.enforcement.tier == "landlock":
        from capwrap.sandbox.landlocked.sandbox import Landlocked

        return Landlocked(channels(), _spawn, prepared.store.root)
    return Sandbox(*channels(), _spawn)


def main() -> NoReturn:
    process.restore_libc_signals()
    supervisor, brokers, to_init, from_init = (Channel(fd, *it) for fd, it in enumerate(_ROLES, _FIRST_FD))
    if folder := sys.argv[2]:
        from capwrap.sandbox.landlocked import keeper as landlocked

        landlocked.main(supervisor, brokers, to_init, from_init, folder)
    keeper.main(supervisor, brokers, to_init, from_init)


def _spawn(links: list[Link], folder: str = "") -> int:
    import fcntl

    packages = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    utf8 = f"utf8={int(sys.getfilesystemencoding() == 'utf-8')}"
    # Moved out of the way first, so that no descriptor lands on another that is still to be placed.
    spare = [fcntl.fcntl(link.fileno(), fcntl.F_DUPFD_CLOEXEC, _FIRST_FD + len(links)) for link in links]
    try:
        return os.posix_spawn(
            sys.executable,
            [sys.executable, "-IS", "-X", utf8, "-c", _BOOT, packages, folder],
            {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
            file_actions=[(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(spare, _FIRST_FD)],
        )
    finally:
        for fd in spare:
            os.close(fd)
