"""Time starting a program in a session with exec rules, beside one with none.

Each session runs the same small server, which spawns a program when asked and waits for it. The sessions take
turns, so a change in the machine's load falls on all alike.
"""

import argparse
import json
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from timing import Timing, describe_machine, interleave

TARGET_MS = 0.3
BATCH = 20
PLAIN = "no exec rule"
SERVER = f"""
import os, sys
for line in sys.stdin:
    argv = line.split()
    codes = [os.waitpid(os.posix_spawn(argv[0], argv, os.environ), 0)[1] for _ in range({BATCH})]
    print(max(codes), flush=True)
"""
FORBID = 'extends = ["default"]\nforbid.execute = [{ resource = "git", arguments = ["push *"] }]'
# Each case: its profile, and the call that is timed.
CASES = {
    PLAIN: ('extends = ["default"]', "/bin/true a"),
    "a forbid on another program": (FORBID, "/bin/true a"),
    "granted by argument": (
        'needs.execute = [{ resource = "/bin/true", arguments = ["a *"] }]',
        "/bin/true a",
    ),
    "a free descendant": ('needs.execute = [{ resource = "@command", descendants = "any" }]', "/bin/true a"),
}


def session(stack: ExitStack, root: Path, profile: str, call: str) -> Callable[[], None]:
    with tempfile.NamedTemporaryFile("w", suffix=".toml", dir=root, delete=False) as file:
        file.write(f"version = 1\n{profile}\n")
    capwrap = Path(sysconfig.get_path("scripts"), "capwrap")
    process = subprocess.Popen(
        [capwrap, "run", "-p", file.name, "--", sys.executable, "-c", SERVER],
        cwd=root / "workspace",
        env={"HOME": str(root / "home"), "PATH": "/usr/bin:/bin"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    stack.enter_context(process)

    def batch() -> None:
        print(call, file=process.stdin, flush=True)
        if not process.stdout or process.stdout.readline() != "0\n":
            sys.exit(f"{call} failed under:\n{profile}")

    return batch


def measure(rounds: int) -> dict[str, Timing]:
    with (
        tempfile.TemporaryDirectory(prefix="capwrap-benchmark-", dir="/var/tmp") as top,
        ExitStack() as stack,
    ):
        for name in ("home", "workspace"):
            Path(top, name).mkdir()
        batches = interleave({name: session(stack, Path(top), *case) for name, case in CASES.items()}, rounds)
    return {name: Timing(*(each / BATCH for each in timing)) for name, timing in batches.items()}


def print_table(timings: dict[str, Timing], rounds: int) -> None:
    print(f"{describe_machine()}; {rounds} rounds of {BATCH} spawns\n")
    print("| Case | Median | Quartiles | Added | Ratio |\n|---|--:|--:|--:|--:|")
    base = timings[PLAIN].median
    for name, (low, median, high) in timings.items():
        print(
            f"| {name} | {median:.2f} ms | {low:.2f} to {high:.2f} ms | {median - base:.2f} ms | {median / base:.2f} |"
        )
    over = max(timing.median for timing in timings.values()) - base - TARGET_MS
    print(f"\nTarget, at most {TARGET_MS} ms added: {f'MISSED by {over:.2f} ms' if over > 0 else 'met'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=200, help="timed batches of each case (default 200)")
    parser.add_argument("--json", action="store_true", help="print milliseconds as JSON")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    timings = measure(options.rounds)
    if options.json:
        cases = {name: timing._asdict() for name, timing in timings.items()}
        print(json.dumps({"machine": describe_machine(), "rounds": options.rounds, "cases": cases}, indent=2))
    else:
        print_table(timings, options.rounds)


if __name__ == "__main__":
    main()
