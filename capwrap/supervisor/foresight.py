"""The transitions that would end the command itself, found from the plans before anything runs."""

import os
from collections.abc import Iterator

from capwrap.authority.errors import CapwrapError
from capwrap.authority.lifecycle import Standing
from capwrap.authority.policy import Policy
from capwrap.authority.resources import nearest, unannexed
from capwrap.sandbox.changes import changes
from capwrap.sandbox.layout import BIND
from capwrap.sandbox.plan import plan
from capwrap.supervisor.prepare import Prepared


def self_endings(prepared: Prepared) -> Iterator[str]:
    for event, before, after in _transitions(prepared):
        try:
            held = next(_held(prepared, before, after), None)
        except CapwrapError:  # the launch says why there is no such plan
            continue
        if held:
            yield f"{event} would end the command itself: {held}"


def _transitions(prepared: Prepared) -> Iterator[tuple[str, Policy, Policy]]:
    for name, state in prepared.task.states.items():
        held = prepared.mediators[name].mounted
        for following in state.next:
            yield f"advancing from {name} to {following}", held, prepared.mediators[following].mounted
        standing = Standing(state, prepared.began, prepared.first.derivation.expiry)
        for seconds in sorted({need.time for need in state.needs if need.time}):
            left = standing.mediator(prepared.began + seconds).mounted
            yield f"the end of a time of {seconds}s in {name}", held, left
            held = left


def _held(prepared: Prepared, before: Policy, after: Policy) -> Iterator[str]:
    """What every run of the command holds, of all that the change takes."""
    host, program = prepared.task.host, os.path.realpath(prepared.task.program or "/")
    old, new = (plan(prepared.ceiling, policy, host) for policy in (before, after))
    steps = changes(old, new, {})
    replaced = {each.path for each in steps.lift if each.kind == BIND} - set(steps.carry.values())
    if prepared.task.program and _is_binary(program):
        if before.allows("execute", program) and not after.allows("execute", program):
            yield f"it runs from {program}, which could no longer be executed"
        if (mount := nearest(program, old.mounts)) in replaced:
            yield f"it runs from {unannexed(mount)}, whose mount is replaced"
    if (mount := nearest(host.workspace, old.mounts)) in replaced and mount != host.workspace:
        yield f"its working directory lies inside {unannexed(mount)}, whose mount is replaced"
    inherited = plan(prepared.ceiling, prepared.first.mounted, host).handles
    for handle in old.handles:
        if handle in inherited and handle not in new.handles:
            yield f"it holds the handle {handle.name}, unless it closes that first"


def _is_binary(path: str) -> bool:
    """A script's interpreter may have read all of it and closed it, and then holds nothing."""
    try:
        with open(path, "rb") as file:
            return file.read(4) == b"\x7fELF"
    except OSError:
        return False
