"""Init: the command's parent, and the ancestor of all in the sandbox. It is outside the Landlock domain."""

import os

from capwrap.authority.hints import NoReturn
from capwrap.kernel import events, process, seccomp
from capwrap.kernel import signals as signal
from capwrap.sandbox.init import tend
from capwrap.sandbox.landlocked import remains
from capwrap.sandbox.link import Command, Link, describe
from capwrap.sandbox.starter import Starter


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
            starter = Starter(lambda: message)
            for fd in message[2]:
                os.close(fd)
            keeper.send("done", {"errno": starter.exec_error()})
            keeper.send("exited", {"code": tend(keeper, starter.pid, children)})
    except BaseException as error:
        keeper.send("failed", {"message": describe(error)})
    finally:
        try:
            remains.end_descendants()
            remains.remove(folder)
        finally:
            os._exit(0)
