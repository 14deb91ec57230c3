"""How long a revocation takes through the API, with and without holders, and how late a time runs out.

Usage: python benchmarks/revoke.py [--rounds N] [--json]
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from timing import Timing, describe_machine

import capwrap

HOLDERS = 100
SECONDS = 1
# Each line names a file for the holders to open, or a path to watch until it has gone.
AGENT = """
while read -r verb path; do
    case $verb in
    hold) i=0; while [ $i -lt %d ]; do { sleep 600 & } 3<"$path"; i=$((i + 1)); done; sleep 0.3 ;;
    watch) while [ -e "$path" ]; do sleep 0.002; done ;;
    esac
    echo done
done 2>/dev/null
"""
PROFILE = """
extends = ["default"]
start = "idle"
needs.read = {granted}
states.idle.next = ["timed"]
states.timed = {{ read = [{{ resource = "../timed", time = "{seconds}s" }}], next = ["idle"] }}
"""


def tell(session: capwrap.Session, line: str) -> None:
    session.stdin.write(f"{line}\n")
    session.stdin.flush()
    assert session.stdout.readline() == "done\n"


def elapsed(act: Callable[[], object]) -> float:
    started = time.perf_counter()
    act()
    return (time.perf_counter() - started) * 1000


def revocation(session: capwrap.Session, folder: Path, holders: int) -> float:
    if holders:
        tell(session, f"hold {folder}/file")
    changes = []
    taken = elapsed(lambda: changes.append(session.revoke("read", folder)))
    assert len(changes[0].ended) == holders
    return taken


def lateness(session: capwrap.Session) -> float:
    """From before the advance that starts the time until the agent has seen the path go: an upper bound."""

    def wait_out() -> None:
        session.advance("timed")
        tell(session, "watch ../timed")

    taken = elapsed(wait_out)
    session.advance("idle")
    return taken - SECONDS * 1000


def one_round(root: Path) -> dict[str, float]:
    """In a session of its own, since a revocation lasts. Its first call loads the supervisor's modules."""
    with capwrap.spawn(
        ["sh", "-c", AGENT % HOLDERS],
        profile=str(root / "profile.toml"),
        cwd=root / "workspace",
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as session:
        tell(session, "ready")
        return {
            "a session's first call, a revoke": revocation(session, root / "first", 0),
            "revoke, no holder": revocation(session, root / "free", 0),
            "a call that changes nothing": elapsed(session.status),
            f"revoke, {HOLDERS} holders": revocation(session, root / "held", HOLDERS),
            "expiry, late by": lateness(session),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--json", action="store_true")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        root = Path(folder).resolve()
        for name in ("home", "workspace", "first", "free", "held", "timed"):
            (root / name).mkdir()
            (root / name / "file").touch()
        granted = json.dumps(["../first", "../free", "../held"])
        (root / "profile.toml").write_text(PROFILE.format(granted=granted, seconds=SECONDS))
        os.environ.update(HOME=str(root / "home"), XDG_STATE_HOME=str(root / "state"))
        rounds = [one_round(root) for _ in range(asked.rounds)]
    cases = {name: Timing(*statistics.quantiles([each[name] for each in rounds], n=4)) for name in rounds[0]}
    if asked.json:
        print(
            json.dumps({"machine": describe_machine(), "cases": {k: v._asdict() for k, v in cases.items()}})
        )
        return
    for name, timing in cases.items():
        print(
            f"{name:34}{timing.median:8.1f} ms  ({timing.first_quartile:.1f} to {timing.third_quartile:.1f})"
        )
    print(f"{asked.rounds} rounds on {describe_machine()}")


if __name__ == "__main__":
    main()
