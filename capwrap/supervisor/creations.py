"""Paths that a write names before they exist. Each is made for the launch, and taken back if unused."""

import os

from capwrap.authority.errors import CapwrapError
from capwrap.authority.hints import Mapping
from capwrap.authority.resources import lineage, parent
from capwrap.kernel import events, process
from capwrap.kernel import signals as signal


class Creations:
    def __init__(self) -> None:
        self._made: dict[str, os.stat_result | None] = {}  # a file as it was made; None for a folder
        self._sweeper = 0

    def make(self, wanted: Mapping[str, bool], keeper: int | None) -> None:
        """With a keeper, this forks, so the caller must have one thread."""
        for path, folder in sorted(wanted.items()):
            for step in reversed([each for each in lineage(path) if not os.path.lexists(each)]):
                try:
                    self._make(step, folder or step != path)
                except OSError as error:
                    raise CapwrapError(f"cannot create {step}: {os.strerror(error.errno or 0)}") from None
        if self._made and keeper:
            self._fork_sweeper(keeper)

    def take_back(self) -> None:
        while self._made:
            path, made = self._made.popitem()
            try:
                with _Parent(path) as (fd, name):
                    if made is None:
                        os.rmdir(name, dir_fd=fd)
                    elif _version(os.stat(name, dir_fd=fd, follow_symlinks=False)) == _version(made):
                        os.unlink(name, dir_fd=fd)
            except OSError:  # it was used
                continue
        if self._sweeper:
            os.kill(self._sweeper, signal.SIGKILL)
            os.waitpid(self._sweeper, 0)
            self._sweeper = 0

    def _fork_sweeper(self, keeper: int) -> None:
        """Leave a process to take the paths back if the supervisor is killed, once the sandbox has gone."""
        awaited = [process.pidfd_open(os.getpid()), process.pidfd_open(keeper)]
        self._sweeper = os.fork()
        if self._sweeper == 0:
            try:
                os.setsid()  # a signal to the whole job must not reach it
                process.close_all_but(awaited)
                process.forget_launch("capwrap-sweeper")
                process.forbid_dumping()  # it is a copy of the supervisor, secrets and all
                for pidfd in awaited:
                    events.await_exit(pidfd)
                self.take_back()
            finally:
                os._exit(0)
        for pidfd in awaited:
            os.close(pidfd)

    def _make(self, path: str, folder: bool) -> None:
        with _Parent(path) as (fd, name):
            if folder:
                os.mkdir(name, dir_fd=fd)
                self._made[path] = None
            else:
                os.mknod(name, 0o666, dir_fd=fd)
                # Dated a moment back, so that even a truncation within the clock's tick shows as a use.
                moment = os.stat(name, dir_fd=fd).st_mtime_ns - 10**9
                os.utime(name, ns=(moment, moment), dir_fd=fd, follow_symlinks=False)
                self._made[path] = os.stat(name, dir_fd=fd)


def make_for_good(wanted: Mapping[str, bool]) -> None:
    Creations().make(wanted, None)


def _version(found: os.stat_result) -> tuple[int, int, int]:
    return found.st_ino, found.st_size, found.st_mtime_ns


class _Parent:
    """The folder that holds a path, reached through no symlink."""

    def __init__(self, path: str) -> None:
        from capwrap.kernel import mounts

        root = os.open("/", os.O_PATH)
        try:
            self._fd, self._name = mounts.open_path(root, parent(path)), os.path.basename(path)
        finally:
            os.close(root)

    def __enter__(self) -> tuple[int, str]:
        return self._fd, self._name

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)
