"""The entry point. `run` goes straight to the supervisor; every other command goes through click."""

import gc
import os
import sys

from capwrap.authority.errors import CapwrapError
from capwrap.authority.hints import NoReturn
from capwrap.authority.resources import CONTROL_SOCKET, TIER_VARIABLE
from capwrap.authority.text import inert
from capwrap.profile import flags
from capwrap.profile.options import Options

_INTERRUPTED = 130
_MORE_THAN_A_LAUNCH_ALLOCATES = 100_000  # objects; collecting during imports costs time and frees nothing


def main() -> NoReturn:
    arguments = sys.argv[1:]
    # A copy that the session can run, in place of the one on its PATH.
    if TIER_VARIABLE in os.environ or os.path.exists(CONTROL_SOCKET):
        from capwrap.client import inside

        inside.main(arguments)
    try:
        if arguments[:1] == ["run"] and (parsed := flags.parse(arguments[1:])):
            launch(*parsed)
        from capwrap.cli.app import dispatch

        sys.exit(dispatch(arguments))
    except CapwrapError as error:
        print(f"capwrap: {inert(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def launch(options: Options, argv: list[str]) -> NoReturn:
    if not argv:
        raise CapwrapError("there is no command to run. Usage: capwrap run [options] -- COMMAND [ARG...]")
    gc.set_threshold(_MORE_THAN_A_LAUNCH_ALLOCATES)
    from capwrap.supervisor.shell import run

    os._exit(run(options, argv))  # nothing is buffered, and the interpreter's own shutdown is slow
