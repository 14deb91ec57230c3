"""Time `capwrap run -- true` beside a bare interpreter and bubblewrap.

Run it with the Python of a venv into which pip has installed capwrap (not with -e):

    python3 -m venv /var/tmp/bench && /var/tmp/bench/bin/pip install .
    /var/tmp/bench/bin/python benchmarks/startup.py
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path

from timing import Timing, describe_machine, interleave

import capwrap

INTERPRETER = "python -c pass"
COMMAND = "capwrap run -- true"
TARGET = 6.0

# The same namespaces and a like root, with no policy, Landlock, seccomp or ledger.
BUBBLEWRAP = (
    "--unshare-all --die-with-parent --ro-bind /usr /usr --ro-bind-try /bin /bin --ro-bind-try /lib /lib "
    "--ro-bind-try /lib64 /lib64 --proc /proc --dev /dev --tmpfs /tmp"
)


def enter_workspace(root: Path) -> None:
    """Move to a new git repository, with a home and state of its own, as a user's project would have."""
    for name in ("home", "workspace"):
        (root / name).mkdir()
    (root / "home/.gitconfig").write_text("[user]\nname = Benchmark\nemail = benchmark@example.test\n")
    os.environ.clear()
    os.environ.update(HOME=str(root / "home"), PATH=f"{sysconfig.get_path('scripts')}:/usr/bin:/bin")
    os.chdir(root / "workspace")
    subprocess.run(["git", "init", "--quiet"], check=True)


def launcher(*argv: str) -> Callable[[], object]:
    return lambda: subprocess.run(argv, stdin=subprocess.DEVNULL, check=True)


def library_call() -> None:
    status = capwrap.run(["true"], stdin=subprocess.DEVNULL).returncode
    if status != 0:
        sys.exit(f"capwrap.run(['true']) exited {status}")


def measure(bwrap: str, rounds: int) -> dict[str, Timing]:
    script, here = str(Path(sysconfig.get_path("scripts"), "capwrap")), os.getcwd()
    cases = {
        INTERPRETER: launcher(sys.executable, "-c", "pass"),
        "bwrap true": launcher(bwrap, *BUBBLEWRAP.split(), "--bind", here, here, "true"),
        COMMAND: launcher(script, "run", "--", "true"),
        "capwrap.run(), warm": library_call,
    }
    return interleave(cases, rounds)


def print_table(timings: dict[str, Timing], rounds: int) -> None:
    print(f"{describe_machine()}; {rounds} rounds\n")
    print(f"| Case | Median | Quartiles | Against `{INTERPRETER}` |\n|---|--:|--:|--:|")
    base = timings[INTERPRETER].median
    for name, (low, median, high) in timings.items():
        print(f"| `{name}` | {median:.1f} ms | {low:.1f} to {high:.1f} ms | {median / base:.2f} |")
    verdict = "met" if timings[COMMAND].median <= TARGET * base else "MISSED"
    print(f"\nTarget, `{COMMAND}` within {TARGET:g} times the interpreter: {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=200, help="timed launches of each case (default 200)")
    parser.add_argument("--json", action="store_true", help="print milliseconds as JSON")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    bwrap = shutil.which("bwrap") or sys.exit("bwrap is not on PATH; install bubblewrap")
    if not Path(capwrap.__file__).is_relative_to(sysconfig.get_path("purelib")):
        print("capwrap is not installed from a wheel, so these figures are not a user's", file=sys.stderr)

    with tempfile.TemporaryDirectory(prefix="capwrap-benchmark-", dir="/var/tmp") as root:
        enter_workspace(Path(root))
        timings = measure(bwrap, options.rounds)
    if options.json:
        cases = {name: timing._asdict() for name, timing in timings.items()}
        print(json.dumps({"machine": describe_machine(), "rounds": options.rounds, "cases": cases}, indent=2))
    else:
        print_table(timings, options.rounds)


if __name__ == "__main__":
    main()
