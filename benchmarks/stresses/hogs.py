"""Sessions that take all they can. Each must reach its limit and stay there, and the operator be heard."""

import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

import capwrap
from stresses import Trial, descendants, failing, flaw_in, survivors

MEBIBYTE = 2**20
PROCESSES = 200
TMP, MEMORY, SUPERVISOR = 64, 256, 64  # MiB. No setting limits the supervisor: that bound is this trial's own
LAST_RECORDS = 1 / 16  # MiB past the ledger's limit, for the record that crosses it, a revocation and the end
PATIENCE = 60  # seconds in which to reach a limit
HOST = "api.example.test:443"


class Hog(NamedTuple):
    title: str
    act: str  # a function of greedy.py
    must_meet: dict[str, int]  # how often it must report each outcome
    must_reach: dict[str, float]  # the least of each measure
    threads: int = 1
    ledger: int = 16  # MiB
    memory: int | None = None

    @property
    def profile(self) -> str:
        limits = f'processes = {PROCESSES}\ntmp_size = "{TMP}M"\nledger_size = "{self.ledger}M"\n'
        limits += f'memory = "{self.memory}M"\n' if self.memory else ""
        return f'extends = ["default"]\nneeds.connect = ["{HOST}"]\n[limits]\n{limits}'

    def unmet(self, outcomes: dict[str, int]) -> list[str]:
        return [each for each, least in self.must_meet.items() if outcomes.get(each, 0) < least]


LEDGER_FULL = "the ledger has reached limits.ledger_size"
HOGS = (
    # Its first process has two threads, and the limit counts both.
    Hog("Forks without end", "fork", {"EAGAIN": 1}, {"processes": PROCESSES - 5}),
    Hog("Fills /tmp", "fill", {"ENOSPC": 1}, {"/tmp": TMP - 1}),
    Hog("Eats memory", "eat", {"exit -9": 1}, {"memory": MEMORY * 3 / 4}, memory=MEMORY),
    Hog("Floods the proxy", "tunnel", {"HTTP/1.1 403": 1000}, {}, threads=32),
    Hog("Holds connections open", "hold", {"HTTP/1.1 503": 100, "turned away": 100}, {}),
    Hog(
        "Floods the ledger", "ask_why", {"reply": 100, LEDGER_FULL: 100}, {"ledger": 4}, threads=32, ledger=4
    ),
)


def hogs(root: Path, scale: float) -> Iterator[Trial]:
    source = Path(__file__).with_name("greedy.py").read_text()
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    for hog in HOGS:
        (profile := root / "limits.toml").write_text(hog.profile)
        argv = ["/usr/bin/python3", "-c", source, hog.act, str(hog.threads)]
        try:
            session = capwrap.spawn(argv, profile=profile, **streams)
        except capwrap.CapwrapError as error:
            if "limits.memory cannot be enforced" not in str(error):
                raise
            yield hog.title, "not tried: no cgroup is delegated", []
            continue
        with session:
            result, problems = _watch(hog, session, max(10 * scale, 1))
        yield hog.title, result, problems + [f"{each.name()} is left" for each in survivors()]


def _watch(hog: Hog, session: capwrap.Session, seconds: float) -> tuple[str, list[str]]:
    supervisor = session.status()["pid"]
    began, reached, memory = time.monotonic(), None, 0.0
    while time.monotonic() < (reached + seconds if reached else began + PATIENCE):
        if not (line := session.stdout.readline()):
            return "it ended by itself", [f"the session gave {session.wait()}"]
        outcomes = json.loads(line)
        reached = reached or (None if hog.unmet(outcomes) else time.monotonic())
        if hog.memory:
            memory = max(memory, _private_mebibytes(_inside(supervisor)))
    inside = _inside(supervisor)
    tmp = os.statvfs(f"/proc/{inside[0].pid}/root/tmp")
    waits = {"revoke": _timed(lambda: session.revoke("connect", HOST))}
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{supervisor}/status").read_text())[0]) / 1024
    waits["stop"] = _timed(lambda: (session.stop(), session.wait()))
    ledger = Path(session.ledger).read_bytes()
    measures = {  # each with the most that it may be
        "processes": (len(inside), PROCESSES),
        "/tmp": ((tmp.f_blocks - tmp.f_bfree) * tmp.f_frsize / MEBIBYTE, TMP),
        **({"memory": (memory, hog.memory)} if hog.memory else {}),
        "ledger": (len(ledger) / MEBIBYTE, hog.ledger + LAST_RECORDS),
        "supervisor": (peak, SUPERVISOR),
    }
    problems = [f'too few of "{each}" in {outcomes}' for each in hog.unmet(outcomes)]
    for name, (value, most) in measures.items():
        least = hog.must_reach.get(name, 0)
        problems += failing(
            {f"{name}: {value:g} is not within {least:g} to {most:g}": least <= value <= most}
        )
    problems += [f"{name} took over a second" for name, wait in waits.items() if wait > 1]
    problems += failing({"the revocation is not recorded": b'"kind":"revocation"' in ledger})
    met = ", ".join(f'{outcomes.get(each, 0):,} of "{each}"' for each in hog.must_meet)
    sizes = ", ".join(
        f"{name} {value:.0f} MiB" for name, (value, _) in measures.items() if name != "processes"
    )
    times = ", ".join(f"{name} {wait * 1000:.0f} ms" for name, wait in waits.items())
    return f"{met}; processes {len(inside)}, {sizes}; {times}", problems + flaw_in(session.ledger)


def _timed(act: Callable[[], object]) -> float:
    began = time.monotonic()
    act()
    return time.monotonic() - began


def _inside(supervisor: int) -> list[psutil.Process]:
    """The hog's own processes, oldest first."""
    found = []
    for pid in descendants(supervisor):
        with suppress(psutil.NoSuchProcess):
            if (process := psutil.Process(pid)).name() == "python3":
                found.append(process)
    return found


def _private_mebibytes(processes: list[psutil.Process]) -> float:
    """Only the newest grows. It is read first, so what it takes over from another is not counted twice."""
    total = 0
    for process in reversed(processes):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().uss
    return total / MEBIBYTE
