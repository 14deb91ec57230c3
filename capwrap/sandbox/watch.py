"""Putting back what the host takes away by replacing a file.

A mount sits on a name's present object. When the host renames a new file over it, as editors and git do, a
mask vanishes and a bound file goes stale. The keeper is signalled of every such change and mends it.
"""

import os

from capwrap.authority.resources import lineage, nearest, parent, within
from capwrap.kernel import events, mounts
from capwrap.sandbox.attic import Attic, identity
from capwrap.sandbox.layout import BIND, Mount
from capwrap.sandbox.tree import Tree


class Watch:
    def __init__(self, attic: Attic, tree: Tree) -> None:
        self._attic, self._tree = attic, tree
        self._watched: list[Mount] = []
        self._folders: set[str] = set()
        self._open: dict[str, tuple[int, tuple[int, int] | None]] = {}

    def follow_plan(self) -> None:
        plan = self._tree.plan
        self._watched, self._folders = [], set()
        for mount in plan.mounts.values():
            above = plan.outer(mount.path)
            if above.kind == BIND:
                self._watched.append(mount)
                self._folders |= {path for path in lineage(parent(mount.path)) if within(path, above.path)}
            elif mount.kind == BIND and not mount.folder:
                self._watched.append(mount)
                self._folders.add(parent(mount.path))

    def mend(self) -> list[tuple[str, bool]]:
        """Each path that was mounted again, and whether the agent had more of it than it should meanwhile."""
        self._listen()  # first, so that no later change goes unnoticed
        self._tree.pin()
        plan = self._tree.plan
        broken = {mount.path: mount for mount in self._watched if self._is_broken(mount)}
        for mount in broken.values():
            if plan.outer(mount.path).kind != BIND:
                self._tree.retire(mount)
        if broken:
            self._tree.add([mount for mount in plan.mounts.values() if nearest(mount.path, broken)])
        return [
            (path, _protects(mount, plan.outer(path)))
            for path, mount in broken.items()
            if identity(self._attic.host, path)
        ]

    def _listen(self) -> None:
        for path in self._folders:
            current = identity(self._attic.host, path)
            if path in self._open and self._open[path][1] != current:
                os.close(self._open.pop(path)[0])
            if current and path not in self._open:
                try:
                    fd = mounts.open_path(self._attic.host, path, os.O_RDONLY | os.O_DIRECTORY)
                except (FileNotFoundError, NotADirectoryError, PermissionError):
                    continue
                events.notify_on_change(fd)
                self._open[path] = fd, current

    def _is_broken(self, mount: Mount) -> bool:
        on_host = identity(self._attic.host, mount.path)
        if self._tree.plan.outer(mount.path).kind != BIND:
            return self._tree.attached(mount.path) != on_host
        if not on_host:
            return False
        try:
            folder = mounts.open_path(self._attic.root, parent(mount.path))
        except (FileNotFoundError, NotADirectoryError):
            return False
        try:
            return not mounts.is_mount_point(folder, mount.path.rpartition("/")[2])
        except FileNotFoundError:
            return False
        finally:
            os.close(folder)


def _protects(mount: Mount, above: Mount) -> bool:
    return above.kind == BIND and (
        mount.kind != BIND or above.writable > mount.writable or above.executable > mount.executable
    )
