"""What `doctor` tries: each check is a real launch in a throw-away workspace."""

import os
import tempfile
from collections.abc import Iterator
from subprocess import DEVNULL
from typing import Any, NamedTuple

from capwrap.audit import reading
from capwrap.authority.errors import CapwrapError
from capwrap.client.launch import Result, run
from capwrap.profile.programs import DEFAULT_PATH
from capwrap.sandbox.enforcement import running_kernel

# Each script exits 0 only if the granted act succeeds and the other fails.
_SCRIPTS = {
    "files outside the grant are absent": "cat granted && ! test -e ../secret",
    "a .env file is hidden": "cat granted && ! cat .env",
    "a read grant cannot be written": "echo x > new && cat ../readable && ! (echo x > ../readable)",
    "the only network is loopback": "grep -q lo: /proc/net/dev && ! grep -v lo: /proc/net/dev | grep -q :",
    "no capabilities, no new privileges": (
        "grep -q '^CapBnd:.0*$' /proc/self/status && grep -q '^NoNewPrivs:.1' /proc/self/status"
    ),
    "the seccomp filter is on": "grep -q '^Seccomp:.2' /proc/self/status",
    "other processes are out of sight": f"test -e /proc/self && ! grep -q doctor /proc/{os.getpid()}/cmdline",
}
_SYSCTLS = {
    "kernel/apparmor_restrict_unprivileged_userns": (
        "1",
        "AppArmor restricts user namespaces. Give capwrap's interpreter a profile with the `userns` rule, "
        "or: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0",
    ),
    "kernel/unprivileged_userns_clone": ("0", "sudo sysctl kernel.unprivileged_userns_clone=1"),
    "user/max_user_namespaces": ("0", "sudo sysctl user.max_user_namespaces=15000"),
}
_CONTAINER = (
    "In a container, allow namespaces and a fresh /proc: for Docker, --security-opt seccomp=unconfined "
    "--security-opt apparmor=unconfined --security-opt systempaths=unconfined"
)


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str = ""


class Report(NamedTuple):
    ok: bool
    tier: str | None
    kernel: str
    machine: str
    landlock_abi: int
    checks: list[Check]
    unenforced_guards: list[str]
    remedies: list[str]


def examine() -> Report:
    kernel, release = running_kernel(os.environ), os.uname().release
    with tempfile.TemporaryDirectory(prefix="capwrap-doctor-") as root:
        os.mkdir(f"{root}/workspace")
        for name in ("secret", "readable", "workspace/granted", "workspace/.env"):
            with open(f"{root}/{name}", "w") as file:
                file.write(name)
        try:
            first = _launch(root, "true")
            checks = [Check("a command starts", first.returncode == 0, first.stderr.strip()), *_checks(root)]
        except CapwrapError as error:
            checks = [Check("a command starts", False, str(error))]
            return Report(False, None, release, kernel.machine, kernel.landlock_abi, checks, [], _remedies())
        guards = next(reading.read(first.ledger))[1]["unenforced_guards"]
    ok = all(check.ok for check in checks)
    return Report(ok, first.tier, release, kernel.machine, kernel.landlock_abi, checks, guards, [])


def _checks(root: str) -> Iterator[Check]:
    for name, script in _SCRIPTS.items():
        result = _launch(root, script, read=f"{root}/readable")
        yield Check(name, result.returncode == 0, result.stderr.strip() if result.returncode else "")


def _launch(root: str, script: str, **options: Any) -> Result:
    return run(
        ["sh", "-c", script],
        cwd=f"{root}/workspace",
        environ={"PATH": DEFAULT_PATH, "HOME": f"{root}/home", "XDG_STATE_HOME": f"{root}/state"},
        stdin=DEVNULL,
        capture_output=True,
        errors="replace",
        home="ephemeral",
        ttl="30s",
        **options,
    )


def _remedies() -> list[str]:
    remedies = []
    for name, (bad, remedy) in _SYSCTLS.items():
        try:
            with open(f"/proc/sys/{name}") as file:
                remedies += [remedy] * (file.read().strip() == bad)
        except OSError:
            continue
    return remedies or [_CONTAINER]
