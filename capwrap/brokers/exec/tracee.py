"""One thread on its way through an execve, and what /proc says of it at the exec stop.

The kernel takes longer to load a program than the broker takes to open these files, so they are opened
meanwhile. Each is read at the stop, and gives what is true then. A traced pid is never given out again.
"""

import os

from capwrap.brokers.exec import processes
from capwrap.brokers.exec.processes import ENCODING, Process, contents
from capwrap.kernel import ptrace
from capwrap.kernel.process import STAT_SIZE, stat_fields

_LINK = os.O_PATH | os.O_NOFOLLOW


class Tracee:
    def __init__(self, pid: int) -> None:
        self.pid, self.is_held = pid, True
        self.parent: Process | None = None  # as it was before the stop, if anyone looked
        self._fds: list[int] = []
        self._is_open, self._stat = False, b""
        self.environ_was_read = False

    def open_ahead(self) -> None:
        """This and the next two raise nothing: what fails is tried again at the stop."""
        try:
            self._open_files()
        except OSError:
            pass

    def look_at_parent(self) -> None:
        if not self._is_open:
            return
        try:
            pid = int(stat_fields(os.pread(self._stat_file, STAT_SIZE, 0), 2)[1])
            self._fds.append(fd := os.open(f"/proc/{pid}/stat", os.O_RDONLY))
            self.parent = processes.parse(pid, os.pread(fd, STAT_SIZE, 0))
        except OSError:
            pass

    def look_up_environ(self) -> None:
        """Once open, that file stays with the image that it was opened on."""
        if self._is_open:
            os.access("environ", os.F_OK, dir_fd=self._folder)

    def become(self, pid: int) -> None:
        """A thread that is not its process's first has taken over the process's pid."""
        self.close()
        self.pid = pid

    def read(self) -> tuple[str, list[str]]:
        """The program, as capabilities spell it, and its arguments."""
        if not self._is_open:
            self._open_files()
        program = processes.spelt(self.pid, os.readlink("", dir_fd=self._exe))
        self._stat = os.pread(self._stat_file, STAT_SIZE, 0)
        return program, contents(self._cmdline).decode(*ENCODING).split("\0")[:-1]

    @property
    def process(self) -> Process:
        """As it was at `read`."""
        return processes.parse(self.pid, self._stat)

    def loader_settings(self) -> list[str]:
        """Each LD_ variable, as NAME=VALUE."""
        self.environ_was_read = True
        if b"LD_" not in (environ := contents(self._open("environ"))):
            return []
        entries = (b"\0" + environ).split(b"\0LD_")[1:]
        return ["LD_" + os.fsdecode(entry.partition(b"\0")[0]) for entry in entries]

    def resume(self, signal: int = 0) -> None:
        ptrace.detach(self.pid, signal)
        self.is_held = False

    def close(self) -> None:
        self._is_open = False
        while self._fds:
            os.close(self._fds.pop())

    def _open_files(self) -> None:
        self._folder = os.open(f"/proc/{self.pid}", os.O_PATH)
        self._fds.append(self._folder)
        self._exe = self._open("exe", _LINK)
        self._cmdline, self._stat_file = self._open("cmdline"), self._open("stat")
        self._is_open = True

    def _open(self, name: str, flags: int = os.O_RDONLY) -> int:
        self._fds.append(fd := os.open(name, flags, dir_fd=self._folder))
        return fd
