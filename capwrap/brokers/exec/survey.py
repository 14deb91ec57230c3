"""The facts of one exec, read at its stop, and named as one policy names things."""

from collections.abc import Mapping
from typing import NamedTuple

from capwrap.authority import exec_rules
from capwrap.authority.policy import Policy
from capwrap.authority.resources import is_path, nearest, split_handle
from capwrap.brokers.exec import images, processes
from capwrap.brokers.exec.images import Call, Image, Known
from capwrap.brokers.exec.processes import Process


class Start(NamedTuple):
    process: Process
    program: str  # as the sandbox spells it
    calls: list[Call]  # of any script that it is given, of any program that it is a copy of, and its own
    scripts: int  # how many of those are scripts
    interprets: str  # the script that it was given just as the `#!` line says, if any
    flaw: str  # why no rule could allow it

    @property
    def own(self) -> Call:
        return self.calls[-1]


class Survey:
    def __init__(self, policy: Policy, places: Mapping[str, str]) -> None:
        """`places` gives the private resource at each path inside."""
        self.policy, self._places = policy, places
        held = [each for each in policy.capabilities if each.action == "execute"]
        self.helped = {exec_rules.has_helpers(each.constraints.arguments) for each in held}
        ruled = {rule.resource for rule in policy.forbids if rule.action == "execute"}
        ruled |= {each.resource for each in held if exec_rules.is_rule(each.constraints)}
        self._known = Known(filter(is_path, ruled))
        self._has_handles = any(split_handle(each.resource) for each in policy.capabilities)
        self._fixed: dict[str, Image] = {}  # programs that nothing inside can change

    def observe(self, pid: int) -> Start:
        program, argv = processes.program(pid), processes.argv(pid)
        resource, image = (
            (program, self._fixed[program]) if program in self._fixed else self._identify(pid, program)
        )
        flaw = "a dynamic loader cannot be started by itself under exec rules" if image.is_loader else ""
        if program.startswith("/memfd:"):
            flaw = "a program in memory cannot be started under exec rules"
        scripts = list(self._known.scripts(pid, program, argv))
        own = Call(resource, exec_rules.words_of(program, argv))
        calls = [*(call for call, _ in scripts), *self._known.originals(image, resource, argv), own]
        interprets = next((call.resource for call, is_exact in scripts if is_exact), "")
        return Start(processes.look(pid), program, calls, len(scripts), interprets, flaw)

    def _identify(self, pid: int, program: str) -> tuple[str, Image]:
        image = images.inspect(f"/proc/{pid}/exe")
        if not any(self.policy.covering("read", program)):
            return self._places.get(nearest(program, self._places) or "", program), image
        if not (self._has_handles or any(self.policy.covering("write", program))):
            self._fixed[program] = image
        return program, image
