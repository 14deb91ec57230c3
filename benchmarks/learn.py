"""Learn a profile for each of three workloads, count the files in reach under it, and time `--watch`.

Files are counted from inside, by `find`. From the repository's root, with the dev dependencies installed:

    PYTHONPATH=. python benchmarks/learn.py
"""

import argparse
from functools import partial

from timing import describe_machine, interleave

from tests.support.box import CAPWRAP, Box, ordinary_user
from tests.support.workloads import LEARN, LEARNED, WORKLOADS

# The session's own places hold nothing of the host's.
OWN_PLACES = ["(", "-path", "/proc", "-o", "-path", "/dev", "-o", "-path", "/tmp", ")", "-prune", "-o"]


def reach(box: Box, profiles: list[str]) -> str:
    """Regular files in the workspace that can be read and written, and those readable elsewhere."""

    def files(test: str) -> tuple[int, int]:
        options = [*(f"--profile={name}" for name in profiles), "--home=ephemeral"]
        result = box.run(
            *("find", "/", *OWN_PLACES, "-type", "f", test, "-print0"),
            options=options,
            env={"ANTHROPIC_API_KEY": "made-up"},
            errors="replace",
        )
        assert result.returncode in (0, 1), result.stderr  # 1 is for a folder that it may not enter
        paths = [path for path in result.stdout.split("\0")[:-1] if not path.endswith("/learned.toml")]
        inside = sum(path.startswith(f"{box.workspace}/") for path in paths)
        return inside, len(paths) - inside

    readable, elsewhere = files("-readable")
    return f"{readable} | {files('-writable')[0]} | {elsewhere:,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7, help="of each timing; 0 leaves them out")
    parser.add_argument("--show", action="store_true", help="print the learned profiles too")
    arguments = parser.parse_args()
    print(describe_machine())
    print("| Workload | Profile | Readable | Writable | Readable elsewhere | Time with `--watch` |")
    for name, workload in WORKLOADS.items():
        with Box(*ordinary_user()) as box, workload(box) as (work, _):
            work(LEARN)
            work(LEARNED)
            text = (box.workspace / "learned.toml").read_text()
            default = ["default", "claude"] if name == "agent session" else ["default"]
            counts, cost = (reach(box, default), reach(box, ["learned.toml"])), ""
            if arguments.rounds > 1:
                flags = {"plain": [], "watched": ["--watch"]}
                cases = {key: partial(work, [CAPWRAP, "run", *flags[key], "--"]) for key in flags}
                times = interleave(cases, arguments.rounds, warm_up=1)
                plain, watched = times["plain"].median, times["watched"].median
                cost = f"{watched / plain:.1f} times {plain:.0f} ms"
        print(f"| {name} | {', '.join(default)} | {counts[0]} | {cost} |")
        print(f"| | learned, {len(text.splitlines())} lines | {counts[1]} | |")
        print(text * arguments.show, end="", flush=True)


if __name__ == "__main__":
    main()
