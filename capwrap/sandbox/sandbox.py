"""A sandbox as its supervisor sees it."""

import os
from typing import Any

from capwrap.authority.errors import CapwrapError
from capwrap.kernel import events
from capwrap.sandbox import keeper
from capwrap.sandbox.layout import Plan
from capwrap.sandbox.link import Command, Link

Event = tuple[str, dict[str, Any]]


class Sandbox:
    """Events are `stopped`, `restored` and, last of all, `exited`. A failure is raised, and has ended it."""

    def __init__(self, to_keeper: tuple[Link, Link], to_init: tuple[Link, Link]) -> None:
        """Fork the keeper, which makes an empty sandbox. The caller has one thread and no secret yet."""
        self._link, keepers_end = to_keeper
        self.backlog: list[Event] = []  # events that arrived while a reply was awaited
        self._init = -1  # a pidfd
        self.pid = os.fork()
        if self.pid == 0:
            keeper.main(keepers_end, *to_init)
        for link in (keepers_end, *to_init):
            link.close()

    def fileno(self) -> int:
        return self._link.fileno()

    def apply(self, plan: Plan) -> None:
        """Return once the mounts hold `plan` and nothing else."""
        self._link.send("apply", plan.to_dict())
        self._await_reply()

    def start(self, command: Command, stdio: list[int]) -> int:
        """Start the command. Returns the errno of its execve, or 0."""
        self._link.send("start", command._asdict(), stdio)
        return int(self._await_reply()["errno"])

    def signal(self, number: int, from_terminal: bool = False) -> None:
        self._link.send("signal", {"number": number, "from_terminal": from_terminal})

    def end(self) -> None:
        self._link.send("end")

    def next_event(self) -> Event:
        return self.backlog.pop(0) if self.backlog else self._receive()

    def close(self) -> None:
        """End the sandbox, and wait until nothing of it is left."""
        if self.pid:
            self._link.close()
            os.waitpid(self.pid, 0)
            self.pid = 0
            if self._init >= 0:  # a keeper that was killed has not waited for init
                events.await_exit(self._init)
                os.close(self._init)

    def _await_reply(self) -> dict[str, Any]:
        while (event := self._receive())[0] != "done":
            self.backlog.append(event)
            if event[0] == "exited":
                raise CapwrapError("the session has ended")
        return event[1]

    def _receive(self) -> Event:
        if not (message := self._link.receive()):
            raise CapwrapError("the sandbox's keeper was killed, which ended the session")
        kind, body, fds = message
        if kind == "forked":
            (self._init,) = fds
            return self._receive()
        if kind == "failed":
            raise CapwrapError(body["message"])
        return kind, body
