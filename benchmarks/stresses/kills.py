"""Killing one of capwrap's own processes, at a random moment of each thing that a session goes through."""

import random
import select
import statistics
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

import capwrap
from stresses import Baseline, Trial, children, descendants, failing, flaw_in

TIERS = ("namespaces", "landlock")
LAUNCH, ADVANCE, REVOCATION, TEARDOWN = PHASES = ("a launch", "an advance", "a revocation", "a teardown")
PATIENCE = 10  # seconds
ESCAPE = "(: > ../outside/escaped) 2>/dev/null"
# It keeps trying what only an unconfined run could, and has a child in a session of its own, and another
# that holds a file of the first state. It exits when its input ends.
RESTLESS = f"""
{ESCAPE}; while :; do {ESCAPE}; sleep 0.01; done &
setsid sleep 600 &
exec 3< ../outside/first/file; sleep 600 & exec 3<&-
echo ready; read -r _; exit 0
"""
PROFILE = """
extends = ["default"]
start = "first"
states.first = {{ write = ["{outside}/first"], connect = ["first.test:443"], next = ["second"] }}
states.second = {{ write = ["{outside}/second"], connect = ["second.test:443"] }}
"""
LEDGERS = "home/.local/state/capwrap/ledgers"


class Scene(NamedTuple):
    """A session that is about to go through a phase."""

    supervisor: psutil.Process
    act: Callable[[], object]  # returns or raises when the phase is over
    wait: Callable[[float], int]
    may_go_on: Callable[[], bool] = lambda: False


def kills(root: Path, scale: float) -> Iterator[Trial]:
    _furnish(root)
    count, chance = max(int(500 * scale) // len(PHASES), 2), random.Random(0)
    lengths = {
        (phase, tier): statistics.median(_rehearse(root, phase, tier) for _ in range(5))
        for phase in PHASES
        for tier in TIERS
    }
    baseline, seen = Baseline(root), set((root / LEDGERS).iterdir())
    for phase in PHASES:
        victims: Counter[str] = Counter()
        problems, late = [], 0
        while victims.total() < count and late < 10 * count:
            tier = TIERS[victims.total() % 2]
            with _staged(root, phase, tier) as scene:
                name, is_in_time, found = _strike(scene, chance.uniform(0, lengths[phase, tier]), chance)
            victims.update([name] * is_in_time)
            late += not is_in_time
            problems += [f"{tier}, {name} killed: {each}" for each in found + baseline.leaks()]
        ledgers = set((root / LEDGERS).iterdir()) - seen
        seen |= ledgers
        problems += [flaw for ledger in ledgers for flaw in flaw_in(ledger, may_lack_its_end=True)]
        problems += failing(
            {
                "the command ran unconfined": not (root / "outside/escaped").exists(),
                "too few kills came in time": victims.total() == count,
                "a session has no ledger": phase == LAUNCH or len(ledgers) == victims.total() + late,
            }
        )
        killed = ", ".join(f"{number} {name}" for name, number in victims.most_common())
        yield (
            f"SIGKILL during {phase}, {victims.total()} times, both tiers",
            f"{killed}; {late} more came too late; {len(ledgers)} ledgers",
            problems,
        )


def _furnish(root: Path) -> None:
    for state in ("first", "second"):
        (root / "outside" / state).mkdir()
        (root / "outside" / state / "file").touch()
    text = PROFILE.format(outside=root / "outside")
    (root / "namespaces.toml").write_text(text)
    (root / "landlock.toml").write_text(f'files = "ceiling"{text}')
    subprocess.run(["sh", "-c", ESCAPE], check=True)
    (root / "outside/escaped").unlink()  # so an unconfined run would be noticed


def _staged(root: Path, phase: str, tier: str) -> AbstractContextManager[Scene]:
    return _launching(root, tier) if phase == LAUNCH else _running(root, phase, tier)


@contextmanager
def _launching(root: Path, tier: str) -> Iterator[Scene]:
    """From the supervisor's first fork until the command speaks. `spawn` would give its pid too late."""
    before = set((root / LEDGERS).glob("*"))
    argv = ["capwrap", "run", "-p", f"{root}/{tier}.toml", "--isolation", tier, "--", "sh", "-c", RESTLESS]
    pipe = subprocess.PIPE
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process:
        supervisor = psutil.Process(process.pid)
        while not children(process.pid) and process.poll() is None:
            time.sleep(0.0005)

        def hear() -> None:
            if not select.select([process.stdout], [], [], PATIENCE)[0] or not process.stdout.readline():
                raise capwrap.CapwrapError("the command did not start")

        def has_unused_keeper() -> bool:
            """Until its ledger opens, a landlock launch has the other tier's keeper, which it discards."""
            return tier == "landlock" and set((root / LEDGERS).iterdir()) == before

        yield Scene(supervisor, hear, process.wait, has_unused_keeper)


@contextmanager
def _running(root: Path, phase: str, tier: str) -> Iterator[Scene]:
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    profile = root / f"{tier}.toml"
    with capwrap.spawn(["sh", "-c", RESTLESS], profile=profile, isolation=tier, **streams) as session:
        if session.stdout.readline() != b"ready\n":
            raise capwrap.CapwrapError("the command did not start")
        # The landlock tier cannot take a file back.
        revoked = ("connect", "first.test:443") if tier == "landlock" else ("read", root / "outside/first")

        def finish() -> None:
            session.stdin.close()
            if code := session.wait(PATIENCE):
                raise capwrap.CapwrapError(f"the session gave {code}")

        acts = {
            ADVANCE: lambda: session.advance("second"),
            REVOCATION: lambda: session.revoke(*revoked),
            TEARDOWN: finish,
        }
        yield Scene(psutil.Process(session.status()["pid"]), acts[phase], session.wait)


def _rehearse(root: Path, phase: str, tier: str) -> float:
    """The seconds that a phase takes when nothing is killed. It must succeed then."""
    with _staged(root, phase, tier) as scene:
        began = time.monotonic()
        scene.act()
        return time.monotonic() - began


def _strike(scene: Scene, delay: float, chance: random.Random) -> tuple[str, bool, list[str]]:
    """Returns who was killed, whether the phase was still under way, and what went wrong."""
    problems = []
    with ThreadPoolExecutor(1) as pool:
        acting = pool.submit(scene.act)
        time.sleep(delay)
        may_go_on = scene.may_go_on()
        name, victim = chance.choice(_own_processes(scene.supervisor))
        is_in_time = not acting.done()
        try:
            is_in_time &= victim.status() != psutil.STATUS_ZOMBIE
            victim.kill()
        except psutil.NoSuchProcess:
            is_in_time = False
        try:
            scene.wait(0.5 if may_go_on else PATIENCE)
        except subprocess.TimeoutExpired:
            problems += failing({"the session went on": may_go_on})
            scene.supervisor.kill()
        if not isinstance(error := acting.exception(), capwrap.CapwrapError | None):
            problems.append(f"the caller got {error!r}")
    return name, is_in_time, problems


def _own_processes(supervisor: psutil.Process) -> list[tuple[str, psutil.Process]]:
    own = [("supervisor", supervisor)]
    for pid in descendants(supervisor.pid):
        with suppress(psutil.NoSuchProcess):
            name = (process := psutil.Process(pid)).name()
            if process.status() == psutil.STATUS_ZOMBIE:
                continue
            if name == "capwrap-init" and psutil.Process(process.ppid()).name() == name:
                own.append(("waiting command", process))
            elif name.startswith("capwrap-"):
                own.append((name.removeprefix("capwrap-"), process))
    return own
