"""Real work, confined and not. Each is timed from inside, so the launch is left out."""

import random
import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

from comparison import Row

JOBS = {
    "A compile": "make --silent --always-make",
    "A test run": "/usr/bin/python3 -B -m unittest discover --start-directory checks",
    "`git grep` in 20,000 files": "for n in 1 2 3 4 5; do git grep --threads 1 --count needle; done",
}
WAYS = {
    "unconfined": [],
    "namespaces": ["capwrap", "run", "--"],
    "landlock": ["capwrap", "run", "--isolation", "landlock", "--"],
}
UNIT = "#include <stdio.h>\n#include <stdlib.h>\n" + "".join(
    f'int f{n}_NAME(int x) {{ for (int i = 0; i < x; i++) printf("%d", abs(i * {n})); return x; }}\n'
    for n in range(12)
)
CHECK = """
import json, pathlib, shutil, subprocess, unittest

class Files(unittest.TestCase):
    def test_round_trip(self):
        folder = pathlib.Path("scratch")
        folder.mkdir()
        for n in range(20):
            (folder / str(n)).write_text(json.dumps(list(range(2000))))
            self.assertEqual(len(json.loads((folder / str(n)).read_text())), 2000)
        subprocess.run(["ls", folder], stdout=subprocess.DEVNULL, check=True)
        shutil.rmtree(folder)
"""


def rows(root: Path, quick: bool) -> Iterator[Row]:
    _furnish(root / "workspace", 200 if quick else 20_000)
    order = random.Random(0)
    for job, script in JOBS.items():
        samples: dict[str, list[float]] = {way: [] for way in WAYS}
        for _ in range(2 if quick else 21):
            for way in order.sample(list(WAYS), len(WAYS)):
                samples[way].append(_seconds(WAYS[way], script))
        bare, own, other = (statistics.median(samples[way][1:]) for way in WAYS)
        yield Row(f"{job}, `namespaces`", f"{own:.2f} s", own / bare, "unconfined", most=1.03)
        yield Row(f"{job}, `landlock`", f"{other:.2f} s", other / bare, "unconfined")


def _seconds(prefix: list[str], script: str) -> float:
    timed = f"set -e; began=$EPOCHREALTIME; {{ {script}; }} >/dev/null 2>&1; echo $began $EPOCHREALTIME"
    done = subprocess.run([*prefix, "bash", "-c", timed], capture_output=True, text=True, check=True)
    began, ended = map(float, done.stdout.split())
    return ended - began


def _furnish(workspace: Path, files: int) -> None:
    (workspace / "checks").mkdir()
    for at in range(16):
        (workspace / f"unit{at}.c").write_text(UNIT.replace("NAME", str(at)))
    for at in range(40):
        (workspace / f"checks/test_{at}.py").write_text(CHECK)
    (workspace / "Makefile").write_text("CFLAGS = -O2\nall: $(patsubst %.c,%.o,$(wildcard *.c))\n")
    for at in range(files):
        path = workspace / f"tree/{at // 2000}/{at // 50 % 40}/{at}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"line {at} of hay\n" * 200 + "needle\n" * (at % 100 == 0))
    subprocess.run(["git", "add", "--all"], check=True)
