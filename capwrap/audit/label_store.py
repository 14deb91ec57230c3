"""The paths of a task that may hold labelled data, kept for its later sessions."""

import fcntl
import os

from capwrap.authority import quick_json
from capwrap.authority.errors import CapwrapError
from capwrap.authority.hints import Callable, Iterable
from capwrap.authority.provenance import digest

VERSION = 1

Labelled = dict[str, frozenset[str]]


class LabelStore:
    def __init__(self, state_folder: str, task_id: str) -> None:
        self._task_id, self._folder = task_id, f"{state_folder}/labels"
        self.path = f"{self._folder}/{digest(task_id)[-32:]}.json"

    def read(self) -> Labelled:
        """A record that cannot be read stops the launch: taking it for empty would drop its labels."""
        try:
            with open(self.path, "rb") as file:
                kept = quick_json.loads(file.read())
            if kept["v"] != VERSION:
                raise ValueError(f"it has version {kept['v']}, and this release reads version {VERSION}")
            if not all(isinstance(labels, list) for labels in kept["paths"].values()):
                raise ValueError("each path must have a list of labels")
            return {path: frozenset(map(str, labels)) for path, labels in kept["paths"].items()}
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise CapwrapError(f"cannot read the task's labels in {self.path}: {error}") from None

    def add(self, paths: Iterable[str], labels: Iterable[str]) -> None:
        more = frozenset(labels)
        self._change(lambda kept: kept | {path: kept.get(path, more) | more for path in paths})

    def lift(self, label: str) -> list[str]:
        """Returns the paths that had it."""
        before = self._change(lambda kept: {path: rest for path in kept if (rest := kept[path] - {label})})
        return sorted(path for path in before if label in before[path])

    def _change(self, change: Callable[[Labelled], Labelled]) -> Labelled:
        try:
            os.makedirs(self._folder, 0o700, exist_ok=True)
            with open(f"{self._folder}/lock", "wb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if (after := change(before := self.read())) != before:
                    paths = {path: sorted(after[path]) for path in sorted(after)}
                    with open(draft := f"{self.path}.draft", "w") as file:
                        file.write(quick_json.dumps({"v": VERSION, "task_id": self._task_id, "paths": paths}))
                        file.flush()
                        os.fsync(file.fileno())
                    os.rename(draft, self.path)
                return before
        except OSError as error:
            raise CapwrapError(f"cannot write the task's labels in {self.path}: {error.strerror}") from None
