"""The parts of `stress.py`. Each is a function of a fresh folder and a scale, and yields trials."""

import os
import time
from pathlib import Path

import psutil

from capwrap.audit import reading

Trial = tuple[str, str, list[str]]  # what was tried, what was measured, and what went wrong
SERVER, SPARE = "capwrap-server", "capwrap-spare"


def survivors(patience: float = 2.0) -> list[psutil.Process]:
    """The descendants that are still there after a while, apart from the fork server and its spare."""
    deadline = time.monotonic() + patience
    while True:
        left = []
        for process in psutil.Process().children(recursive=True):
            try:
                if process.status() == psutil.STATUS_ZOMBIE and process.ppid() == os.getpid():
                    os.waitpid(process.pid, os.WNOHANG)
                elif process.name() != SERVER and not is_spare(process):
                    left.append(process)
            except (psutil.NoSuchProcess, ChildProcessError):
                continue
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(0.01)


def is_spare(process: psutil.Process) -> bool:
    return any(each.name() == SPARE for each in (process, *process.parents()[:2]))


def flaw_in(ledger: Path | str, may_lack_its_end: bool = False) -> list[str]:
    try:
        reading.verify(str(ledger))
    except reading.BrokenLedger as error:
        return [] if may_lack_its_end and "the end is missing" in str(error) else [str(error)]
    return []
