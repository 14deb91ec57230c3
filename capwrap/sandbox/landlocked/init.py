"""Init: the command's parent, and the ancestor of all in the sandbox. It is outside the Landlock domain."""

import os

from capwrap.authority.hints import NoReturn
from capwrap.kernel import events, process, seccomp
from capwrap.kernel import signals as signal
from capwrap.sandbox.init import spawn, tend
from capwrap.sandbox.landlocked import remains
from capwrap.sandbox.link import Command, Link, describe


def main(keeper: Link, folder: str) -> NoReturn:
    try:
        process.adopt_orphans()
        process.forget_launch("capwrap-init")
        if message := keeper.receive():
            command = Command(**message[1])
            if not command.at_terminal:
                os.setsid()
            for program in command.filters:
                seccomp.install(bytes.fromhex(program))
            children = events.signalfd([signal.SIGCHLD])
            pid, exec_error = spawn(command, message[2])
            keeper.send("done", {"errno": exec_error})
            keeper.send("exited", {"code": tend(keeper, pid, children)})
    except BaseException as error:
        keeper.send("failed", {"message": describe(error)})
    finally:
        try:
            remains.end_descendants()
            remains.remove(folder)
        finally:
            os._exit(0)
