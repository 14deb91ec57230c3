"""Ending the processes that stand in the way of a revocation, and no others."""

import errno
import os
import select
import time

from capwrap.authority.errors import CapwrapError
from capwrap.authority.hints import Any, Callable
from capwrap.kernel import process
from capwrap.kernel import signals as signal
from capwrap.sandbox.attic import Attic
from capwrap.sandbox.holders import RUN, Census, Claim

_PATIENCE = 2.0  # seconds for the kernel to let go of what an ended process held


class Eviction:
    """The keeper supplies the two conversations: with init, and with the supervisor, which names each."""

    def __init__(
        self,
        attic: Attic,
        ask_init: Callable[[str], dict[str, Any]],
        announce: Callable[[dict[int, str]], None],
    ) -> None:
        self._attic, self._ask_init, self._announce = attic, ask_init, announce
        self._frozen = False
        self.started = False  # until then there is no process to hold anything

    def freeze(self) -> None:
        if self.started and not self._frozen:
            self._ask_init("freeze")
            self._frozen = True

    def thaw(self, had_to_hold: bool) -> None:
        if self._frozen and not self._ask_init("thaw")["held"] and had_to_hold:
            raise CapwrapError("a process was continued while the mounts over its files were being replaced")
        self._frozen = False

    def clear(self, claim: Claim, thorough: bool = True) -> bool:
        """End every holder that can be seen, and say whether there was one."""
        if not (self.started and claim.mounts):
            return False
        self.freeze()
        census = Census(self._attic)
        found = census.holders(claim, thorough)
        if claim.kind == RUN:  # a program that the exec broker has yet to judge has not begun to run
            found = {pid: held for pid, held in found.items() if not census.awaits_supervisor(pid)}
        return self.end(census, found)

    def insist(self, act: Callable[[], None], claim: Callable[[], Claim]) -> None:
        """Do something that the kernel refuses with EBUSY while a reference lives."""
        deadline, thorough = time.monotonic() + _PATIENCE, False
        while not succeeds(act):
            if time.monotonic() > deadline:
                held = ", ".join(sorted(set(claim().mounts.values())))
                raise CapwrapError(f"{held} is still in use outside the session's processes, so it was ended")
            if self.clear(claim(), thorough):
                deadline = max(deadline, time.monotonic() + _PATIENCE / 2)
            elif thorough:
                time.sleep(0.005)
            thorough = True

    def end(self, census: Census, holders: dict[int, str]) -> bool:
        """Return once they have exited. `holders` has what each held, by its pid inside."""
        outside = {pid: held for inside, held in holders.items() if (pid := census.outside(inside))}
        if any(not census.outside(inside) for inside in holders.keys() & census.pids()):
            raise CapwrapError("a process that holds what was revoked cannot be found in this host's /proc")
        if not outside:
            return False
        pidfds = [pidfd for pid in outside if (pidfd := _pidfd(pid)) >= 0]
        self._announce(outside)
        for pidfd in pidfds:
            try:
                process.pidfd_send_signal(pidfd, signal.SIGKILL)
            except ProcessLookupError:
                pass
        deadline = time.monotonic() + _PATIENCE
        for pidfd in pidfds:
            (exited := select.poll()).register(pidfd, select.POLLIN)
            exited.poll(max(deadline - time.monotonic(), 0) * 1000)
            os.close(pidfd)
        if self._frozen:  # the kernel continues a process group that an exit has orphaned
            self._ask_init("freeze")
        return True


def succeeds(act: Callable[[], None]) -> bool:
    try:
        act()
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        return False
    return True


def _pidfd(pid: int) -> int:
    try:
        return process.pidfd_open(pid)
    except ProcessLookupError:
        return -1
