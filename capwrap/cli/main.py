"""The entry point. It imports next to nothing, so that a launch can take the rest from bundles."""

import gc
import sys

from capwrap.bundles import preload

_INTERRUPTED = 130
_MORE_THAN_A_LAUNCH_ALLOCATES = 100_000  # objects; collecting during imports costs time and frees nothing
_ALSO_THE_KEEPERS = ("capwrap.kernel.seccomp", "capwrap.sandbox.layout")  # loaded once, before the fork


def main() -> None:
    """It ends the process."""
    try:
        if sys.argv[1:2] == ["run"]:
            gc.set_threshold(_MORE_THAN_A_LAUNCH_ALLOCATES)
            preload("shell", "capwrap.cli.routes", "capwrap.supervisor.shell", *_ALSO_THE_KEEPERS)
        from capwrap.cli.routes import route

        route(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
