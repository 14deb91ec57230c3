"""Where a keeper begins in an interpreter of its own. The nursery has put its links in place."""

import gc
import sys

from capwrap.bundles import preload

FIRST_FD = 3


def main() -> None:
    """It ends the process. The last argument is the session's folder at the `landlock` tier, or empty."""
    tier = "landlocked." if (folder := sys.argv[2]) else ""
    gc.disable()  # collecting during imports costs time and frees nothing
    preload(f"fresh-{tier}keeper", "capwrap.wire.channel", f"capwrap.sandbox.{tier}keeper")
    gc.enable()
    from capwrap.kernel import process
    from capwrap.wire.channel import Channel
    from capwrap.wire.messages import BROKER, INIT, KEEPER, SUPERVISOR

    process.restore_libc_signals()
    roles = ((KEEPER, SUPERVISOR), (KEEPER, BROKER), (KEEPER, INIT), (INIT, KEEPER))
    supervisor, brokers, to_init, from_init = (Channel(fd, *it) for fd, it in enumerate(roles, FIRST_FD))
    if folder:
        from capwrap.sandbox.landlocked import keeper as landlocked

        landlocked.main(supervisor, brokers, to_init, from_init, folder)
    from capwrap.sandbox import keeper

    keeper.main(supervisor, brokers, to_init, from_init)
