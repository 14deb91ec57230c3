"""The parts of `benchmarks/compare`. Each has a function `rows(root, quick)`, called in a fresh workspace."""

import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Row(NamedTuple):
    measure: str
    figure: str
    ratio: float | None = None
    against: str = ""
    most: float | None = None
    least: float | None = None

    def line(self) -> str:
        ratio = "" if self.ratio is None else f"{self.ratio:.2f} x {self.against}"
        target = f"at most {self.most:g}" if self.most else f"above {self.least:g}" if self.least else ""
        met = self.ratio is not None and (self.least or 0) < self.ratio <= (self.most or self.ratio)
        verdict = target and ("met" if met else "missed")
        return f"| {self.measure} | {self.figure} | {ratio} | {target} | {verdict} |"


def launcher(*argv: str, cwd: Path | None = None) -> Callable[[], object]:
    def launch() -> None:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, cwd=cwd, check=False)
        if done.returncode:
            raise RuntimeError(f"{argv[0]} exited {done.returncode}: {done.stderr.decode()}")

    return launch


def srt(root: Path, *domains: str) -> list[str]:
    settings = {
        "network": {"allowedDomains": domains, "deniedDomains": []},
        "filesystem": {"denyRead": [], "allowWrite": ["."], "denyWrite": []},
    }
    (root / "srt.json").write_text(json.dumps(settings))
    return ["srt", "--settings", str(root / "srt.json")]
