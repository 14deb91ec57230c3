"""Profiles to run under, and what the host looks like afterwards."""

import json
import textwrap
import time


def profile(box, text, extends="default"):
    """Write a profile outside the workspace, and return the options that choose it."""
    path = box.write(box.root / "profile.toml", f'extends = ["{extends}"]\n{textwrap.dedent(text)}')
    return "-p", str(path)


def snapshot(tree):
    """Every name in a tree, with its mode, time and content."""
    return {
        path: (path.lstat().st_mode, path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in tree.rglob("*")
    }


def records_in(ledger, kind):
    """A ledger's records of one kind. Its last line may be half written."""
    *lines, _ = ledger.read_text().split("\n")
    return [record for record in map(json.loads, lines) if record["kind"] == kind]


def records(box, kind):
    """The latest session's ledger records of one kind."""
    return records_in(max((box.state / "capwrap/ledgers").iterdir()), kind)


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
