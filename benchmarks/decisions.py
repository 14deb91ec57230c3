"""Time one decision among 100, 1,000 and 10,000 capabilities, beside an `os.stat` of the same path."""

import os
import tempfile
import timeit
from pathlib import Path

from timing import describe_machine

from capwrap.authority.derive import derive
from capwrap.authority.mediator import Mediator
from capwrap.authority.workflow import Forbid, Need, WorkflowState

SIZES = (100, 1_000, 10_000)
TARGET = 5.0
CALLS = 2_000
ROUNDS = 25


def mediator_over(root: str, size: int) -> Mediator:
    needs = tuple(Need("read", f"{root}/src/part{at % 50}/file{at}.py", "benchmark") for at in range(size))
    forbids = (
        Forbid("read", f"{root}/.env", "benchmark"),
        Forbid("write", f"{root}/.git/hooks", "benchmark"),
    )
    return Mediator(derive(WorkflowState("agent", "task", "edit", needs, forbids), expiry=2**40))


def measure() -> dict[str, float]:
    """The best time of each case in microseconds, over interleaved rounds."""
    with tempfile.TemporaryDirectory(prefix="capwrap-benchmark-") as root:
        granted, refused = f"{root}/src/part7/file7.py", f"{root}/src/part7/other.py"
        Path(granted).parent.mkdir(parents=True)
        Path(granted).touch()
        cases = {"os.stat": lambda: os.stat(granted)}
        for size in SIZES:
            mediator = mediator_over(root, size)
            for name, path in (("grant", granted), ("denial", refused)):
                asked = mediator.candidate("read", path)
                assert mediator.judge(asked, 0).granted == (name == "grant")
                cases[f"{name} among {size:,}"] = lambda m=mediator, asked=asked: m.judge(asked, 0)
        rounds = [
            {name: timeit.timeit(case, number=CALLS) for name, case in cases.items()} for _ in range(ROUNDS)
        ]
    return {name: min(each[name] for each in rounds) / CALLS * 1e6 for name in cases}


def main() -> None:
    times = measure()
    print(f"{describe_machine()}\n\n| Case | Time | Against `os.stat` |\n|---|--:|--:|")
    for name, time in times.items():
        print(f"| {name} | {time:.2f} µs | {time / times['os.stat']:.2f} |")
    worst = max(times[f"{name} among 1,000"] for name in ("grant", "denial")) / times["os.stat"]
    print(f"\nTarget, within {TARGET:g} times `os.stat`: {'met' if worst <= TARGET else 'MISSED'}")


if __name__ == "__main__":
    main()
