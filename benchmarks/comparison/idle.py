"""What a session costs while its command sleeps."""

import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from comparison import Row

MOST_MIB = 25


def rows(root: Path, quick: bool) -> Iterator[Row]:
    command = ["capwrap", "run", "--connect", "api.example.test:443", "--", "sh", "-c", "echo; exec cat"]
    subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True
    )  # fills the caches
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as session:
        assert session.stdout
        session.stdout.readline()
        time.sleep(0.5)
        supervisor = psutil.Process(session.pid)
        own = [supervisor, *(each for each in supervisor.children(recursive=True) if each.name() != "cat")]
        before, seconds = _switches(own), 1 if quick else 20
        time.sleep(seconds)
        woken = _switches(own) - before
        try:
            mebibytes = sum(each.memory_full_info().pss for each in own) / 2**20
            yield Row(
                f"Idle PSS of capwrap's {len(own)} processes",
                f"{mebibytes:.1f} MiB",
                mebibytes / MOST_MIB,
                "25 MiB",
                most=1,
            )
        except psutil.AccessDenied:  # the keeper and init are not dumpable
            yield Row("Idle PSS", "only root can read it")
        yield Row(f"Wake-ups in {seconds} s of idling", str(woken))


def _switches(processes: list[psutil.Process]) -> int:
    statuses = [
        path.read_text() for each in processes for path in Path(f"/proc/{each.pid}/task").glob("*/status")
    ]
    return sum(
        int(line.split()[1]) for status in statuses for line in status.splitlines() if "ctxt_switches" in line
    )
