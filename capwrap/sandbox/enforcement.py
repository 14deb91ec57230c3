"""What a host will enforce of a task. `doctor`, `explain` and the launch all ask here."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from capwrap.authority.errors import CapwrapError
from capwrap.authority.exec_needs import is_brokered
from capwrap.authority.host import Host
from capwrap.authority.policy import Policy
from capwrap.authority.records import Capability
from capwrap.authority.resources import CREDENTIAL, TOOL, nearest, split_handle
from capwrap.kernel import landlock, namespaces, seccomp

TIER = "namespaces"
_TOOL_LAYERS = {"": "supervisor", "harness": "the CLI's flags", "shell": "the CLI's flags"}


class Kernel(NamedTuple):
    machine: str
    landlock_abi: int
    root: bool
    has_own_pid_max: bool


class Enforcement(NamedTuple):
    tier: str
    landlock_abi: int  # 0 where Landlock is not used
    unenforced_guards: tuple[str, ...]
    brokers_exec: bool = False

    def layers(self, capability: Capability) -> tuple[str, ...]:
        if capability.action == "connect" or capability.resource.startswith(CREDENTIAL):
            return "network namespace", "proxy"
        if capability.action == "invoke":
            surface = capability.resource.split(":")[1] if capability.resource.startswith(TOOL) else ""
            return (_TOOL_LAYERS.get(surface, "MCP proxy"),)
        if capability.constraints.count and capability.action != "execute":
            return ("capwrap open",)
        first = "handle" if split_handle(capability.resource) else "mounts"
        layers = (first, "landlock") if self.landlock_abi else (first,)
        return ("exec broker", *layers) if self.brokers_exec and capability.action == "execute" else layers


def running_kernel() -> Kernel:
    return Kernel(os.uname().machine, landlock.abi_version(), os.getuid() == 0, namespaces.has_own_pid_max())


def enforcement(ceiling: Sequence[Policy], host: Host, kernel: Kernel) -> Enforcement:
    """Refuse an operator's rule that the kernel cannot enforce, and list the guards that it cannot."""
    if kernel.machine not in seccomp.ARCHITECTURES:
        raise CapwrapError(
            f"capwrap runs on {' and '.join(seccomp.ARCHITECTURES)}, and this is {kernel.machine}"
        )
    if host.limits.processes and kernel.root and not kernel.has_own_pid_max:
        raise CapwrapError(
            "limits.processes cannot bind root before Linux 6.14; run as an ordinary user, or drop the limit"
        )
    if kernel.landlock_abi >= landlock.ABI_REFER:
        return Enforcement(TIER, kernel.landlock_abi, (), is_brokered(ceiling))
    missing = "this kernel has no Landlock of ABI 2 or later (Linux 5.19, with landlock in lsm=)"
    for policy in ceiling:
        for capability in policy.capabilities:
            path = capability.resource
            if nearest(path, host.libraries) and not policy.allows("execute", path):
                raise CapwrapError(
                    f"programs in {path} are not granted, and only Landlock can stop them, but {missing}. "
                    "To allow them: --with shell"
                )
    return Enforcement(TIER, 0, (f"Landlock behind the mounts: {missing}",), is_brokered(ceiling))
