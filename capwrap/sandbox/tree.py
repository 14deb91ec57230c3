"""The sandbox's mounts, brought from one plan to the next."""

import errno
import os
import stat
from collections.abc import Iterator

from capwrap.authority.errors import CapwrapError
from capwrap.authority.resources import nearest, parent, within
from capwrap.kernel import mounts
from capwrap.kernel.mounts import MOUNT_ATTR_NODEV, MOUNT_ATTR_NOEXEC, MOUNT_ATTR_NOSUID, MOUNT_ATTR_RDONLY
from capwrap.sandbox import nodes
from capwrap.sandbox.attic import Attic, clone, identity
from capwrap.sandbox.changes import changes
from capwrap.sandbox.layout import (
    BIND,
    DEVICE,
    DEVPTS,
    EMPTY,
    HOME,
    MASK,
    ON_SKELETON,
    SKELETON,
    SOCKET,
    TMPFS,
    Mount,
    Plan,
)

_BATCH = 200  # clones held open at once


class Tree:
    def __init__(self, attic: Attic) -> None:
        self.plan = EMPTY
        self._attic = attic
        self._attached: dict[str, tuple[int, int]] = {}
        self._parked: dict[str, list[str]] = {}  # superseded mounts that were still in use, by their path
        self._adrift: set[str] = set()  # paths with a superseded mount that cannot be taken back
        self._pinned: dict[str, tuple[int, int] | None] = {}

    def apply(self, plan: Plan) -> None:
        """Any error leaves the mounts half changed, and must end the session."""
        old, steps = self.plan, changes(self.plan, plan)
        for mount in steps.narrow:
            if mount.path in self._adrift:
                raise CapwrapError(
                    f"{mount.path} was replaced while open, and its old file cannot be revoked"
                )
            self._set_rights(mount, widening=False)
        for mount in steps.remove:
            self._remove(mount)
        self.plan = plan
        for path, text in plan.files.items():
            if old.files.get(path) != text:
                nodes.write_file(self._attic.skeleton, path, text)
        self.pin()
        self.add(steps.add)
        for mount in steps.widen:
            self._set_rights(mount, widening=True)
        for path in plan.links.keys() - old.links.keys():
            self._make_link(path)

    def attached(self, path: str) -> tuple[int, int] | None:
        """The device and inode that were mounted at `path`."""
        return self._attached.get(path)

    def add(self, wanted: list[Mount]) -> None:
        """Attach mounts, parents first. A tree with children is built in the attic, then moved in whole."""
        paths = {mount.path for mount in wanted}
        parents = {self.plan.outer(mount.path).path for mount in wanted}
        staged: dict[str, int] = {}
        absent: set[str] = set()
        for mount, source in self._sources(wanted):
            if source is None or nearest(mount.path, absent):
                absent.add(mount.path)
            elif mount.path in parents and self.plan.outer(mount.path).path not in paths:
                self._attic.keep(source, mount.folder)
                staged[mount.path] = os.dup(source)
            elif top := nearest(mount.path, staged):
                self._attach(mount, source, staged[top], top)
            else:
                self._attach(mount, source, self._attic.root, "")
        for path, tree in staged.items():
            self._attach(self.plan.mounts[path], tree, self._attic.root, "")
            os.close(tree)

    def pin(self) -> None:
        """Make each pinned path a mount point in the attic. It then cannot be renamed, yet is no boundary."""
        host = self._attic.host
        due = [path for path in self.plan.pins if self._pinned.get(path) != identity(host, path)]
        for at in range(0, len(due), _BATCH):
            batch = due[at : at + _BATCH]
            for path, tree in zip(batch, self._attic.clone_from_host(batch), strict=True):
                if tree is not None:
                    found = os.fstat(tree)
                    cover = self._attic.mask(stat.S_ISDIR(found.st_mode))
                    self._attic.keep(tree, stat.S_ISDIR(found.st_mode))
                    mounts.move_mount(cover, tree, path)
                    self._pinned[path] = found.st_dev, found.st_ino
                    os.close(cover)
                    os.close(tree)

    def retire(self, mount: Mount) -> None:
        """Unbind a file that the host has replaced. If it is in use, keep it for a later revocation."""
        if mount.path not in self._attached:
            return
        try:
            self._unmount(mount.path)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            self._park(mount)
        del self._attached[mount.path]

    def _park(self, mount: Mount) -> None:
        stale = mounts.open_path(self._attic.root, mount.path)
        try:
            name = self._attic.keep(stale, mount.folder)
            self._parked.setdefault(mount.path, []).append(name)
        except FileNotFoundError:
            # The kernel will not move the mount of a deleted name, so it can only be let go. That gives
            # nothing of the host's away, unless the file lives on under another name.
            if os.fstat(stale).st_nlink:
                self._adrift.add(mount.path)
            self._unmount(mount.path, mounts.MNT_DETACH)
        finally:
            os.close(stale)

    def _sources(self, wanted: list[Mount]) -> Iterator[tuple[Mount, int | None]]:
        """Each mount with a detached tree that has its rights, valid until the next is asked for."""
        for at in range(0, len(wanted), _BATCH):
            batch = wanted[at : at + _BATCH]
            paths = [mount.source or mount.path for mount in batch if mount.kind in (BIND, HOME, DEVICE)]
            clones = dict(zip(paths, self._attic.clone_from_host(paths), strict=True))
            try:
                for mount in batch:
                    if mount.kind not in (BIND, HOME, DEVICE):
                        clones[mount.path] = self._make(mount)
                    source = clones[mount.source or mount.path if mount.kind in (BIND, HOME) else mount.path]
                    if source is None and mount.kind == HOME:
                        raise CapwrapError(f"the private home {mount.source} has gone")
                    if source is None or not self._is_as_planned(mount, source):
                        yield mount, None
                    else:
                        runs = MOUNT_ATTR_NOEXEC if mount.kind == SKELETON and mount.executable else 0
                        mounts.mount_setattr(source, mount.path, _attributes(mount), runs, recursive=True)
                        yield mount, source
            finally:
                for source in filter(None, clones.values()):
                    os.close(source)

    def _make(self, mount: Mount) -> int | None:
        if mount.kind == TMPFS:
            size = (
                {"size": mount.source, "nr_inodes": str(int(mount.source) // 1024 + 1024)}
                if mount.source
                else {}
            )
            return mounts.new_filesystem(
                "tmpfs", 0, mode="1777" if mount.path in ("/tmp", "/dev/shm") else "0700", **size
            )
        if mount.kind == SOCKET:
            return self._attic.socket(mount.path)
        if mount.kind == DEVPTS:
            return mounts.new_filesystem("devpts", 0, mode="0620", ptmxmode="0666")
        if mount.kind == MASK:
            try:
                found = os.stat(mount.path[1:], dir_fd=self._attic.host, follow_symlinks=False)
            except (FileNotFoundError, NotADirectoryError):
                return None
            return self._attic.mask(stat.S_ISDIR(found.st_mode))
        nodes.make_mount_point(self._attic.skeleton, mount.path, mount.folder, 0o755)
        return clone(self._attic.skeleton, mount.path, recursive=False)

    def _is_as_planned(self, mount: Mount, source: int) -> bool:
        """A grant of a file must not come to show a folder or a link. Inside a bind, it shows anyway."""
        if mount.kind != BIND or self.plan.outer(mount.path).kind == BIND:
            return True
        mode = os.fstat(source).st_mode
        return not stat.S_ISLNK(mode) and stat.S_ISDIR(mode) == mount.folder

    def _attach(self, mount: Mount, tree: int, base: int, base_path: str) -> None:
        above = self.plan.outer(mount.path)
        if above.kind == SKELETON:
            nodes.make_mount_point(self._attic.skeleton, mount.path, mount.folder, 0o755)
        elif above.kind != BIND:
            place = mounts.open_path(base, above.path[len(base_path) :])
            try:
                # With no permissions, a mount point that outlives its grant cannot be mistaken for it.
                nodes.make_mount_point(place, mount.path[len(above.path) :], mount.folder, 0)
            finally:
                os.close(place)
        self._attic.attach(tree, base, mount.path[len(base_path) :])
        found = os.fstat(tree)
        self._attached[mount.path] = found.st_dev, found.st_ino

    def _make_link(self, path: str) -> None:
        above = self.plan.outer(path)
        if above.kind == SKELETON:
            nodes.make_link(self._attic.skeleton, path, self.plan.links[path])
        elif above.writable:
            place = mounts.open_path(self._attic.root, above.path)
            try:
                nodes.make_link(place, path[len(above.path) :], self.plan.links[path])
            finally:
                os.close(place)

    def _remove(self, mount: Mount) -> None:
        for name in self._parked.pop(mount.path, ()):
            mounts.umount(self._attic.folder, name, mount.path)
        if mount.path not in self._attached:
            return
        self._unmount(mount.path)
        del self._attached[mount.path]
        if self.plan.outer(mount.path).kind == SKELETON and mount.path not in self.plan.files:
            self._remove_mount_point(mount)

    def _remove_mount_point(self, mount: Mount) -> None:
        if not mount.folder:
            os.unlink(mount.path[1:], dir_fd=self._attic.skeleton)
        elif not any(within(path, mount.path) for path in self._skeleton_in_use()):
            try:
                os.rmdir(mount.path[1:], dir_fd=self._attic.skeleton)
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:
                    raise

    def _skeleton_in_use(self) -> Iterator[str]:
        """Landlock rules are bound to these folders, so they must stay."""
        return (rule.path for rule in self.plan.rules if rule.where == ON_SKELETON)

    def _unmount(self, path: str, flags: int = 0) -> None:
        folder = mounts.open_path(self._attic.root, parent(path))
        try:
            name = path.rpartition("/")[2]
            if identity(folder, name) != self._attached[path]:
                raise CapwrapError(f"the mount at {path} has been moved")
            mounts.umount(folder, name, path, flags)
        finally:
            os.close(folder)

    def _set_rights(self, mount: Mount, widening: bool) -> None:
        """Change a mount and the host's own mounts inside it. Read-only fails while a writer is open."""
        if mount.path not in self._attached:
            return
        if identity(self._attic.root, mount.path) != self._attached[mount.path]:
            raise CapwrapError(f"the mount at {mount.path} has been moved")
        attributes = _attributes(mount)
        lifted = (MOUNT_ATTR_RDONLY | MOUNT_ATTR_NOEXEC) & ~attributes if widening else 0
        points = mounts.mount_points(self._attic.proc_self)
        targets = [
            (self._attic.root, path) for path in points if nearest(path, self.plan.mounts) == mount.path
        ]
        targets += [(self._attic.folder, name) for name in self._parked.get(mount.path, ())]
        for base, path in targets:
            tree = mounts.open_path(base, path)
            try:
                mounts.mount_setattr(tree, path, attributes, lifted)
            except PermissionError:
                if not widening:  # what the host itself mounted read-only stays so
                    raise
            finally:
                os.close(tree)


def _attributes(mount: Mount) -> int:
    return (
        MOUNT_ATTR_NOSUID
        | (0 if mount.kind in (DEVICE, DEVPTS) else MOUNT_ATTR_NODEV)
        | (0 if mount.writable else MOUNT_ATTR_RDONLY)
        | (0 if mount.executable else MOUNT_ATTR_NOEXEC)
    )
