"""Answers kept on disk, one file for each question. A damaged or unwritable cache only costs time."""

import hashlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# A version manager's shim stays the same while the client behind it changes, and an index can move its
# downloads, so every answer expires.
LIFETIME = 7 * 24 * 3600
FAILURE_LIFETIME = 300

Answer = dict[str, Any]


def remembered(folder: Path, question: object, ask: Callable[[], Answer]) -> Answer:
    """Return the kept answer, or ask. An answer with a "failure" key is kept only briefly."""
    path = folder / f"{hashlib.sha256(json.dumps(question).encode()).hexdigest()[:32]}.json"
    answer = _load(path)
    if answer is None:
        answer = ask()
        _store(path, answer)
    return answer


def _load(path: Path) -> Answer | None:
    try:
        answer = json.loads(path.read_bytes())
        age = time.time() - path.stat().st_mtime
    except (OSError, ValueError):
        return None
    if isinstance(answer, dict) and age < (FAILURE_LIFETIME if "failure" in answer else LIFETIME):
        return answer
    return None


def _store(path: Path, answer: Answer) -> None:
    partial = path.with_suffix(f".{os.urandom(6).hex()}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial.write_text(json.dumps(answer))
        partial.replace(path)
    except OSError:
        pass
