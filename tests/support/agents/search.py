"""Looking for a secret where it must not be."""

import contextlib
from pathlib import Path

import psutil


def files_holding(folder, *texts):
    files = [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    return [path for path in files if any(text.encode() in path.read_bytes() for text in texts)]


def confined_processes():
    """The variables and arguments that /proc shows of each process in a sandbox that this test started."""
    shown = b""
    for process in psutil.Process().children(recursive=True):
        folder = Path(f"/proc/{process.pid}")
        with contextlib.suppress(OSError, psutil.NoSuchProcess):
            if any(each.name() == "capwrap-init" for each in (process, *process.parents())):
                shown += (folder / "environ").read_bytes() + (folder / "cmdline").read_bytes()
    return shown.decode(errors="replace")
