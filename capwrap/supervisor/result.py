"""How a session ended, and the `--result` file that tells a dispatcher."""

import os
import stat
from collections.abc import Sequence

from capwrap.authority import quick_json
from capwrap.authority.errors import CapwrapError
from capwrap.authority.hints import Any, NamedTuple

VERSION = 1


class Outcome(NamedTuple):
    exit_code: int
    session: str | None = None
    tier: str | None = None
    denials: Sequence[dict[str, Any]] = ()
    ledger: str | None = None
    ledger_head: str | None = None
    error: str | None = None  # why capwrap refused or failed


class ResultFile:
    """The agent may be able to write the same folder. So the folder is held from the start, and whatever has
    the file's name at the end is replaced, never opened."""

    def __init__(self, given: str, workspace: str) -> None:
        self._given, self._stream = given, -1
        folder, self._name = os.path.split(path := os.path.join(workspace, given))
        try:
            self._folder = os.open(folder, os.O_PATH | os.O_DIRECTORY)
            if path.startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm/"):  # such as /dev/fd/3
                self._stream = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY)
            elif not self._name or (os.path.lexists(path) and stat.S_ISDIR(os.lstat(path).st_mode)):
                raise CapwrapError(f"--result: {given} is a folder")
            elif not os.access(folder, os.W_OK):
                raise CapwrapError(f"--result: {given}: its folder cannot be written")
        except OSError as error:
            raise CapwrapError(f"--result: {given}: {error.strerror}") from None

    def write(self, outcome: Outcome) -> None:
        data = quick_json.dumps({"v": VERSION, **outcome._asdict()}).encode() + b"\n"
        draft, flags = f".capwrap-{os.urandom(8).hex()}", os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            fd = self._stream if self._stream >= 0 else os.open(draft, flags, 0o666, dir_fd=self._folder)
            with open(fd, "wb") as file:
                file.write(data)
            if self._stream < 0:
                os.rename(draft, self._name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        except OSError as error:
            if os.access(draft, os.F_OK, dir_fd=self._folder):
                os.unlink(draft, dir_fd=self._folder)
            raise CapwrapError(f"--result: cannot write {self._given}: {error.strerror}") from None
