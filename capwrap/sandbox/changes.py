"""The steps from one plan to the next. A launch is the change from the empty plan."""

from capwrap.authority.errors import CapwrapError
from capwrap.authority.hints import NamedTuple
from capwrap.authority.resources import nearest
from capwrap.sandbox.layout import BIND, MASK, SKELETON, Mount, Plan


class Changes(NamedTuple):
    """In the order in which they are made: authority is taken away before any is added."""

    narrow: list[Mount]  # each with the rights that it has both before and after
    remove: list[Mount]  # children first
    add: list[Mount]  # parents first
    widen: list[Mount]


def changes(old: Plan, new: Plan) -> Changes:
    differing = {
        path
        for path in {*old.mounts, *new.mounts}
        if _object(old.mounts.get(path)) != _object(new.mounts.get(path))
    }
    remove = [mount for mount in reversed(list(old.mounts.values())) if nearest(mount.path, differing)]
    add = [mount for mount in new.mounts.values() if nearest(mount.path, differing)]
    for mount in remove:
        above = old.outer(mount.path)
        if above.kind == BIND and (mount.kind in (MASK, SKELETON) or not nearest(above.path, differing)):
            raise CapwrapError(f"this change would uncover {mount.path} while the session runs")
    # Unmounting a child uncovers its parent, so a tree that is going first loses every right that it can.
    narrow = [mount._replace(writable=False, executable=False) for mount in remove if mount.kind == BIND]
    widen = []
    for path, after in new.mounts.items():
        if (before := old.mounts.get(path)) and not nearest(path, differing):
            both = after._replace(
                writable=before.writable and after.writable, executable=before.executable and after.executable
            )
            narrow += [both] if both != before else []
            widen += [after] if both != after else []
    return Changes(narrow, remove, add, widen)


def _object(mount: Mount | None) -> tuple[str, bool, str] | None:
    return (mount.kind, mount.folder, mount.source) if mount else None
